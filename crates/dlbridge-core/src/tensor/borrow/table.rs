//! The slots of all threads, and the search for a conflict among them.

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

/// In [`WRITERS_AND_FLAGS`]: this copy has joined another copy's table, or is trying to.
const RETIRED: u64 = 1 << 63;
/// In [`WRITERS_AND_FLAGS`]: other threads may be taking borrows, so a reader needs a fence.
pub(super) const THREADED: u64 = 1 << 62;

/// The number of live write borrows, and two flags. While it is 0, a reader needs neither a fence
/// nor a search for conflicts.
static WRITERS_AND_FLAGS: AtomicU64 = AtomicU64::new(0);
static FIRST_THREAD_SLOTS: ThreadSlots = ThreadSlots::new();

/// The thread-local cell that holds a thread's [`ThreadSlots`], from its first borrow until it
/// ends.
pub(crate) type OwnSlots = Cell<Option<&'static ThreadSlots>>;

thread_local! {
    static OWN_SLOTS: OwnSlots = const { Cell::new(None) };
}

/// The slots of one thread. They are never freed; when the thread ends, a later thread reuses them.
///
/// Every copy of dlbridge knows the fields up to `last_borrow`.
#[repr(C, align(64))]
pub(crate) struct ThreadSlots {
    slots: [Slot; 8],
    pub(super) writers_and_flags: &'static AtomicU64,
    last_borrow: AtomicU64,
    links: Links,
}

/// The links between [`ThreadSlots`]. They have their own cache line, since other threads read them
/// often and they are seldom written.
#[repr(align(64))]
struct Links {
    /// More slots of the same thread.
    overflow: OnceRef<'static, ThreadSlots>,
    /// The slots of the next thread in the list.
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

    /// Adds the next sequence number to `state`. Only the thread that owns the slots may call this.
    #[inline(always)]
    pub(super) fn number(&self, state: u64) -> u64 {
        let number = self.last_borrow.load(Relaxed).wrapping_add(ONE_BORROW);
        self.last_borrow.store(number, Relaxed);
        number | state
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        successors(Some(&FIRST_THREAD_SLOTS), |thread_slots| thread_slots.links.next.get())
    }

    fn with_overflow(&'static self) -> impl Iterator<Item = &'static Self> {
        successors(Some(self), |thread_slots| thread_slots.links.overflow.get())
    }

    fn slots(&'static self) -> impl Iterator<Item = &'static Slot> {
        self.with_overflow().flat_map(|thread_slots| &thread_slots.slots)
    }

    #[cold]
    fn follow(link: &OnceRef<'static, Self>) -> &'static Self {
        // This takes no lock, since a fork could leave one locked. If two threads race, the loser's
        // allocation is leaked.
        link.get_or_init(|| Box::leak(Box::new(Self::new())))
    }

    #[inline]
    fn free_or_new_slot(&'static self) -> &'static Slot {
        let mut thread_slots = self;
        loop {
            match thread_slots.free_slot() {
                Some(slot) => return slot,
                None => thread_slots = Self::follow(&thread_slots.links.overflow),
            }
        }
    }

    #[cold]
    fn take() -> &'static Self {
        struct GiveBack;
        impl Drop for GiveBack {
            fn drop(&mut self) {
                OWN_SLOTS
                    .take()
                    .inspect(|thread_slots| thread_slots.links.taken.store(false, Release));
            }
        }
        thread_local!(static GIVE_BACK: GiveBack = const { GiveBack });
        static FORK_HANDLED: AtomicBool = AtomicBool::new(false);

        if !FORK_HANDLED.swap(true, Relaxed) {
            at_fork(None, None, Some(forget_other_threads));
        }
        let mut thread_slots = &FIRST_THREAD_SLOTS;
        while thread_slots.links.taken.swap(true, Acquire) {
            thread_slots = Self::follow(&thread_slots.links.next);
        }
        if !ptr::eq(thread_slots, &FIRST_THREAD_SLOTS) || !may_skip_fences() {
            require_fences();
        }
        OWN_SLOTS.set(Some(thread_slots));
        // The first access registers the destructor that gives the slots back. That fails while the
        // thread's last destructors run, and the slots then stay taken.
        let _ = GIVE_BACK.try_with(|_| ());
        thread_slots
    }
}

/// Whether a reader may skip its fence while its thread is the only one with slots. That needs
/// `membarrier`, with which a second thread can make up for the skipped fences.
fn may_skip_fences() -> bool {
    const UNKNOWN: u8 = 2;
    // This takes no lock, since a fork could leave one locked. If threads race, all of them use the
    // answer that was stored first.
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    let ask = |known| (known == UNKNOWN).then(|| membarrier::is_available().into());
    let _ = ANSWER.fetch_update(Relaxed, Relaxed, ask);
    ANSWER.load(Relaxed) == 1
}

/// Makes readers use a fence from now on. The borrows that were published without one become
/// visible to this thread.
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

/// Runs in the child of a fork, and ends the borrows of calls that were in progress on other
/// threads. Those threads do not exist in the child, so the calls would never end them.
///
/// Other borrows stay, since their views may have been sent to the thread that forked.
extern "C" fn forget_other_threads() {
    let own = OWN_SLOTS.get();
    let is_lost = |thread_slots: &&ThreadSlots| {
        thread_slots.links.taken.load(Relaxed) && own.is_none_or(|own| !ptr::eq(own, *thread_slots))
    };
    let lost = ThreadSlots::all().filter(is_lost).flat_map(ThreadSlots::slots);
    lost.filter(|slot| slot.ends_with_call()).for_each(|slot| end_borrow(slot));
}

pub(crate) extern "C" fn own_slots() -> *const OwnSlots {
    OWN_SLOTS.with(ptr::from_ref)
}

pub(crate) extern "C" fn borrow(tensor: &TensorRef, write: bool) -> Option<&'static Slot> {
    let thread_slots = OWN_SLOTS.get().unwrap_or_else(ThreadSlots::take);
    let (own, bounds) = (thread_slots.free_or_new_slot(), Bounds::of(tensor));
    if write {
        WRITERS_AND_FLAGS.fetch_add(1, SeqCst);
    }
    let state = thread_slots.number(state_of(write, tensor.is_borrowed()));
    if tensor.is_c_contiguous() {
        own.publish(bounds, state);
    } else {
        own.publish_footprint(Footprint::of(tensor), state);
    }
    fence(SeqCst);
    let writers_and_flags = WRITERS_AND_FLAGS.load(Acquire);
    if writers_and_flags & RETIRED != 0 {
        end_borrow(own);
        // This copy is joining another table. Wait until it has switched or `retire` has given up,
        // which can take milliseconds, and then ask whichever table is current.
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
            .is_some_and(|other| other.may_overlap(&Footprint::of(tensor)))
    }
    // Plain loops, which the compiler unrolls: most slots are free.
    for first in ThreadSlots::all() {
        for thread_slots in first.with_overflow() {
            for slot in &thread_slots.slots {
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

/// Closes this copy's table before it joins another, and says whether it could. It cannot while
/// there are live borrows, since the other table would not know of them.
pub(crate) fn retire() -> bool {
    WRITERS_AND_FLAGS.fetch_or(RETIRED, SeqCst);
    fence(SeqCst);
    // A thread that already has slots may have published a borrow without a fence, which must be
    // visible before the scan. Any other thread takes its first borrow in `borrow`, which has a
    // fence and will see `RETIRED`.
    if FIRST_THREAD_SLOTS.links.taken.load(Acquire) {
        require_fences();
    }
    let idle = ThreadSlots::all().flat_map(ThreadSlots::slots).all(Slot::is_free);
    if !idle {
        WRITERS_AND_FLAGS.fetch_and(!RETIRED, SeqCst);
    }
    idle
}
