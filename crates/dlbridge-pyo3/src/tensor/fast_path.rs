//! Direct calls for `dlbridge.Tensor` and for the plain tensor classes of NumPy, torch and JAX.
//!
//! The table of routes would lead to the same functions, but looking a class up there costs as much
//! as reading the array does. Other classes go through that table, and so does a framework's first
//! tensor, since its class is not known here until then.

use dlbridge_core::for_python::Read;
use dlbridge_core::{DataType, Result, Tensor, TensorRef, ValueRef};

use super::frameworks::{jax, numpy, torch};
use crate::convert::Frame;
use crate::cpython::{CallArgs, class_of};
use crate::runtime::{AttachedScratch, borrowed, is_native_tensor_class};
use crate::{Obj, TypeObj, wrapper};

/// An inlined form of [`borrow`] for plain tensors. A NumPy array must also have the expected dtype
/// and rank.
#[inline(always)]
pub(crate) fn borrow_quickly<'a>(
    object: &'a Obj<'a>,
    frame: &Frame<'a>,
    dtype: DataType,
    rank: Option<usize>,
) -> Option<&'a TensorRef> {
    match wrapper::tensor_of(object) {
        Some(tensor) => tensor.is_plain().then_some(tensor),
        None => {
            let array = numpy::Readable::exact(object)?;
            array.borrow_plain(frame.scratch(), dtype, rank).inspect(|_| frame.note_unlisted())
        }
    }
}

/// Makes up for [`borrow_quickly`], which takes no care of an array's memory.
#[inline(always)]
pub(crate) fn keep_arrays<'a>(
    arguments: &'a [Obj<'a>],
    scratch: AttachedScratch<'a>,
) -> Result<()> {
    let arrays = arguments.iter().filter(|it| numpy::Readable::exact(it).is_some());
    borrowed::list::<numpy::Arrays>(arrays, scratch)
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
    if numpy::is_array_class(class) {
        numpy::recycle(class.py(), arguments);
    }
}
