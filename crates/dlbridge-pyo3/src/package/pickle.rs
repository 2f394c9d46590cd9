//! Takes native values apart for `dlbridge._pickle`, and puts them together again.
//!
//! The format is the package's alone, since the classes may come from an extension of another
//! release. The parts that come back are checked like any other input.

use dlbridge_core::for_python::DenseLayout;
use dlbridge_core::{DataType, Device, Error, Function, Result};
use pyo3::prelude::*;
use pyo3::types::PyModule;

use crate::call::{BuiltinCallee, PythonCallee};
use crate::classes::tensor::tensor_of;
use crate::classes::{copying, state};
use crate::convert::read_object;
use crate::error::Exception;
use crate::tensor::frameworks::jax;
use crate::tensor::{as_native, buffer};
use crate::{Obj, to_python, wrapper};

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(tensor_parts, module)?)?;
    module.add_function(wrap_pyfunction!(tensor_of_parts, module)?)?;
    module.add_function(wrap_pyfunction!(function_parts, module)?)?;
    module.add_function(wrap_pyfunction!(instance_parts, module)?)?;
    module.add_function(wrap_pyfunction!(dtype_of_parts, module)?)?;
    module.add_function(wrap_pyfunction!(device_of_parts, module)?)?;
    module.add_function(wrap_pyfunction!(frozen, module)?)
}

/// The bytes of a tensor, its strides unless those are C order's, and whether it is padded.
#[pyfunction]
fn tensor_parts<'py>(tensor: &Obj<'py>) -> Result<(Obj<'py>, Option<Vec<i64>>, bool), Exception> {
    let (py, tensor) = (tensor.py(), tensor_of(tensor)?);
    let (dense, strides, is_padded) = copying::dense_parts(tensor)?;
    Ok((as_native(py, &dense.dense_bytes()?)?, strides, is_padded))
}

/// A tensor on the buffer `data`, or on a copy if that is misaligned or wrongly read-only.
#[pyfunction]
fn tensor_of_parts<'py>(
    dtype: &Obj<'py>,
    shape: &Obj<'py>,
    strides: &Obj<'py>,
    read_only: bool,
    padded: bool,
    data: &Obj<'py>,
) -> Result<Obj<'py>, Exception> {
    const SUBJECT: &str = "the pickled tensor";
    let dtype: DataType = read_object(dtype, "the pickled tensor's dtype")?;
    let shape: Vec<i64> = read_object(shape, "the pickled tensor's shape")?;
    let strides: Option<Vec<i64>> = read_object(strides, "the pickled tensor's strides")?;
    let mut bytes = buffer::import(data).map_err(|mismatch| mismatch.about(SUBJECT))?;
    let width = usize::from(dtype.bits()) * usize::from(dtype.lanes());
    let is_aligned = crate::tensor::is_aligned(&bytes, (width / 8).min(64));
    if !is_aligned || !bytes.is_c_contiguous() || (bytes.is_read_only() && !read_only) {
        bytes = bytes.copy()?;
    }
    if read_only {
        bytes = bytes.to_read_only()?;
    }
    let layout =
        DenseLayout { dtype, shape: &shape, strides: strides.as_deref(), is_padded: padded };
    let tensor = bytes.reinterpret(&layout).map_err(|mismatch| mismatch.about(SUBJECT))?;
    Ok(as_native(data.py(), &tensor)?)
}

/// The arguments of `convert_func` that give this function, or None if native code made it.
#[pyfunction]
fn function_parts<'py>(f: &Obj<'py>) -> Result<Option<(Obj<'py>, Option<Obj<'py>>)>, Exception> {
    let py = f.py();
    let function = wrapper::value_of(f).ok_or_else(|| Error::type_error("expected a Function"))?;
    let function: Function = function.get()?;
    let of_callback = |callback: &PythonCallee| {
        let class = callback.tensor_class(py).map(|class| jax::importable(class.to_owned()));
        Ok::<_, Error>((callback.callable(py).clone(), class.transpose()?))
    };
    let of_builtin = || BuiltinCallee::of(&function).map(|it| (it.builtin.bind(py).clone(), None));
    Ok(PythonCallee::of(&function).map(of_callback).transpose()?.or_else(of_builtin))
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
    Ok(copying::frozen(container)?)
}

/// What an instance of a Rust class reduces to, or None for any other object.
#[pyfunction]
fn instance_parts<'py>(value: &Obj<'py>) -> Result<Option<Obj<'py>>, Exception> {
    Ok(state::is_instance(value).then(|| state::reduce(value)).transpose()?)
}
