//! The shelves of all threads, and the search for a conflict among them.

use std::cell::Cell;
use std::iter::successors;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};

use once_cell::race::OnceRef;

use super::slot::{ONE_LOAN, Slot, state_of};
use crate::TensorRef;
use crate::process::shared::{is_local, shared};
use crate::sys::fork::at_fork;
use crate::sys::membarrier as barrier;
use crate::tensor::borrow::footprint::{Bounds, Footprint};

/// In [`ALARMS`]: this copy has moved to another copy's table.
const RETIRED: u64 = 1 << 63;
/// In [`ALARMS`]: other threads may be taking loans, so a reader needs a fence.
pub(super) const THREADED: u64 = 1 << 62;

/// The number of writers, and two flags. At 0 a reader has nothing to look out for.
static ALARMS: AtomicU64 = AtomicU64::new(0);
static FIRST_SHELF: Shelf = Shelf::new();

/// A thread's shelf, while it has one.
pub(crate) type OwnShelf = Cell<Option<&'static Shelf>>;

thread_local! {
    static OWN_SHELF: OwnShelf = const { Cell::new(None) };
}

/// Slots of one thread. Shelves are never freed; a thread that ends leaves its own to the next.
///
/// Every copy of dlbridge knows the fields up to `last_loan`.
#[repr(C, align(64))]
pub(crate) struct Shelf {
    slots: [Slot; 8],
    pub(super) alarms: &'static AtomicU64,
    last_loan: AtomicU64,
    links: Links,
}

/// On a cache line of their own, since other threads read them and nobody writes them often.
#[repr(align(64))]
struct Links {
    /// More slots of the same thread.
    overflow: OnceRef<'static, Shelf>,
    /// Another thread's shelf.
    next: OnceRef<'static, Shelf>,
    taken: AtomicBool,
}

impl Shelf {
    const fn new() -> Self {
        Self {
            slots: [const { Slot::new() }; 8],
            alarms: &ALARMS,
            last_loan: AtomicU64::new(0),
            links: Links {
                overflow: OnceRef::new(),
                next: OnceRef::new(),
                taken: AtomicBool::new(false),
            },
        }
    }

    #[inline(always)]
    pub(super) fn free_slot(&self) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.is_free())
    }

    /// `state` with the number of a new loan. Only the thread that has the shelf calls this.
    #[inline(always)]
    pub(super) fn number(&self, state: u64) -> u64 {
        let number = self.last_loan.load(Relaxed).wrapping_add(ONE_LOAN);
        self.last_loan.store(number, Relaxed);
        number | state
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        successors(Some(&FIRST_SHELF), |shelf| shelf.links.next.get())
    }

    fn with_overflow(&'static self) -> impl Iterator<Item = &'static Self> {
        successors(Some(self), |shelf| shelf.links.overflow.get())
    }

    fn slots(&'static self) -> impl Iterator<Item = &'static Slot> {
        self.with_overflow().flat_map(|shelf| &shelf.slots)
    }

    #[cold]
    fn follow(link: &OnceRef<'static, Self>) -> &'static Self {
        // No lock, which a fork could leave taken. The loser of a race wastes a shelf.
        link.get_or_init(|| Box::leak(Box::new(Self::new())))
    }

    #[inline]
    fn free_or_new_slot(&'static self) -> &'static Slot {
        let mut shelf = self;
        loop {
            match shelf.free_slot() {
                Some(slot) => return slot,
                None => shelf = Self::follow(&shelf.links.overflow),
            }
        }
    }

    #[cold]
    fn take() -> &'static Self {
        struct GiveBack;
        impl Drop for GiveBack {
            fn drop(&mut self) {
                OWN_SHELF.take().inspect(|shelf| shelf.links.taken.store(false, Release));
            }
        }
        thread_local!(static GIVE_BACK: GiveBack = const { GiveBack });
        static FORK_HANDLED: AtomicBool = AtomicBool::new(false);

        if !FORK_HANDLED.swap(true, Relaxed) {
            at_fork(None, None, Some(forget_other_threads));
        }
        let mut shelf = &FIRST_SHELF;
        while shelf.links.taken.swap(true, Acquire) {
            shelf = Self::follow(&shelf.links.next);
        }
        if !ptr::eq(shelf, &FIRST_SHELF) || !may_skip_fences() {
            require_fences();
        }
        OWN_SHELF.set(Some(shelf));
        // This fails in a thread's last destructors; its shelf then stays taken.
        let _ = GIVE_BACK.try_with(|_| ());
        shelf
    }
}

/// Whether a reader may do without a fence while its thread is the only one with a shelf.
fn may_skip_fences() -> bool {
    const UNKNOWN: u8 = 2;
    // No lock, which a fork could leave taken. The first answer holds.
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    let ask = |known| (known == UNKNOWN).then(|| barrier::is_available().into());
    let _ = ANSWER.fetch_update(Relaxed, Relaxed, ask);
    ANSWER.load(Relaxed) == 1
}

/// Makes readers use a fence from now on, and makes the loans that were taken without one visible.
fn require_fences() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Acquire) {
        ALARMS.fetch_or(THREADED, SeqCst);
        if may_skip_fences() {
            barrier::on_every_thread();
        }
        DONE.store(true, Release);
    }
}

/// The calls that a fork leaves behind will never end their loans.
///
/// Views of owned tensors keep theirs, since they may have moved to the thread that goes on.
extern "C" fn forget_other_threads() {
    let own = OWN_SHELF.get();
    let is_lost = |shelf: &&Shelf| {
        shelf.links.taken.load(Relaxed) && own.is_none_or(|own| !ptr::eq(own, *shelf))
    };
    let lost = Shelf::all().filter(is_lost).flat_map(Shelf::slots);
    lost.filter(|slot| slot.ends_with_call()).for_each(|slot| end_loan(slot));
}

pub(crate) extern "C" fn own_shelf() -> *const OwnShelf {
    OWN_SHELF.with(ptr::from_ref)
}

pub(crate) extern "C" fn borrow(tensor: &TensorRef, write: bool) -> Option<&'static Slot> {
    let shelf = OWN_SHELF.get().unwrap_or_else(Shelf::take);
    let (own, bounds) = (shelf.free_or_new_slot(), Bounds::of(tensor));
    if write {
        ALARMS.fetch_add(1, SeqCst);
    }
    let state = shelf.number(state_of(write, tensor.is_borrowed()));
    if tensor.is_c_contiguous() {
        own.publish(bounds, state);
    } else {
        own.publish_footprint(Footprint::of(tensor), state);
    }
    fence(SeqCst);
    let alarms = ALARMS.load(Acquire);
    if alarms & RETIRED != 0 {
        end_loan(own);
        // The move takes milliseconds, and may yet be called off.
        while is_local() && ALARMS.load(Acquire) & RETIRED != 0 {
            std::thread::yield_now();
        }
        return (shared().borrow)(tensor, write);
    }
    if alarms & !THREADED != 0 && has_rival(own, tensor, &bounds, write) {
        end_loan(own);
        return None;
    }
    Some(own)
}

/// Whether any loan but `own` conflicts with it.
#[inline]
fn has_rival(own: &Slot, tensor: &TensorRef, bounds: &Bounds, write: bool) -> bool {
    #[inline(never)]
    fn conflicts(slot: &Slot, tensor: &TensorRef, bounds: &Bounds, write: bool) -> bool {
        slot.rival(bounds, write).is_some_and(|rival| rival.may_overlap(&Footprint::of(tensor)))
    }
    // Plain loops, which the compiler unrolls: most slots are free.
    for first in Shelf::all() {
        for shelf in first.with_overflow() {
            for slot in &shelf.slots {
                if !slot.is_free() && !ptr::eq(slot, own) && conflicts(slot, tensor, bounds, write)
                {
                    return true;
                }
            }
        }
    }
    false
}

pub(crate) extern "C" fn end_loan(slot: &Slot) {
    if slot.end() {
        ALARMS.fetch_sub(1, Release);
    }
}

/// Closes this copy's table, unless it has live loans, which another table would not know of.
pub(crate) fn retire() -> bool {
    ALARMS.fetch_or(RETIRED, SeqCst);
    fence(SeqCst);
    // A thread without a shelf takes its first loan with a fence.
    if FIRST_SHELF.links.taken.load(Acquire) {
        require_fences();
    }
    let idle = Shelf::all().flat_map(Shelf::slots).all(Slot::is_free);
    if !idle {
        ALARMS.fetch_and(!RETIRED, SeqCst);
    }
    idle
}
