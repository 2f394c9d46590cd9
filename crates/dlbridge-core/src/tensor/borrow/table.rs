//! The blocks of all threads, and the search for a conflict among them.

use std::cell::Cell;
use std::iter::successors;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};

use once_cell::race::OnceRef;

use super::slot::{ONE_BORROW, Slot, state_of};
use crate::TensorRef;
use crate::process::shared::{is_local, shared};
use crate::sys::fork::at_fork;
use crate::sys::membarrier;
use crate::tensor::borrow::footprint::{Bounds, Footprint};

/// In [`WRITERS_AND_FLAGS`]: this copy has moved to another copy's table.
const RETIRED: u64 = 1 << 63;
/// In [`WRITERS_AND_FLAGS`]: other threads may be taking borrows, so a reader needs a fence.
pub(super) const THREADED: u64 = 1 << 62;

/// The number of writers, and two flags. At 0 a reader has nothing to look out for.
static WRITERS_AND_FLAGS: AtomicU64 = AtomicU64::new(0);
static FIRST_BLOCK: ThreadSlots = ThreadSlots::new();

/// A thread's block, while it has one.
pub(crate) type OwnSlots = Cell<Option<&'static ThreadSlots>>;

thread_local! {
    static OWN_SLOTS: OwnSlots = const { Cell::new(None) };
}

/// Slots of one thread. Blocks are never freed; a thread that ends leaves its own to the next.
///
/// Every copy of dlbridge knows the fields up to `last_borrow`.
#[repr(C, align(64))]
pub(crate) struct ThreadSlots {
    slots: [Slot; 8],
    pub(super) writers_and_flags: &'static AtomicU64,
    last_borrow: AtomicU64,
    links: Links,
}

/// On a cache line of their own, since other threads read them and nobody writes them often.
#[repr(align(64))]
struct Links {
    /// More slots of the same thread.
    overflow: OnceRef<'static, ThreadSlots>,
    /// Another thread's block.
    next: OnceRef<'static, ThreadSlots>,
    taken: AtomicBool,
}

impl ThreadSlots {
    const fn new() -> Self {
        Self {
            slots: [const { Slot::new() }; 8],
            writers_and_flags: &WRITERS_AND_FLAGS,
            last_borrow: AtomicU64::new(0),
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

    /// `state` with the number of a new borrow. Only the thread that has the block calls this.
    #[inline(always)]
    pub(super) fn number(&self, state: u64) -> u64 {
        let number = self.last_borrow.load(Relaxed).wrapping_add(ONE_BORROW);
        self.last_borrow.store(number, Relaxed);
        number | state
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        successors(Some(&FIRST_BLOCK), |block| block.links.next.get())
    }

    fn with_overflow(&'static self) -> impl Iterator<Item = &'static Self> {
        successors(Some(self), |block| block.links.overflow.get())
    }

    fn slots(&'static self) -> impl Iterator<Item = &'static Slot> {
        self.with_overflow().flat_map(|block| &block.slots)
    }

    #[cold]
    fn follow(link: &OnceRef<'static, Self>) -> &'static Self {
        // No lock, which a fork could leave taken. The loser of a race wastes a block.
        link.get_or_init(|| Box::leak(Box::new(Self::new())))
    }

    #[inline]
    fn free_or_new_slot(&'static self) -> &'static Slot {
        let mut block = self;
        loop {
            match block.free_slot() {
                Some(slot) => return slot,
                None => block = Self::follow(&block.links.overflow),
            }
        }
    }

    #[cold]
    fn take() -> &'static Self {
        struct GiveBack;
        impl Drop for GiveBack {
            fn drop(&mut self) {
                OWN_SLOTS.take().inspect(|block| block.links.taken.store(false, Release));
            }
        }
        thread_local!(static GIVE_BACK: GiveBack = const { GiveBack });
        static FORK_HANDLED: AtomicBool = AtomicBool::new(false);

        if !FORK_HANDLED.swap(true, Relaxed) {
            at_fork(None, None, Some(forget_other_threads));
        }
        let mut block = &FIRST_BLOCK;
        while block.links.taken.swap(true, Acquire) {
            block = Self::follow(&block.links.next);
        }
        if !ptr::eq(block, &FIRST_BLOCK) || !may_skip_fences() {
            require_fences();
        }
        OWN_SLOTS.set(Some(block));
        // This fails in a thread's last destructors; its block then stays taken.
        let _ = GIVE_BACK.try_with(|_| ());
        block
    }
}

/// Whether a reader may do without a fence while its thread is the only one with a block.
fn may_skip_fences() -> bool {
    const UNKNOWN: u8 = 2;
    // No lock, which a fork could leave taken. The first answer holds.
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    let ask = |known| (known == UNKNOWN).then(|| membarrier::is_available().into());
    let _ = ANSWER.fetch_update(Relaxed, Relaxed, ask);
    ANSWER.load(Relaxed) == 1
}

/// Makes readers use a fence from now on, and makes the borrows that were taken without one visible.
fn require_fences() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Acquire) {
        WRITERS_AND_FLAGS.fetch_or(THREADED, SeqCst);
        if may_skip_fences() {
            membarrier::on_every_thread();
        }
        DONE.store(true, Release);
    }
}

/// The calls that a fork leaves behind will never end their borrows.
///
/// Views of owned tensors keep theirs, since they may have moved to the thread that goes on.
extern "C" fn forget_other_threads() {
    let own = OWN_SLOTS.get();
    let is_lost = |block: &&ThreadSlots| {
        block.links.taken.load(Relaxed) && own.is_none_or(|own| !ptr::eq(own, *block))
    };
    let lost = ThreadSlots::all().filter(is_lost).flat_map(ThreadSlots::slots);
    lost.filter(|slot| slot.ends_with_call()).for_each(|slot| end_borrow(slot));
}

pub(crate) extern "C" fn own_slots() -> *const OwnSlots {
    OWN_SLOTS.with(ptr::from_ref)
}

pub(crate) extern "C" fn borrow(tensor: &TensorRef, write: bool) -> Option<&'static Slot> {
    let block = OWN_SLOTS.get().unwrap_or_else(ThreadSlots::take);
    let (own, bounds) = (block.free_or_new_slot(), Bounds::of(tensor));
    if write {
        WRITERS_AND_FLAGS.fetch_add(1, SeqCst);
    }
    let state = block.number(state_of(write, tensor.is_borrowed()));
    if tensor.is_c_contiguous() {
        own.publish(bounds, state);
    } else {
        own.publish_footprint(Footprint::of(tensor), state);
    }
    fence(SeqCst);
    let writers_and_flags = WRITERS_AND_FLAGS.load(Acquire);
    if writers_and_flags & RETIRED != 0 {
        end_borrow(own);
        // The move takes milliseconds, and may yet be called off.
        while is_local() && WRITERS_AND_FLAGS.load(Acquire) & RETIRED != 0 {
            std::thread::yield_now();
        }
        return (shared().borrow)(tensor, write);
    }
    if writers_and_flags & !THREADED != 0 && has_conflict(own, tensor, &bounds, write) {
        end_borrow(own);
        return None;
    }
    Some(own)
}

/// Whether any borrow but `own` conflicts with it.
#[inline]
fn has_conflict(own: &Slot, tensor: &TensorRef, bounds: &Bounds, write: bool) -> bool {
    #[inline(never)]
    fn conflicts(slot: &Slot, tensor: &TensorRef, bounds: &Bounds, write: bool) -> bool {
        slot.conflicting(bounds, write)
            .is_some_and(|conflicting| conflicting.may_overlap(&Footprint::of(tensor)))
    }
    // Plain loops, which the compiler unrolls: most slots are free.
    for first in ThreadSlots::all() {
        for block in first.with_overflow() {
            for slot in &block.slots {
                if !slot.is_free() && !ptr::eq(slot, own) && conflicts(slot, tensor, bounds, write)
                {
                    return true;
                }
            }
        }
    }
    false
}

pub(crate) extern "C" fn end_borrow(slot: &Slot) {
    if slot.end() {
        WRITERS_AND_FLAGS.fetch_sub(1, Release);
    }
}

/// Closes this copy's table, unless it has live borrows, which another table would not know of.
pub(crate) fn retire() -> bool {
    WRITERS_AND_FLAGS.fetch_or(RETIRED, SeqCst);
    fence(SeqCst);
    // A thread without a block takes its first borrow with a fence.
    if FIRST_BLOCK.links.taken.load(Acquire) {
        require_fences();
    }
    let idle = ThreadSlots::all().flat_map(ThreadSlots::slots).all(Slot::is_free);
    if !idle {
        WRITERS_AND_FLAGS.fetch_and(!RETIRED, SeqCst);
    }
    idle
}
