//! Takes native values apart for `dlbridge._pickle`, and puts them together again.
//!
//! The format is the package's alone, since the classes may come from an extension of another
//! release. The parts that come back are checked like any other input.
#![allow(unsafe_code)]

use std::ptr;

use dlbridge_abi::dlpack::{DLTensor, FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};
use dlbridge_core::internal::RawDescriptor;
use dlbridge_core::{DataType, Device, Error, Function, Result, Tensor, Value};
use pyo3::exceptions::{PyImportError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyModule;

use crate::call::callback::PythonCallee;
use crate::call::exported::BuiltinCallee;
use crate::classes::tensor::tensor_of;
use crate::convert::{Frame, read_object, to_object};
use crate::error::Exception;
use crate::tensor::{as_native, buffer};
use crate::{Obj, to_python, wrapper};

/// The module that knows the format. An extension can run without it.
pub(crate) fn format(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("dlbridge._pickle").map_err(|error| {
        if !error.is_instance_of::<PyImportError>(py) {
            return error;
        }
        let refusal = PyTypeError::new_err("pickling a native object needs the dlbridge package");
        refusal.set_cause(py, Some(error));
        refusal
    })
}

/// The error of a `__reduce__` that refuses. Python's own refusal misses protocols 0 and 1.
pub(crate) fn refuse(class: &str, why: &str) -> PyResult<()> {
    Err(PyTypeError::new_err(format!("cannot pickle a dlbridge.{class}, which {why}")))
}

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(tensor_parts, module)?)?;
    module.add_function(wrap_pyfunction!(tensor_of_parts, module)?)?;
    module.add_function(wrap_pyfunction!(function_parts, module)?)?;
    module.add_function(wrap_pyfunction!(dtype_of_parts, module)?)?;
    module.add_function(wrap_pyfunction!(device_of_parts, module)?)?;
    module.add_function(wrap_pyfunction!(frozen, module)?)
}

/// Whether the elements fill a range of memory, with the axes in any order.
fn is_dense(tensor: &Tensor) -> bool {
    let axes = tensor.strides().iter().zip(tensor.shape()).filter(|(_, size)| **size > 1);
    let mut axes: Vec<_> = axes.map(|(&stride, &size)| (stride, size as isize)).collect();
    axes.sort_unstable();
    let follow = |expected, (stride, size)| (stride == expected).then(|| expected * size);
    tensor.is_empty() || axes.into_iter().try_fold(1, follow).is_some()
}

/// The bytes of a tensor, its strides unless those are C order's, and whether it is padded.
#[pyfunction]
fn tensor_parts<'py>(tensor: &Obj<'py>) -> Result<(Obj<'py>, Option<Vec<isize>>, bool), Exception> {
    let (py, tensor) = (tensor.py(), tensor_of(tensor)?);
    // Managed memory can be read from here, but a stream may still be writing it.
    if !tensor.device().is_host() || tensor.device().has_streams() {
        let message = format!("cannot pickle or copy a tensor ({}); move it to the CPU", **tensor);
        return Err(Error::type_error(message).into());
    }
    let dense = if is_dense(tensor) { tensor.clone() } else { tensor.copy()? };
    let (raw, mut size) = (dense.raw(), dense.nbytes() as i64);
    let (dtype, strides) = (DataType::of::<u8>().into(), ptr::null_mut());
    let dl = DLTensor { ndim: 1, dtype, shape: &raw mut size, strides, ..raw.dl };
    // SAFETY: the elements of a dense tensor are just these bytes.
    let bytes = unsafe { dense.alias(RawDescriptor::new(dl, raw.flags & FLAG_READ_ONLY)) }?;
    let strides = (!dense.is_c_contiguous()).then(|| dense.strides().to_vec());
    Ok((as_native(py, &bytes)?, strides, raw.flags & FLAG_IS_SUBBYTE_TYPE_PADDED != 0))
}

/// A tensor on the buffer `data`, or on a copy if that is misaligned or wrongly read-only.
#[pyfunction]
fn tensor_of_parts<'py>(
    dtype: &Obj<'py>,
    mut shape: Vec<i64>,
    mut strides: Option<Vec<i64>>,
    read_only: bool,
    padded: bool,
    data: &Obj<'py>,
) -> Result<Obj<'py>, Exception> {
    const SUBJECT: &str = "the pickled tensor";
    let corrupt = |fault: &str| Err(Error::value_error(format!("{SUBJECT} {fault}")).into());
    let dtype: DataType = read_object(dtype, "the pickled tensor's dtype")?;
    if strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
        return corrupt("has not one stride for each axis");
    }
    let mut bytes = buffer::import(data).map_err(|mismatch| mismatch.about(SUBJECT))?;
    let width = usize::from(dtype.bits()) * usize::from(dtype.lanes());
    let is_aligned = crate::tensor::is_aligned(&bytes, (width / 8).min(64));
    if !is_aligned || !bytes.is_c_contiguous() || (bytes.is_read_only() && !read_only) {
        bytes = bytes.copy()?;
    }
    let dl = DLTensor {
        ndim: shape.len().try_into().unwrap_or(i32::MAX),
        dtype: dtype.into(),
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut().map_or(ptr::null_mut(), |strides| strides.as_mut_ptr()),
        ..*bytes.as_dlpack()
    };
    let flag = |is_set, flag| if is_set { flag } else { 0 };
    let flags = flag(read_only, FLAG_READ_ONLY) | flag(padded, FLAG_IS_SUBBYTE_TYPE_PADDED);
    let size = bytes.nbytes();
    // SAFETY: making a tensor touches no element, and it leaves here only if its elements are just
    // the bytes that it keeps alive.
    let tensor = unsafe { Tensor::wrap(RawDescriptor::new(dl, flags), bytes) };
    let tensor = tensor.map_err(|mismatch| mismatch.about(SUBJECT))?;
    if !is_dense(&tensor) {
        return corrupt("has strides that leave gaps or overlap");
    }
    if tensor.nbytes() != size {
        return corrupt(&format!("({}) needs {} bytes, got {size}", *tensor, tensor.nbytes()));
    }
    Ok(as_native(data.py(), &tensor)?)
}

/// The arguments of `convert_func` that give this function, or None if native code made it.
#[pyfunction]
fn function_parts<'py>(f: &Obj<'py>) -> Result<Option<(Obj<'py>, Option<Obj<'py>>)>, Exception> {
    let py = f.py();
    let function = wrapper::value_of(f).ok_or_else(|| Error::type_error("expected a Function"))?;
    let function: Function = function.get()?;
    let of_callback = |callback: &PythonCallee| {
        let class = callback.tensor_class(py).map(|class| class.to_owned().into_any());
        (callback.callable(py).clone(), class)
    };
    let of_builtin = || BuiltinCallee::of(&function).map(|it| (it.builtin.bind(py).clone(), None));
    Ok(PythonCallee::of(&function).map(of_callback).or_else(of_builtin))
}

#[pyfunction]
fn dtype_of_parts(py: Python<'_>, code: u8, bits: u8, lanes: u16) -> PyResult<Obj<'_>> {
    to_python(py, DataType::new(code, bits, lanes))
}

#[pyfunction]
fn device_of_parts(py: Python<'_>, device_type: i32, index: i32) -> PyResult<Obj<'_>> {
    to_python(py, Device::new(device_type, index))
}

/// A list as an Array, or a dict as a Map.
#[pyfunction]
fn frozen<'py>(container: &Obj<'py>) -> Result<Obj<'py>, Exception> {
    let py = container.py();
    Frame::with(py, |frame| {
        let value: Value = frame.read(container).map_err(|m| m.about("the pickled container"))?;
        Ok(to_object(frame.py(), &value, frame.tensor_class())?.unbind().into_bound(py))
    })
}
