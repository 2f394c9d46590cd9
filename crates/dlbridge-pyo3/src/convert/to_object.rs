//! Any type-erased value as a Python object.

use dlbridge_abi::call::type_index;
use dlbridge_core::for_python::{ErasedStream, RustFuture, Unpacked, memory};
use dlbridge_core::{Error, FromValue, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

use super::PySink;
use super::iterator::RustIterator;
use super::stand_ins::stood_for;
use crate::call::{BuiltinCallee, PythonCallee};
use crate::cpython::{
    OrError, call_with, host_object, new_bytes, new_float, new_int, new_str, new_tuple,
};
use crate::error::to_exception;
use crate::event_loop::{Coroutine, RustAsyncIterator};
use crate::runtime::runtime;
use crate::{Obj, TensorClass, tensor};

/// Like [`to_object`], but consumes `value`, which saves cloning a tensor.
#[inline(always)]
pub(crate) fn into_object<'py>(
    py: Python<'py>,
    value: Value,
    class: TensorClass<'_, 'py>,
) -> Result<Obj<'py>> {
    match Tensor::take(value) {
        Ok(tensor) => tensor::export(py, tensor, class),
        Err(value) => to_object(py, &value, class),
    }
}

/// A new reference to the Python form of `value`. Tensors come out as `class`.
#[inline(always)]
pub(crate) fn to_object<'py>(
    py: Python<'py>,
    value: &ValueRef,
    class: TensorClass<'_, 'py>,
) -> Result<Obj<'py>> {
    number_to_object(py, value).unwrap_or_else(
        #[inline(always)]
        || match value.unpack() {
            Unpacked::None => Ok(py.None().into_bound(py)),
            Unpacked::Bool(value) => Ok(PyBool::new(py, value).to_owned().into_any()),
            Unpacked::Tensor(tensor) => tensor::export(py, tensor.clone(), class),
            _ => rare_to_object(py, value, class),
        },
    )
}

#[inline(always)]
pub(crate) fn is_number(value: &ValueRef) -> bool {
    matches!(value.as_raw().type_index, type_index::INT | type_index::FLOAT)
}

/// [`to_object`] for an int or a float. Two comparisons are quicker than a jump through a table.
#[inline(always)]
pub(crate) fn number_to_object<'py>(py: Python<'py>, value: &ValueRef) -> Option<Result<Obj<'py>>> {
    match value.as_raw().type_index {
        type_index::INT | type_index::FLOAT => match value.unpack() {
            Unpacked::Int(int) => Some(new_int(py, int)),
            Unpacked::Float(float) => Some(new_float(py, float)),
            _ => None,
        },
        _ => None,
    }
}

#[inline(never)]
fn rare_to_object<'py>(
    py: Python<'py>,
    value: &ValueRef,
    class: TensorClass<'_, 'py>,
) -> Result<Obj<'py>> {
    match value.unpack() {
        Unpacked::None
        | Unpacked::Bool(_)
        | Unpacked::Int(_)
        | Unpacked::Float(_)
        | Unpacked::Tensor(_) => to_object(py, value, class),
        Unpacked::BigInt(words) => {
            let bytes = memory::collect(words.iter().map(|word| Ok(word.to_le_bytes())))?;
            let from_bytes = py.get_type::<PyInt>().getattr("from_bytes").or_error(py)?;
            let signed = [("signed", PyBool::new(py, true).to_owned().into_any())];
            call_with(
                &from_bytes,
                &[&new_bytes(py, bytes.as_flattened())?, pyo3::intern!(py, "little")],
                &signed,
            )
        }
        Unpacked::Str(text) => new_str(py, text),
        Unpacked::Bytes(bytes) => new_bytes(py, bytes),
        Unpacked::Pointer(pointer) => py
            .import("ctypes")
            .and_then(|ctypes| ctypes.call_method1("c_void_p", (pointer.0,)))
            .or_error(py),
        Unpacked::Shape(sizes) => {
            let sizes = memory::collect(sizes.iter().map(|&size| new_int(py, size)))?;
            new_tuple(py, &sizes).map(Bound::into_any)
        }
        Unpacked::ForeignTensor(_) => tensor::export_foreign(py, value, class),
        // `to_value` refuses this, since Python could keep the object after the memory is gone. A
        // callback's lent arguments do not come here; see `call/callback.rs`.
        Unpacked::LentTensor(_) => to_object(py, &*value.to_value()?, class),
        Unpacked::Moved(slot) => to_object(py, &*slot.take()?, class),
        Unpacked::Function(function) => {
            let builtin = || BuiltinCallee::of(function).map(|erased| erased.builtin.bind(py));
            let callable = PythonCallee::of(function).and_then(|callback| callback.origin(py));
            if let Some(origin) = callable.or_else(builtin) {
                Ok(origin.clone())
            } else if let Some(items) = function.as_items() {
                RustIterator::create(py, items, class)
            } else if let Some(future) = RustFuture::from_value(value) {
                Coroutine::of(py, "<future>", future, class)
            } else if let Some(stream) = ErasedStream::from_value(value) {
                RustAsyncIterator::create(py, stream, class)
            } else {
                runtime().wrap(py, value, None)
            }
        }
        Unpacked::Array(array) => stood_for(PySink::new(py, class), array)?
            .map_or_else(|| runtime().wrap(py, value, class), Ok),
        Unpacked::List(_) | Unpacked::Map(_) => runtime().wrap(py, value, class),
        Unpacked::DataType(_) | Unpacked::Device(_) | Unpacked::Object(_) => {
            runtime().wrap(py, value, None)
        }
        Unpacked::Error(error) => Ok(to_exception(py, &Error::from_object(error))?.into_any()),
        Unpacked::Opaque(object) => Ok(host_object(py, object)),
        Unpacked::Unknown(index) => Err(Unpacked::unknown(index)),
    }
}
