//! The tensors that calls in progress have borrowed, and that are not anchored yet.
//!
//! Most calls run no Python, so nothing can free their arguments' memory, and an [`Anchor`] would
//! be wasted. A call therefore only lists its tensors here. Whoever is about to run Python, on any
//! thread and in any copy of dlbridge, anchors all that are listed.
//!
//! The list points at Python objects and never at a stack, which a greenlet or a fork can take away.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use dlbridge_core::for_python::AtomicRef;
use dlbridge_core::{Error, Result};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use super::{Anchor, AttachedScratch, runtime};
use crate::Obj;
use crate::cpython::entry::{argument, attached, returning_error};
use crate::cpython::sparing_exception;

/// A framework whose tensors can be given other memory.
pub(crate) trait Anchorable {
    /// Anchors the memory that `tensor` has now.
    fn anchor(tensor: &Obj<'_>) -> Result<Anchor>;
}

type MakeAnchor = unsafe extern "C" fn(*mut PyObject, &mut Option<Anchor>) -> Option<Error>;

#[repr(C)]
struct Entry {
    /// The call that listed the tensor keeps it alive.
    tensor: Cell<*mut PyObject>,
    make_anchor: Cell<Option<MakeAnchor>>,
    anchor: Cell<Option<Anchor>>,
}

/// All copies use one list, so its layout must stay as it is. Bit `i` of a mask is `entries[i]`.
#[repr(C)]
struct BorrowedTensors {
    free: Cell<u64>,
    unanchored: Cell<u64>,
    /// How many Python callables Rust holds.
    callbacks: AtomicUsize,
    entries: [Entry; u64::BITS as usize],
}

// SAFETY: the cells are only changed with the GIL, and never in a free-threaded build.
unsafe impl Sync for BorrowedTensors {}

static LOCAL: BorrowedTensors = BorrowedTensors {
    // Without a GIL, Python can run at any time, so every tensor is anchored at once.
    free: Cell::new(if cfg!(Py_GIL_DISABLED) { 0 } else { u64::MAX }),
    unanchored: Cell::new(0),
    callbacks: AtomicUsize::new(0),
    entries: [const {
        Entry {
            tensor: Cell::new(ptr::null_mut()),
            make_anchor: Cell::new(None),
            anchor: Cell::new(None),
        }
    }; u64::BITS as usize],
};

static LIST: AtomicRef<&BorrowedTensors> = AtomicRef::new(&LOCAL);

/// Switches to the list of the first copy that has one.
pub(crate) fn join(py: Python<'_>) -> Result<()> {
    // SAFETY: the snapshot of the ABI keeps the layout as it is.
    LIST.store(unsafe { runtime().agree_on(py, c"dlbridge.borrowed_tensors", &LOCAL) }?);
    Ok(())
}

/// The entries of one call, as masks. It lives in a frame, and so is dropped with the GIL, before
/// the frame's scratch space.
pub(crate) struct Listing {
    all: Cell<u64>,
    /// Those whose tensor it has a reference to.
    owned: Cell<u64>,
    not_send: PhantomData<*const ()>,
}

impl Listing {
    #[inline(always)]
    pub fn new(_: AttachedScratch<'_>) -> Self {
        Self { all: Cell::new(0), owned: Cell::new(0), not_send: PhantomData }
    }

    /// Keeps the memory of `tensor` alive through any Python that runs.
    #[inline(always)]
    pub fn add<'a, F: Anchorable>(
        &self,
        tensor: &'a Obj<'a>,
        scratch: AttachedScratch<'a>,
    ) -> Result<()> {
        self.take_entry::<F>(tensor)
            .map_or_else(|| anchor_now(F::anchor, tensor, scratch), |_| Ok(()))
    }

    /// Keeps both `tensor` and its memory alive, unless the list is full. It runs no Python.
    #[inline(always)]
    pub fn try_keep<F: Anchorable>(&self, tensor: &Obj<'_>) -> bool {
        let Some(bit) = self.take_entry::<F>(tensor) else { return false };
        std::mem::forget(tensor.clone());
        self.owned.update(|owned| owned | bit);
        true
    }

    #[inline(always)]
    fn take_entry<F: Anchorable>(&self, tensor: &Obj<'_>) -> Option<u64> {
        let list = LIST.load();
        let free = list.free.get();
        let entry = list.entries.get(free.trailing_zeros() as usize)?;
        entry.tensor.set(tensor.as_ptr());
        entry.make_anchor.set(Some(make_anchor::<F>));
        let bit = free & free.wrapping_neg();
        list.free.set(free ^ bit);
        list.unanchored.update(|unanchored| unanchored | bit);
        self.all.update(|all| all | bit);
        Some(bit)
    }
}

impl Drop for Listing {
    #[inline(always)]
    fn drop(&mut self) {
        if self.all.get() != 0 {
            LIST.load().remove(self.all.get(), self.owned.get());
        }
    }
}

#[cold]
fn anchor_now(
    anchor: fn(&Obj<'_>) -> Result<Anchor>,
    tensor: &Obj<'_>,
    scratch: AttachedScratch<'_>,
) -> Result<()> {
    scratch.scratch().keep(anchor(tensor)?);
    Ok(())
}

/// # Safety
/// The thread must be attached, and `tensor` alive.
unsafe extern "C" fn make_anchor<F: Anchorable>(
    tensor: *mut PyObject,
    anchor: &mut Option<Anchor>,
) -> Option<Error> {
    // SAFETY: the caller's promise.
    let make = || unsafe { attached(|py| F::anchor(argument(py, &tensor))) };
    returning_error(anchor, || make().map(Some))
}

/// Anchors every listed tensor. This must precede any Python that runs during a call.
#[inline(always)]
pub(crate) fn anchor_all(py: Python<'_>) -> Result<()> {
    let list = LIST.load();
    if list.unanchored.get() == 0 { Ok(()) } else { list.anchor_all(py) }
}

/// Like [`anchor_all`], where an exception may be pending and none can be raised.
#[inline(always)]
pub(super) fn anchor_before_destructor(py: Python<'_>) {
    if any_unanchored() {
        let _ = sparing_exception(py, || anchor_all(py));
    }
}

/// Whether [`anchor_all`] has anything to do.
#[inline(always)]
pub(crate) fn any_unanchored() -> bool {
    LIST.load().unanchored.get() != 0
}

/// Whether converting `object` can run Python code, such as its `__index__`.
pub(crate) fn has_python_methods(object: &Obj<'_>) -> bool {
    // SAFETY: the class is alive.
    let flags = unsafe { ffi::PyType_GetFlags(object.get_type_ptr()) };
    flags & ffi::Py_TPFLAGS_IMMUTABLETYPE == 0
}

impl BorrowedTensors {
    /// Frees the entries of a [`Listing`]. Each is free before its references end, which can run Python.
    #[inline]
    fn remove(&self, mut mask: u64, owned: u64) {
        while let Some(entry) = self.entries.get(mask.trailing_zeros() as usize) {
            let (tensor, anchor) = (entry.tensor.replace(ptr::null_mut()), entry.anchor.take());
            let bit = mask & mask.wrapping_neg();
            self.unanchored.update(|unanchored| unanchored & !bit);
            self.free.update(|free| free | bit);
            mask ^= bit;
            drop(anchor);
            if owned & bit != 0 {
                // SAFETY: the listing had this reference, and is dropped with the GIL.
                unsafe { ffi::Py_DECREF(tensor) };
            }
        }
    }

    #[cold]
    fn anchor_all(&self, py: Python<'_>) -> Result<()> {
        while let index = self.unanchored.get().trailing_zeros()
            && let Some(entry) = self.entries.get(index as usize)
        {
            self.unanchored.update(|unanchored| unanchored & !(1 << index));
            let (mut anchor, Some(make)) = (None, entry.make_anchor.get()) else { continue };
            // SAFETY: an entry's tensor is alive while it is listed, and then through our reference.
            let (tensor, error) = unsafe {
                let tensor = Bound::from_borrowed_ptr(py, entry.tensor.get());
                let error = make(tensor.as_ptr(), &mut anchor);
                (tensor, error)
            };
            // Anchoring can let the GIL go, so the call that listed the tensor may have ended.
            if entry.tensor.get() == tensor.as_ptr() {
                self.unanchored.update(|others| others | u64::from(error.is_some()) << index);
                entry.anchor.set(anchor);
            }
            error.map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}

/// Counts the Python callables that Rust holds. While there is none, no call can call back.
pub(crate) mod callbacks {
    use super::*;

    pub fn add() {
        LIST.load().callbacks.fetch_add(1, Ordering::Relaxed);
    }

    pub fn remove() {
        LIST.load().callbacks.fetch_sub(1, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn exist() -> bool {
        LIST.load().callbacks.load(Ordering::Relaxed) != 0
    }
}
