//! Direct calls for `dlbridge.Tensor` and for the plain tensor classes of NumPy, torch and JAX.
//!
//! The table of routes would lead to the same functions, but looking a class up there costs as much
//! as reading the array does. Other classes go through that table, and so does a framework's first
//! tensor, since its class is not known here until then.

use dlbridge_core::for_python::Read;
use dlbridge_core::{DataType, Result, Tensor, TensorRef, ValueRef};
use pyo3::Borrowed;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::frameworks::{jax, numpy, torch};
use crate::convert::Frame;
use crate::cpython::{CallArgs, class_of};
use crate::runtime::is_native_tensor_class;
use crate::{Obj, TypeObj, wrapper};

/// An inlined form of [`borrow`] for plain tensors, which runs no Python. A NumPy array must also have
/// the expected dtype and rank. `argument` is the object again, if it is an argument of the call.
#[inline(always)]
pub(crate) fn borrow_quickly<'a>(
    object: &Obj<'a>,
    argument: Option<&'a Obj<'a>>,
    frame: &'a Frame<'a>,
    dtype: DataType,
    rank: Option<usize>,
) -> Option<(&'a TensorRef, Borrowed<'a, 'a, PyType>)> {
    if let Some(array) = numpy::Readable::exact(object) {
        return Some((array.borrow_plain(frame, argument.is_some(), dtype, rank)?, array.class()));
    }
    if is_native_tensor_class(&class_of(object)) {
        let object = argument.unwrap_or_else(|| frame.keep(object));
        return Some((wrapper::tensor_of(object).filter(|it| it.is_plain())?, class_of(object)));
    }
    let class = torch::tensor_class(frame.py()).filter(|it| it.is(class_of(object)))?;
    Some((torch::borrow_plain(object, frame)?, class))
}

/// Makes up for [`borrow_quickly`], which takes no care of the memory of an array that is an argument.
#[inline(always)]
pub(crate) fn keep_arrays<'a>(arguments: &'a [Obj<'a>], frame: &Frame<'a>) -> Result<()> {
    let mut arrays = arguments.iter().filter(|it| numpy::Readable::exact(it).is_some());
    arrays.try_for_each(|array| frame.keep_memory::<numpy::Arrays>(array))
}

/// Describes `object` without allocating. If this succeeds, the object's class is one that is never
/// freed, so the frame needs no reference to it.
#[inline(always)]
pub(crate) fn borrow<'a>(object: &'a Obj<'a>, frame: &Frame<'a>) -> Read<Option<&'a TensorRef>> {
    if let Some(tensor) = wrapper::tensor_of(object) {
        // A tensor on a device with streams takes the slower route, which makes the call's stream
        // wait for it.
        return Ok((tensor.is_plain() || !tensor.device().has_streams()).then_some(tensor));
    }
    match numpy::Readable::exact(object) {
        Some(array) => array.borrow(frame),
        None if torch::is_tensor_class(&class_of(object)) => torch::borrow(object, frame),
        None if jax::is_array_class(&class_of(object)) => jax::borrow(object, frame),
        None => Ok(None),
    }
}

#[inline(always)]
pub(crate) fn import(object: &Obj<'_>) -> Read<Option<Tensor>> {
    match numpy::Readable::exact(object) {
        Some(array) => array.import(),
        None if torch::is_tensor_class(&class_of(object)) => torch::import_directly(object),
        None => Ok(None),
    }
}

/// `tensor` as a new instance of `class`. If `class` has no shortcut, `Err` returns the tensor.
#[inline(always)]
pub(crate) fn export<'py>(
    tensor: Tensor,
    class: &TypeObj<'py>,
) -> Result<Result<Obj<'py>>, Tensor> {
    let py = class.py();
    if numpy::is_array_class(class) {
        Ok(numpy::to_array(py, tensor))
    } else if torch::is_tensor_class(class) {
        Ok(torch::to_tensor(py, tensor))
    } else if is_native_tensor_class(class) {
        Ok(wrapper::wrap_tensor(py, tensor))
    } else {
        Err(tensor)
    }
}

/// Another library's tensor as `class`, if there is no need to make one of ours first.
#[inline]
pub(crate) fn export_foreign<'py>(
    value: &ValueRef,
    class: &TypeObj<'py>,
) -> Option<Result<Obj<'py>>> {
    torch::is_tensor_class(class).then(|| torch::from_foreign(class.py(), value))?
}

/// After a callback has returned, keeps those of its arguments that the next one can reuse.
#[inline(always)]
pub(crate) fn recycle<'py>(arguments: &mut CallArgs<'_, 'py>, class: &TypeObj<'py>) {
    numpy::recycle(arguments, class);
}
