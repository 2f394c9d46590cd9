//! The borrow table, which refuses two live views that conflict.
//!
//! Each thread records its own borrows, and checks a new one against those alone. That is enough
//! because it holds a lease on the addresses: a promise that no other thread has a conflicting
//! borrow there. Only to get a lease does a thread visit the others. So threads that keep to their
//! own tensors share no cache line, and a thread that is alone soon has a lease on everything.
//!
//! The table belongs to one copy of dlbridge, and the others call it through `Shared`. The
//! commonest borrow, a read of a plain tensor, avoids that call: every copy knows the layout of the
//! slots, and publishes such a borrow itself.
#![allow(unsafe_code)]

pub(crate) mod entries;
mod footprint;
mod hull;
mod index;
mod lease;
mod locate;
mod overflow;
mod search;
mod slot;
mod sync;
mod table;
#[cfg(test)]
mod tests;
mod thread_slots;

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

pub(crate) use self::entries::OwnSlots;
use self::footprint::Bounds;
pub(crate) use self::slot::Slot;
use self::thread_slots::ThreadSlots;
use crate::process::shared::shared;
use crate::sys::scratch::Scratch;
use crate::{Tensor, TensorRef};

thread_local! {
    /// The address of the thread-local cell in which the table's owner keeps this thread's
    /// `ThreadSlots`. It is null until this thread first reads through `BorrowGuard::take`.
    static OWN_SLOTS: Cell<*const OwnSlots> = const { Cell::new(ptr::null()) };
}

#[inline(always)]
fn own_slots() -> Option<&'static ThreadSlots> {
    // SAFETY: the pointer is null, or came from the table's `own_slots` on this same thread. It
    // points at a thread-local cell without a destructor, which lasts as long as the thread.
    unsafe { OWN_SLOTS.get().as_ref() }?.get()
}

// Flags in the low bits of a slot's address.
const WRITES: usize = 1;
/// There is no slot, since the tensor is empty or another borrow covers it.
const EMPTY: usize = 2;
/// The guard owns a strong reference to the `Tensor` that contains its `TensorRef`.
const OWNS: usize = 4;
/// The borrow is a reader's, but the table wants to be told of its end, to free the slot.
const OVERFLOWS: usize = 8;
/// The guard owns the boxed [`Part`] that starts with its `TensorRef`.
const PART: usize = 16;
const FLAGS: usize = WRITES | EMPTY | OWNS | OVERFLOWS | PART;
const _: () = assert!(align_of::<Slot>() > FLAGS);

/// A live borrow on a tensor. It is two words, so that a view is passed in registers.
pub(crate) struct BorrowGuard<'a> {
    tensor: NonNull<TensorRef>,
    slot: *const Slot,
    borrowed: PhantomData<&'a TensorRef>,
}

/// A part of a borrowed tensor. It needs no slot, since that of the whole covers it.
#[repr(C)]
struct Part<'a> {
    description: TensorRef,
    /// The shape and strides that the description points at.
    _dims: Vec<i64>,
    whole: BorrowGuard<'a>,
}

// SAFETY: it stands for references to a `TensorRef` and a `Slot`, and can end on any thread.
unsafe impl Send for BorrowGuard<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for BorrowGuard<'_> {}

impl<'a> BorrowGuard<'a> {
    #[inline(always)]
    fn new(tensor: &'a TensorRef, slot: *const Slot) -> Self {
        Self { tensor: tensor.into(), slot, borrowed: PhantomData }
    }

    /// A guard that records nothing, for a tensor that is empty or that a live view has borrowed.
    #[inline(always)]
    pub fn covered(tensor: &'a TensorRef) -> Self {
        Self::new(tensor, ptr::without_provenance(EMPTY))
    }

    /// The guard of a part of this tensor, whose description points into `dims`.
    pub fn into_part(self, description: TensorRef, dims: Vec<i64>) -> Self {
        // A part of a part holds the whole, so that no chain grows.
        let whole = if self.slot.addr() & PART == 0 {
            self
        } else {
            // SAFETY: the guard owns this box, and is forgotten.
            unsafe { Box::from_raw(ManuallyDrop::new(self).tensor.cast::<Part<'a>>().as_ptr()) }
                .whole
        };
        let part = NonNull::from(Box::leak(Box::new(Part { description, _dims: dims, whole })));
        let slot = ptr::without_provenance(EMPTY | PART);
        Self { tensor: part.cast(), slot, borrowed: PhantomData }
    }

    /// `None` if the borrow would conflict with a live one.
    pub fn take(tensor: &'a TensorRef, write: bool) -> Option<Self> {
        if tensor.is_empty() {
            return Some(Self::covered(tensor));
        }
        let table = shared();
        if !write {
            // This lets `read_plain` find the thread's slots. It is set each time, since this copy
            // may have joined another table since the last.
            OWN_SLOTS.set((table.own_slots)());
        }
        let slot = (table.borrow)(tensor, write)?;
        // SAFETY: a slot is not freed before its borrow has ended.
        let reader_flag = || if unsafe { slot.as_ref() }.is_overflow() { OVERFLOWS } else { 0 };
        let flag = if write { WRITES } else { reader_flag() };
        Some(Self::new(tensor, slot.as_ptr().map_addr(|address| address | flag)))
    }

    /// The fast path for reading a plain tensor. `None` does not mean a conflict; it means
    /// that the caller must try [`BorrowGuard::take`].
    ///
    /// If the tensor is an argument, `call` is the scratch space of the call, and the borrow is
    /// marked as one that ends with that call.
    #[inline(always)]
    pub fn read_plain(tensor: &'a TensorRef, call: Option<&Scratch>) -> Option<Self> {
        let bounds = Bounds::of_plain(tensor)?;
        let state = slot::state_of(false, call.is_some() || tensor.is_borrowed());
        // SAFETY: `cached_slots` starts as null, and only this function writes it, with the address
        // of a `ThreadSlots`, which is never freed. A `Scratch` stays on one thread, so those slots
        // are this thread's own.
        let cached =
            |call: &Scratch| unsafe { call.cached_slots.get().cast::<ThreadSlots>().as_ref() };
        let thread_slots = call.and_then(cached).or_else(|| {
            let thread_slots = own_slots()?;
            call.inspect(|call| call.cached_slots.set(ptr::from_ref(thread_slots).cast()));
            Some(thread_slots)
        })?;
        Some(Self::new(tensor, thread_slots.try_read(bounds, state)?))
    }

    /// Makes the guard hold a strong reference to `owner`, so that it can outlive `'a`.
    pub fn owning<'b>(self, owner: &'a Tensor) -> BorrowGuard<'b> {
        assert!(ptr::eq(self.tensor(), &**owner) && self.slot.addr() & OWNS == 0);
        let (this, _) = (ManuallyDrop::new(self), ManuallyDrop::new(owner.clone()));
        let slot = this.slot.map_addr(|address| address | OWNS);
        BorrowGuard { tensor: this.tensor, slot, borrowed: PhantomData }
    }

    #[inline(always)]
    pub fn tensor(&self) -> &TensorRef {
        // SAFETY: the descriptor is borrowed for `'a`, or else `OWNS` or `PART` is set and the
        // guard keeps alive what contains it.
        unsafe { self.tensor.as_ref() }
    }
}

impl Drop for BorrowGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: an address without flags is that of a slot, which is not freed before its borrow
        // ends. Otherwise `end_flagged` gets this guard's own fields, which are not used again.
        unsafe {
            if self.slot.addr() & FLAGS == 0 {
                (*self.slot).end();
            } else if self.slot.addr() != EMPTY {
                end_flagged(self.tensor, self.slot);
            }
        }
    }
}

/// # Safety
/// The arguments must be the fields of a `BorrowGuard` that is not used again.
#[inline(never)]
unsafe fn end_flagged(tensor: NonNull<TensorRef>, slot: *const Slot) {
    let has = |flag| slot.addr() & flag != 0;
    // SAFETY: unless `EMPTY` is set, the address without its flags is that of a slot, which is not
    // freed before its borrow ends. If `OWNS` is set, `owning` leaked one strong reference to the
    // tensor. That has kept the descriptor alive, and is released here, once. So is a part's box.
    unsafe {
        if has(PART) {
            return drop(Box::from_raw(tensor.cast::<Part<'_>>().as_ptr()));
        }
        if has(WRITES) {
            tensor.as_ref().note_write();
        }
        if !has(EMPTY) {
            (shared().end_borrow)(&*slot.map_addr(|address| address & !FLAGS));
        }
        // The tensor is released after the borrow has ended. Otherwise a new tensor could get the
        // same memory, and its views would be refused because of this borrow.
        if has(OWNS) {
            let owner = tensor.as_ref().owner();
            drop(owner.map(ManuallyDrop::into_inner));
        }
    }
}
