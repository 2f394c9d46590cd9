//! The borrow table, which refuses two live views that conflict.
//!
//! A thread publishes each borrow in a slot of its own and then looks for conflicts, so of two
//! racing borrows at least one sees the other. While nobody writes, a reader looks no further than
//! one word. Nothing here waits, and readers on different threads write no common cache line.
//!
//! The table belongs to one copy of dlbridge. Every copy knows its slots, and publishes the
//! commonest borrow, to a reader of a plain tensor, by itself.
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
    /// Where the table keeps this thread's block. Null until the thread has asked.
    static OWN_SLOTS: Cell<*const OwnSlots> = const { Cell::new(ptr::null()) };
}

#[inline(always)]
fn own_slots() -> Option<&'static ThreadSlots> {
    // SAFETY: the table's cell has no destructor, so it lasts as long as this thread.
    unsafe { OWN_SLOTS.get().as_ref() }?.get()
}

// Flags in the low bits of a slot's address.
const WRITES: usize = 1;
/// There is no slot, since an empty tensor needs none.
const EMPTY: usize = 2;
/// The borrow has a reference to the tensor that its description is part of.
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
            // Set each time, since this copy may have moved to another table.
            OWN_SLOTS.set((table.own_slots)());
        }
        let slot = ptr::from_ref((table.borrow)(tensor, write)?);
        Some(Self::new(tensor, slot.map_addr(|address| address | if write { WRITES } else { 0 })))
    }

    /// A borrow for reading a plain tensor, if nobody writes. `None` leaves it to [`BorrowGuard::take`].
    ///
    /// `call` is given for the borrow of an argument, which ends with that call.
    #[inline(always)]
    pub fn read_plain(tensor: &'a TensorRef, call: Option<&Scratch>) -> Option<Self> {
        let bounds = Bounds::of_plain(tensor)?;
        let state = slot::state_of(false, call.is_some() || tensor.is_borrowed());
        // SAFETY: only this function writes the word, with null or a block, which is never freed.
        let cached =
            |call: &Scratch| unsafe { call.cached_slots.get().cast::<ThreadSlots>().as_ref() };
        let block = call.and_then(cached).or_else(|| {
            let block = own_slots()?;
            call.inspect(|call| call.cached_slots.set(ptr::from_ref(block).cast()));
            Some(block)
        })?;
        let (slot, writers_and_flags) = (block.free_slot()?, block.writers_and_flags);
        slot.publish(bounds, block.number(state));
        // While no other thread has a block, the first that comes makes up for the missing fence.
        compiler_fence(SeqCst);
        let is_unopposed = || {
            fence(SeqCst);
            writers_and_flags.load(Acquire) == THREADED
        };
        if writers_and_flags.load(Acquire) == 0 || is_unopposed() {
            return Some(Self::new(tensor, slot));
        }
        slot.end_read();
        None
    }

    /// Makes this a borrow that keeps `owner` alive, and so needs no borrow of it.
    pub fn owning<'b>(self, owner: &'a Tensor) -> BorrowGuard<'b> {
        assert!(ptr::eq(self.tensor(), &**owner) && self.slot.addr() & OWNS == 0);
        let (this, _) = (ManuallyDrop::new(self), ManuallyDrop::new(owner.clone()));
        let slot = this.slot.map_addr(|address| address | OWNS);
        BorrowGuard { tensor: this.tensor, slot, borrowed: PhantomData }
    }

    #[inline(always)]
    pub fn tensor(&self) -> &TensorRef {
        // SAFETY: `'a` or the borrow's own reference keeps it alive.
        unsafe { self.tensor.as_ref() }
    }
}

impl Drop for BorrowGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: these are the borrow's fields. An address without flags is that of a reader's slot.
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
/// These must be the fields of a borrow that is not used again.
#[inline(never)]
unsafe fn end_flagged(tensor: NonNull<TensorRef>, slot: *const Slot) {
    let has = |flag| slot.addr() & flag != 0;
    // SAFETY: the flags say whether there is a slot, and whether the borrow has a reference.
    unsafe {
        if !has(EMPTY) {
            (shared().end_borrow)(&*slot.map_addr(|address| address & !FLAGS));
        }
        // Only now may the memory be freed, or a new tensor there could be refused.
        if has(OWNS) {
            let owner = tensor.as_ref().owner();
            drop(owner.map(ManuallyDrop::into_inner));
        }
    }
}
