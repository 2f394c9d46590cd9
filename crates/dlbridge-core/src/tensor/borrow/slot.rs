//! The record of one borrow, which other threads read without a lock.

use std::array::from_fn;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::footprint::{Bounds, Footprint, MAX_AXES};
use super::sync::{AtomicU64, fence};

// A slot's state is one word. Bits 0 to 2 and bit 7 are flags, bits 3 to 5 count the axes that are
// in use, and the bits from 8 up are the borrow's sequence number.
const FREE: u64 = 0;
const READ: u64 = 1;
const WRITE: u64 = 2;
/// The borrow is on a call's argument, so it cannot outlive that call.
const ENDS_WITH_CALL: u64 = 4;
const ONE_AXIS: u64 = 8;
/// The slot is not one of a thread's eight. The table wants to be told when its borrow ends, so
/// that it can free the slot soon. Copies of revision 0 neither set this flag nor heed it.
pub(super) const OVERFLOW: u64 = 128;
/// One step of the sequence number. Each borrow that a `ThreadSlots` records gets a new number, so
/// another thread can tell that a slot was reused while it was reading the fields.
pub(super) const ONE_BORROW: u64 = 256;

/// The state of a borrow, without its axes and its number.
#[inline(always)]
pub(super) fn state_of(write: bool, ends_with_call: bool) -> u64 {
    (if write { WRITE } else { READ }) | if ends_with_call { ENDS_WITH_CALL } else { 0 }
}

#[inline(always)]
fn opposes(state: u64, write: bool) -> bool {
    state & if write { READ | WRITE } else { WRITE } != 0
}

/// The record of one borrow. Every copy of dlbridge reads and writes this layout directly.
#[repr(C, align(32))]
pub(crate) struct Slot {
    state: AtomicU64,
    bounds: [AtomicU64; 3],
    axes: [[AtomicU64; 2]; MAX_AXES],
}

impl Slot {
    pub(super) fn new() -> Self {
        Self {
            state: AtomicU64::new(FREE),
            bounds: from_fn(|_| AtomicU64::new(0)),
            axes: from_fn(|_| from_fn(|_| AtomicU64::new(0))),
        }
    }

    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.state.load(Acquire) == FREE
    }

    pub(super) fn ends_with_call(&self) -> bool {
        self.state.load(Relaxed) & ENDS_WITH_CALL != 0
    }

    #[inline]
    pub(super) fn is_overflow(&self) -> bool {
        self.state.load(Relaxed) & OVERFLOW != 0
    }

    /// Records a borrow. The slot must be free, and only the thread that owns it may call this.
    #[inline(always)]
    pub(super) fn publish(&self, Bounds { space, start, end }: Bounds, state: u64) {
        // Pairs with the `Acquire` fence in `footprint`. A thread that reads one of the new
        // bounds must also see that the slot's previous borrow has ended.
        fence(Release);
        for (word, value) in self.bounds.iter().zip([space, start, end]) {
            word.store(value, Relaxed);
        }
        self.state.store(state, Release);
    }

    /// Like [`Slot::publish`], for a tensor that may have gaps.
    #[inline(always)]
    pub(super) fn publish_footprint(&self, Footprint { bounds, axes }: &Footprint, state: u64) {
        // Other threads read the axes only under the lock that the caller holds.
        for (words, &(step, last)) in self.axes.iter().zip(axes) {
            words[0].store(step, Relaxed);
            words[1].store(last, Relaxed);
        }
        self.publish(*bounds, state | (axes.len() as u64 * ONE_AXIS));
    }

    /// Ends the borrow. Any thread may, and needs no lock.
    #[inline(always)]
    pub(super) fn end(&self) {
        self.state.store(FREE, Release);
    }

    /// The bounds that were last published. Only the slot's own thread can rely on them.
    #[inline(always)]
    pub(super) fn bounds(&self) -> Bounds {
        let [space, start, end] = self.bounds.each_ref().map(|word| word.load(Relaxed));
        Bounds { space, start, end }
    }

    /// Whether the slot holds a borrow that a new writer, or else a new reader, must keep clear of.
    #[inline(always)]
    pub(super) fn opposes(&self, write: bool) -> bool {
        opposes(self.state.load(Acquire), write)
    }

    /// The bytes of the slot's borrow, if it [`opposes`](Self::opposes) a new one.
    pub(super) fn footprint(&self, write: bool) -> Option<Footprint> {
        let state = self.state.load(Acquire);
        if !opposes(state, write) {
            return None;
        }
        let bounds = self.bounds();
        let axes = self.axes.iter().take((state % OVERFLOW / ONE_AXIS) as usize);
        let axes = axes.map(|[step, last]| (step.load(Relaxed), last.load(Relaxed))).collect();
        fence(Acquire);
        // A changed state means that the borrow has ended, and the bounds may be a mix of two. Any
        // new borrow in the slot came after the caller's fence, so it will find its lease gone.
        (self.state.load(Acquire) == state).then_some(Footprint { bounds, axes })
    }
}
