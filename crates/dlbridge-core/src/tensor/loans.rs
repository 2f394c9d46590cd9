//! The borrow table, which refuses two live views that conflict.
//!
//! A thread publishes each loan in a slot of its own and then looks for conflicts, so of two
//! racing loans at least one sees the other. While nobody writes, a reader looks no further than
//! one counter. Nothing here waits, and readers on different threads write no common cache line.

use std::cell::Cell;
use std::iter::successors;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use super::footprint::{Bounds, Footprint, MAX_AXES};
use crate::TensorRef;
use crate::fork::at_fork;
use crate::shared::shared;

const FREE: u64 = 0;
const READ: u64 = 1;
const WRITE: u64 = 2;

/// Set in [`WRITERS`] once this copy has moved to another copy's table.
const RETIRED: u64 = 1 << 63;

static WRITERS: AtomicU64 = AtomicU64::new(0);
static FIRST_SHELF: Shelf = Shelf::new();

thread_local! {
    static OWN_SHELF: Cell<Option<&'static Shelf>> = const { Cell::new(None) };
}

/// The part of a slot that every copy of dlbridge knows.
#[repr(C)]
pub(crate) struct Ticket {
    /// A reader ends its loan by storing 0 here.
    state: AtomicU64,
    /// A writer ends its loan by calling this.
    end_write: extern "C" fn(&Ticket),
}

/// A live loan. An empty tensor needs none.
pub(super) struct Loan<const WRITES: bool>(Option<&'static Ticket>);

impl<const WRITES: bool> Loan<WRITES> {
    /// `None` if the loan would conflict with a live one.
    #[inline(always)]
    pub fn take(tensor: &TensorRef) -> Option<Self> {
        if tensor.is_empty() {
            return Some(Self(None));
        }
        (shared().borrow)(tensor, WRITES).map(|ticket| Self(Some(ticket)))
    }

    pub const fn none() -> Self {
        Self(None)
    }
}

impl<const WRITES: bool> Drop for Loan<WRITES> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.0 {
            Some(ticket) if WRITES => (ticket.end_write)(ticket),
            Some(ticket) => ticket.state.store(FREE, Release),
            None => {}
        }
    }
}

extern "C" fn end_write(ticket: &Ticket) {
    if ticket.state.swap(FREE, Release) == WRITE {
        WRITERS.fetch_sub(1, Release);
    }
}

#[repr(align(64))]
struct Slot {
    ticket: Ticket,
    /// Changes with every loan, so that others can tell a torn read.
    generation: AtomicU64,
    bounds: [AtomicU64; 3],
    /// The loan is on a call's argument, so it cannot outlive that call.
    ends_with_call: AtomicBool,
    axis_count: AtomicU64,
    axes: [[AtomicU64; 2]; MAX_AXES],
}

impl Slot {
    const fn new() -> Self {
        Self {
            ticket: Ticket { state: AtomicU64::new(FREE), end_write },
            generation: AtomicU64::new(0),
            bounds: [const { AtomicU64::new(0) }; 3],
            ends_with_call: AtomicBool::new(false),
            axis_count: AtomicU64::new(0),
            axes: [const { [AtomicU64::new(0), AtomicU64::new(0)] }; MAX_AXES],
        }
    }

    /// Only the thread that has the shelf calls this, on a free slot.
    #[inline(always)]
    fn publish(&self, tensor: &TensorRef, state: u64) {
        self.generation.store(self.generation.load(Relaxed) + 1, Release);
        fence(Release);
        let Bounds { space, start, end } = Bounds::of(tensor);
        for (word, value) in self.bounds.iter().zip([space, start, end]) {
            word.store(value, Relaxed);
        }
        self.ends_with_call.store(tensor.is_borrowed(), Relaxed);
        let axis_count = if tensor.is_c_contiguous() { 0 } else { self.store_axes(tensor) };
        self.axis_count.store(axis_count, Relaxed);
        self.ticket.state.swap(state, SeqCst);
    }

    #[inline(never)]
    fn store_axes(&self, tensor: &TensorRef) -> u64 {
        let axes = Footprint::of(tensor).axes;
        for (words, &(step, last)) in self.axes.iter().zip(&axes) {
            words[0].store(step, Relaxed);
            words[1].store(last, Relaxed);
        }
        axes.len() as u64
    }

    /// The slot's loan, if it meets `bounds` and one of the two is a write.
    #[inline]
    fn rival(&self, bounds: &Bounds, write: bool) -> Option<Footprint> {
        let conflicts = |state| state == WRITE || (write && state == READ);
        if !conflicts(self.ticket.state.load(SeqCst)) {
            return None;
        }
        let generation = self.generation.load(Acquire);
        // Loaded again, so that the fields are known to be complete for this generation.
        let state = self.ticket.state.load(Acquire);
        let [space, start, end] = self.bounds.each_ref().map(|word| word.load(Relaxed));
        let theirs = Bounds { space, start, end };
        if !conflicts(state) || !theirs.intersects(bounds) {
            // The bounds may be a later loan's, and the earlier one's writes must then be visible.
            fence(Acquire);
            return None;
        }
        let axes = self.axes.iter().take(self.axis_count.load(Relaxed) as usize);
        let axes = axes.map(|[step, last]| (step.load(Relaxed), last.load(Relaxed))).collect();
        fence(Acquire);
        // If the slot was reused meanwhile, its new loan came after ours and will see ours.
        (self.generation.load(Acquire) == generation).then_some(Footprint { bounds: theirs, axes })
    }
}

/// Slots of one thread. Shelves are never freed; a thread that ends leaves its own to the next.
struct Shelf {
    slots: [Slot; 8],
    /// More slots of the same thread.
    overflow: OnceLock<&'static Shelf>,
    /// Another thread's shelf.
    next: OnceLock<&'static Shelf>,
    taken: AtomicBool,
}

impl Shelf {
    const fn new() -> Self {
        Self {
            slots: [const { Slot::new() }; 8],
            overflow: OnceLock::new(),
            next: OnceLock::new(),
            taken: AtomicBool::new(false),
        }
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        successors(Some(&FIRST_SHELF), |shelf| shelf.next.get().copied())
    }

    fn slots(&'static self) -> impl Iterator<Item = &'static Slot> {
        successors(Some(self), |shelf| shelf.overflow.get().copied()).flat_map(|shelf| &shelf.slots)
    }

    #[cold]
    fn follow(link: &OnceLock<&'static Self>) -> &'static Self {
        let shelf = link.get_or_init(|| Box::leak(Box::new(Self::new())));
        // Whoever sees a loan on the new shelf published must also see the link.
        fence(SeqCst);
        shelf
    }

    #[inline(always)]
    fn free_slot(&'static self) -> &'static Slot {
        let mut shelf = self;
        loop {
            match shelf.slots.iter().find(|slot| slot.ticket.state.load(Acquire) == FREE) {
                Some(slot) => return slot,
                None => shelf = Self::follow(&shelf.overflow),
            }
        }
    }

    #[cold]
    fn take() -> &'static Self {
        struct GiveBack;
        impl Drop for GiveBack {
            fn drop(&mut self) {
                OWN_SHELF.take().inspect(|shelf| shelf.taken.store(false, Release));
            }
        }
        thread_local!(static GIVE_BACK: GiveBack = const { GiveBack });
        static FORK_HANDLED: AtomicBool = AtomicBool::new(false);

        if !FORK_HANDLED.swap(true, Relaxed) {
            at_fork(None, None, Some(forget_other_threads));
        }
        let mut shelf = &FIRST_SHELF;
        while shelf.taken.swap(true, Acquire) {
            shelf = Self::follow(&shelf.next);
        }
        OWN_SHELF.set(Some(shelf));
        // This fails in a thread's last destructors; its shelf then stays taken.
        let _ = GIVE_BACK.try_with(|_| ());
        shelf
    }
}

/// The calls that a fork leaves behind will never end their loans.
///
/// Views of owned tensors keep theirs, since they may have moved to the thread that goes on.
extern "C" fn forget_other_threads() {
    let own = OWN_SHELF.get();
    let is_lost = |shelf: &&Shelf| {
        shelf.taken.load(Relaxed) && own.is_none_or(|own| !std::ptr::eq(own, *shelf))
    };
    let lost = Shelf::all().filter(is_lost).flat_map(Shelf::slots);
    lost.filter(|slot| slot.ends_with_call.load(Relaxed)).for_each(|slot| end_write(&slot.ticket));
}

pub(crate) extern "C" fn borrow(tensor: &TensorRef, write: bool) -> Option<&'static Ticket> {
    let slot = OWN_SHELF.get().unwrap_or_else(Shelf::take).free_slot();
    if write {
        WRITERS.fetch_add(1, SeqCst);
    }
    slot.publish(tensor, if write { WRITE } else { READ });
    if WRITERS.load(SeqCst) == 0 { Some(&slot.ticket) } else { contend(slot, tensor, write) }
}

#[inline(never)]
fn contend(own: &'static Slot, tensor: &TensorRef, write: bool) -> Option<&'static Ticket> {
    fence(SeqCst);
    if WRITERS.load(SeqCst) & RETIRED != 0 {
        end_write(&own.ticket);
        std::thread::yield_now();
        return (shared().borrow)(tensor, write);
    }
    let bounds = Bounds::of(tensor);
    let others = Shelf::all().flat_map(Shelf::slots).filter(|slot| !std::ptr::eq(*slot, own));
    let mut rivals = others.filter_map(|slot| slot.rival(&bounds, write));
    if rivals.any(|rival| rival.may_overlap(&Footprint::of(tensor))) {
        end_write(&own.ticket);
        return None;
    }
    Some(&own.ticket)
}

/// Closes this copy's table, unless it has live loans, which another table would not know of.
pub(crate) fn retire() -> bool {
    WRITERS.fetch_or(RETIRED, SeqCst);
    fence(SeqCst);
    let idle =
        Shelf::all().flat_map(Shelf::slots).all(|slot| slot.ticket.state.load(SeqCst) == FREE);
    if !idle {
        WRITERS.fetch_and(!RETIRED, SeqCst);
    }
    idle
}
