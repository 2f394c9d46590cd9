//! The borrow table, which refuses two live views that conflict.
//!
//! A thread publishes each borrow in a slot of its own and then looks for conflicts, so of two
//! racing borrows at least one sees the other. While nobody writes, a reader checks only the word
//! that counts the writers. No lock is taken, and readers on different threads write to no common
//! cache line.
//!
//! The table belongs to one copy of dlbridge, and the others call it through `Shared`. The
//! commonest borrow, a read of a plain tensor, avoids that call: every copy knows the layout of the
//! slots, and publishes such a borrow itself.
#![allow(unsafe_code)]

mod footprint;
mod slot;
pub(crate) mod table;

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{compiler_fence, fence};

pub(crate) use self::slot::Slot;
pub(crate) use self::table::OwnSlots;
use self::table::{THREADED, ThreadSlots};
use crate::process::shared::shared;
use crate::sys::scratch::Scratch;
use crate::tensor::borrow::footprint::Bounds;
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
/// There is no slot, since an empty tensor needs none.
const EMPTY: usize = 2;
/// The guard owns a strong reference to the `Tensor` that contains its `TensorRef`.
const OWNS: usize = 4;
const FLAGS: usize = WRITES | EMPTY | OWNS;
const _: () = assert!(align_of::<Slot>() > FLAGS);

/// A live borrow on a tensor. It is two words, so that a view is passed in registers.
pub(crate) struct BorrowGuard<'a> {
    tensor: NonNull<TensorRef>,
    slot: *const Slot,
    borrowed: PhantomData<&'a TensorRef>,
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

    /// `None` if the borrow would conflict with a live one.
    pub fn take(tensor: &'a TensorRef, write: bool) -> Option<Self> {
        if tensor.is_empty() {
            return Some(Self::new(tensor, ptr::without_provenance(EMPTY)));
        }
        let table = shared();
        if !write {
            // This lets `read_plain` find the thread's slots. It is set each time, since this copy
            // may have joined another table since the last.
            OWN_SLOTS.set((table.own_slots)());
        }
        let slot = ptr::from_ref((table.borrow)(tensor, write)?);
        Some(Self::new(tensor, slot.map_addr(|address| address | if write { WRITES } else { 0 })))
    }

    /// The fast path for reading a plain tensor while nobody writes. `None` does not mean a
    /// conflict; it means that the caller must try [`BorrowGuard::take`].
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
        let (slot, writers_and_flags) = (thread_slots.free_slot()?, thread_slots.writers_and_flags);
        slot.publish(bounds, thread_slots.number(state));
        // The borrow must be visible to other threads before we look for writers, which normally
        // takes a full fence. While the word is 0, no other thread has slots, and it is enough to
        // stop the compiler from reordering. The first other thread to come sets `THREADED` and
        // runs a fence on every thread; see `require_fences`.
        compiler_fence(SeqCst);
        let no_writers_after_fence = || {
            fence(SeqCst);
            writers_and_flags.load(Acquire) == THREADED
        };
        if writers_and_flags.load(Acquire) == 0 || no_writers_after_fence() {
            return Some(Self::new(tensor, slot));
        }
        slot.end_read();
        None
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
        // SAFETY: the descriptor is borrowed for `'a`, or else `OWNS` is set and the guard's strong
        // reference keeps alive the tensor that contains it.
        unsafe { self.tensor.as_ref() }
    }
}

impl Drop for BorrowGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: an address without flags is that of a reader's slot, and slots are never freed.
        // Otherwise `end_flagged` gets this guard's own fields, which are not used again.
        unsafe {
            if self.slot.addr() & FLAGS == 0 {
                (*self.slot).end_read();
            } else {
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
    // SAFETY: unless `EMPTY` is set, the address without its flags is that of a slot, which is
    // never freed. If `OWNS` is set, `owning` leaked one strong reference to the tensor. That has
    // kept the descriptor alive, and is released here, once.
    unsafe {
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
