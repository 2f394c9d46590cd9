//! Decides when a callback is done with a tensor, so that it can become a [spare](super::spares).
//!
//! That is usually once its result has been read. But an in-place function returns its argument. If
//! Rust keeps such a result, it takes the loan over, and ends it when it drops the tensor.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;

use dlbridge_core::{Result, Tensor};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::spares::{MOST_SPARES, Reusable};
use crate::Obj;
use crate::cpython::FreeList;
use crate::cpython::entry::attached;
use crate::runtime::{Anchor, run_when_attached};
use crate::tensor::frameworks::torch::to_tensor;

/// What the callbacks in progress have been lent. Only as many are listed as could become spares.
static LENT: FreeList<Reusable, MOST_SPARES> = FreeList::new();

/// The reusable tensors among the arguments of one callback. Dropping this ends the loans.
#[derive(Default)]
pub(in crate::tensor) struct Loans(SmallVec<[Anchor; 8]>);

impl Loans {
    /// `tensor` as a `torch.Tensor`.
    #[inline]
    pub fn lend<'py>(&mut self, py: Python<'py>, tensor: Tensor) -> Result<Obj<'py>> {
        let lent = if LENT.has_room(py) { Reusable::of(py, tensor)? } else { Err(tensor) };
        let lent = match lent {
            Ok(lent) => lent,
            Err(tensor) => return to_tensor(py, tensor),
        };
        let object = lent.object.bind(py).clone();
        // Making a tensor can let the GIL go, and others could fill the list.
        if LENT.has_room(py) {
            LENT.push(py, NonNull::from(Box::leak(lent)));
            // SAFETY: `end_loan` only compares the address.
            self.0.push(unsafe { Anchor::new(end_loan, object.as_ptr().cast()) });
        }
        Ok(object)
    }
}

#[inline]
fn take(py: Python<'_>, address: *mut c_void) -> Option<Box<Reusable>> {
    // SAFETY: the list owns its boxes.
    unsafe {
        let found = LENT.take_newest(py, |it| it.as_ref().object.as_ptr().cast() == address)?;
        Some(Box::from_raw(found.as_ptr()))
    }
}

/// If the loan was taken over, the address may be another callback's tensor by now. That does no
/// harm, since a tensor that is in use is not recycled.
///
/// # Safety
/// The thread must be attached.
unsafe extern "C" fn end_loan(address: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { attached(|py| take(py, address).map_or((), |lent| lent.recycle(py))) }
}

/// A loan that Rust has taken over. It owns the tensor's memory, and one reference to its object.
pub(super) struct TakenOver(Option<(Box<Reusable>, Tensor)>);

// SAFETY: nothing can be done with a reference to it.
unsafe impl Sync for TakenOver {}

impl TakenOver {
    /// `None` unless `tensor` is on loan, and has the memory, layout and flags that it was lent with.
    #[inline]
    pub fn of(tensor: &Obj<'_>) -> Option<Self> {
        let mut lent = take(tensor.py(), tensor.as_ptr().cast())?;
        let memory = lent.source(tensor.py())?;
        Some(Self(Some((lent, memory))))
    }
}

impl Drop for TakenOver {
    fn drop(&mut self) {
        let Some((lent, memory)) = self.0.take() else { return };
        run_when_attached(move |py| {
            lent.recycle(py);
            drop(memory);
        });
    }
}
