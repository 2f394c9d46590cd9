//! Passes a bare `DLTensor*` on to a host that may keep what it is given.
//!
//! The memory may be gone once the call returns, and an array made from it could not be revoked.
//! So the host only ever gets a copy, whose changes are written back when the call ends.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::Reason;
use crate::sys::scratch::Scratch;
use crate::{DataType, Device, Error, Result, Shape, Tensor, TensorRef, ValueRef};

/// A handle to a lent tensor. It may outlive the call, and then gives errors.
pub struct LentTensor {
    /// The size of each axis.
    pub shape: Shape,
    /// The element type.
    pub dtype: DataType,
    /// Where the elements are.
    pub device: Device,
    live: Mutex<Option<Live>>,
}

struct Live {
    /// Does not keep its memory alive, so it must never leave this module.
    lent: Tensor,
    /// Two copies, made on first use: one that stays unchanged, and the one that the host gets.
    /// Comparing them shows which elements to write back.
    copies: Option<(Tensor, Tensor)>,
}

impl LentTensor {
    fn live(&self) -> MutexGuard<'_, Option<Live>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the call has ended.
    pub fn has_expired(&self) -> bool {
        self.live().is_none()
    }

    /// The copy that the host may read, write and keep.
    pub fn working_copy(&self) -> Result<Tensor> {
        let expired =
            || Error::new("BufferError", "the tensor was lent only for a call that has ended");
        let mut live = self.live();
        let Live { lent, copies } = live.as_mut().ok_or_else(expired)?;
        let (_, working) = match copies {
            Some(copies) => copies,
            None => copies.insert((lent.copy()?, lent.copy()?)),
        };
        Ok(working.clone())
    }
}

/// The lent tensors among the arguments of one call, which are valid for `'a`.
#[allow(clippy::box_collection, reason = "every callback sets up and checks one word")]
pub struct Lending<'a>(Option<Box<Vec<Arc<LentTensor>>>>, PhantomData<fn(&'a ()) -> &'a ()>);

impl<'a> Lending<'a> {
    /// Runs `call`. Then the tensors that it lent expire, and their changes are written back.
    #[inline(always)]
    pub fn during<R>(call: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let mut lending = Self(None, PhantomData);
        let outcome = call(&mut lending);
        if lending.0.is_none() {
            std::mem::forget(lending);
            return outcome;
        }
        let written = lending.end();
        outcome.map_err(note_lent_tensors).and_then(|result| written.map(|()| result))
    }

    /// A handle to the bare `DLTensor*` that `value` holds.
    #[cold]
    pub fn lend(&mut self, value: &'a ValueRef) -> Result<Arc<LentTensor>> {
        // SAFETY: the tensor has no owner, so it must be dropped while the memory is valid, which
        // is for `'a`. Only `during` makes or owns a `Lending`, and `'a` outlasts that function. It
        // takes this tensor out of the handle and drops it before it returns or unwinds. Until then
        // the tensor is only copied from and to, and is never cloned.
        let lent = Scratch::with(|scratch| unsafe {
            Tensor::wrap(TensorRef::lent(value, scratch)?.raw(), ())
        });
        let lent = lent.map_err(|mismatch| mismatch.about("a lent tensor"))?;
        let (shape, dtype, device) = (lent.shape().into(), lent.dtype(), lent.device());
        let live = Mutex::new(Some(Live { lent, copies: None }));
        let handle = Arc::new(LentTensor { shape, dtype, device, live });
        self.0.get_or_insert_default().push(handle.clone());
        Ok(handle)
    }

    #[cold]
    fn end(&mut self) -> Result<()> {
        let handles = self.0.take().unwrap_or_default();
        let ended: Vec<_> = handles.iter().filter_map(|handle| handle.live().take()).collect();
        // Every tensor is written back even if an earlier one fails. The first error is returned.
        let mut outcome = Ok(());
        for Live { lent, copies } in ended {
            if let Some((before, after)) = copies {
                outcome = outcome.and(lent.write_changes(&before, &after));
            }
        }
        outcome
    }
}

impl Drop for Lending<'_> {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// Marks a `TypeError` as possibly caused by lending: the callee got a handle, where it may have
/// expected a real tensor. The caller can then try again with owned tensors.
#[cold]
fn note_lent_tensors(error: Error) -> Error {
    if error.is_builtin("TypeError") {
        error.with_reason(Reason::NEEDS_OWNED_TENSOR)
    } else {
        error
    }
}
