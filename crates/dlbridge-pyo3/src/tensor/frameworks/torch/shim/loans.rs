//! Decides when a callback is done with a tensor, so that it can become a [spare](super::spares).
//!
//! That is usually when it returns. But an in-place function returns its argument, and that loan
//! lasts until the result has been read. If Rust keeps such a result, it takes the loan over, and
//! ends it when it drops the tensor.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use dlbridge_core::{Result, Tensor};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::spares::{MOST_SPARES, Reusable};
use crate::Obj;
use crate::cpython::entry::attached;
use crate::cpython::{FreeList, is_sole_reference};
use crate::runtime::{run_when_attached, when_attached};
use crate::tensor::frameworks::torch::to_tensor;

/// What callbacks have been lent most recently. Only as many are listed as could become spares.
static LENT: FreeList<Reusable, MOST_SPARES> = FreeList::new();

/// The addresses of the reusable tensors among one callback's arguments. Dropping this ends the loans.
///
/// One that has left [`LENT`] may be another callback's tensor by now. That does no harm, since a
/// tensor that is in use is not recycled.
#[derive(Default)]
pub(in crate::tensor) struct Loans(SmallVec<[usize; 8]>);

impl Loans {
    /// `tensor` as a `torch.Tensor`.
    #[inline]
    pub fn lend<'py>(&mut self, py: Python<'py>, tensor: Tensor) -> Result<Obj<'py>> {
        let lent = if self.0.len() < MOST_SPARES { Reusable::of(py, tensor)? } else { Err(tensor) };
        let lent = match lent {
            Ok(lent) => lent,
            Err(tensor) => return to_tensor(py, tensor),
        };
        let object = lent.object.bind(py).clone();
        self.0.push(object.as_ptr().addr());
        let oldest = LENT.push_out(py, Box::leak(lent).into());
        // SAFETY: the list owned the box.
        drop(oldest.map(|it| unsafe { Box::from_raw(it.as_ptr()) }));
        Ok(object)
    }

    /// Ends the loans of the tensors that nothing refers to any more.
    #[inline]
    pub fn end_unused(&mut self, py: Python<'_>) {
        self.0.retain(|&mut address| {
            take(py, address, is_sole_reference).map(|lent| lent.recycle(py)).is_none()
        });
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        // A closure would be boxed, in every callback that returns its argument.
        unsafe extern "C" fn end(address: *mut c_void) {
            // SAFETY: `when_attached` runs this on an attached thread.
            unsafe { attached(|py| take(py, address.addr(), |_| true).map(|it| it.recycle(py))) };
        }
        for &address in &self.0 {
            // SAFETY: `end` only compares the address.
            unsafe { when_attached(end, ptr::without_provenance_mut(address)) };
        }
    }
}

/// Takes the tensor at `address` off the list, if it is there and `is_wanted`.
#[inline]
fn take(py: Python<'_>, address: usize, is_wanted: fn(&Obj<'_>) -> bool) -> Option<Box<Reusable>> {
    let is_it = |object: &Obj<'_>| object.as_ptr().addr() == address && is_wanted(object);
    // SAFETY: the list owns its boxes.
    unsafe {
        let found = LENT.take_newest(py, |lent| is_it(lent.as_ref().object.bind(py)))?;
        Some(Box::from_raw(found.as_ptr()))
    }
}

/// A loan that Rust has taken over. It owns the tensor's memory, and one reference to its object.
pub(super) struct TakenOver(Option<(Box<Reusable>, Tensor)>);

// SAFETY: nothing can be done with a reference to it.
unsafe impl Sync for TakenOver {}

impl TakenOver {
    /// `None` unless `tensor` is on loan, and has the memory, layout and flags that it was lent with.
    #[inline]
    pub fn of(tensor: &Obj<'_>) -> Option<Self> {
        let lent = take(tensor.py(), tensor.as_ptr().addr(), |_| true)?;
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
