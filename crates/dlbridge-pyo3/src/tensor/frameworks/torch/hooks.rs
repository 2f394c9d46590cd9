//! Advances a tensor's version counter after Rust has had a mutable view, so that autograd
//! notices a change to a tensor that it saved.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;

use dlbridge_core::internal::{ProducerHooks, Scratch, catch_panic};
use dlbridge_core::{Error, Tensor, TensorRef};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Torch;
use crate::cpython::{call, call_method, sparing_exception};
use crate::error::OrError;
use crate::runtime::StrongRefPair;
use crate::runtime::release::when_attached;
use crate::tensor::{given_other_memory, origin, share_with};

pub(super) static HOOKS: ProducerHooks = ProducerHooks { share, on_write: Some(on_write) };

extern "C" fn share(tensor: &TensorRef, shared: &mut Option<Tensor>) -> Option<Error> {
    share_with(tensor, shared, |object, tensor| {
        let storage = Torch::get(object.py())?.storage(object)?;
        let number = |name| call_method(&storage, name)?.extract::<i64>().or_error(object.py());
        let offset = tensor.data_ptr().addr() as i64 - number("data_ptr")?;
        if !tensor.is_empty() && (offset < 0 || offset + tensor.byte_span().end > number("nbytes")?)
        {
            return Err(given_other_memory());
        }
        Ok(StrongRefPair::new(object.clone(), storage))
    })
}

fn advance_version(py: Python<'_>, tensor: &TensorRef) {
    let advance = || {
        let (torch, Some(object)) = (Torch::get(py)?, origin(py, tensor)) else { return Ok(()) };
        let argument = if torch.increments_lists {
            PyTuple::new(py, [object]).or_error(py)?.into_any()
        } else {
            object.to_owned()
        };
        call(torch.increment_version.bind(py), &[&argument]).map(drop)
    };
    // It fails only for inference tensors of older releases, which have no counter.
    let _ = sparing_exception(py, || catch_panic(advance));
}

extern "C" fn on_write(tensor: &Tensor) {
    unsafe extern "C" fn advance(tensor: *mut c_void) {
        // SAFETY: the thread is attached, and the box is ours.
        unsafe {
            advance_version(Python::assume_attached(), &Box::from_raw(tensor.cast::<Tensor>()))
        }
    }
    // SAFETY: see above.
    unsafe { when_attached(advance, Box::into_raw(Box::new(tensor.clone())).cast()) }
}

/// Advances the counter of a borrowed tensor when its call ends, if it was viewed mutably.
///
/// # Safety
/// `tensor` must already lie in `scratch`, which must end on an attached thread.
#[inline]
pub(super) unsafe fn watch(tensor: &TensorRef, scratch: &Scratch) {
    struct Watch(NonNull<TensorRef>);
    impl Drop for Watch {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: the scratch space drops this before what it already held.
            unsafe {
                if self.0.as_ref().was_written() {
                    advance_version(Python::assume_attached(), self.0.as_ref());
                }
            }
        }
    }
    scratch.keep(Watch(tensor.into()));
}
