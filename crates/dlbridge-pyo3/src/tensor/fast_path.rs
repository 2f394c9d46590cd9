//! Direct calls for `dlbridge.Tensor` and for the plain tensor classes of NumPy, torch and JAX.
//!
//! The table of routes would lead to the same functions, through a chain of loads that costs as
//! much as reading the array does. Any other class is left to it, and so is a first use.

use dlbridge_core::for_python::{Read, Scratch};
use dlbridge_core::{DataType, Result, Tensor, TensorRef, ValueRef};

use super::frameworks::{jax, numpy, torch};
use crate::convert::Frame;
use crate::cpython::{CallArgs, class_of};
use crate::runtime::is_native_tensor_class;
use crate::{Obj, TypeObj, wrapper};

/// Like [`borrow`], in line, for a plain tensor. It is quickest with the dtype and rank expected.
#[inline(always)]
pub(crate) fn borrow_quickly<'a>(
    object: &'a Obj<'a>,
    scratch: &'a Scratch,
    dtype: DataType,
    rank: Option<usize>,
) -> Option<&'a TensorRef> {
    match wrapper::tensor_of(object) {
        Some(tensor) => tensor.is_plain().then_some(tensor),
        None => numpy::Readable::exact(object)?.borrow_plain(scratch, dtype, rank),
    }
}

/// Describes `object` without allocating. Its class lives for good.
#[inline(always)]
pub(crate) fn borrow<'a>(object: &'a Obj<'a>, frame: &Frame<'a>) -> Read<Option<&'a TensorRef>> {
    if let Some(tensor) = wrapper::tensor_of(object) {
        // One on a stream has to be ordered before the call's.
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

/// `tensor` as a new instance of `class`. The outer error hands it back.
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

/// Keeps for the next callback those of a finished one's arguments that can serve again.
#[inline(always)]
pub(crate) fn recycle<'py>(arguments: &mut CallArgs<'_, 'py>, class: &TypeObj<'py>) {
    if numpy::is_array_class(class) {
        numpy::recycle(class.py(), arguments);
    }
}
