//! The record of one borrow, which other threads read without a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::tensor::borrow::footprint::{Bounds, Footprint, MAX_AXES};

// A slot's state is one word. Bits 0 to 2 are flags, bits 3 to 7 count the axes that are in use,
// and the rest is the borrow's sequence number.
const FREE: u64 = 0;
const READ: u64 = 1;
const WRITE: u64 = 2;
/// The borrow is on a call's argument, so it cannot outlive that call.
const ENDS_WITH_CALL: u64 = 4;
const ONE_AXIS: u64 = 8;
/// One step of the sequence number. Each borrow that a `ThreadSlots` records gets a new number, so
/// another thread can tell that a slot was reused while it was reading the fields.
pub(super) const ONE_BORROW: u64 = 256;

/// The state of a borrow, without its axes and its number.
#[inline(always)]
pub(super) fn state_of(write: bool, ends_with_call: bool) -> u64 {
    (if write { WRITE } else { READ }) | if ends_with_call { ENDS_WITH_CALL } else { 0 }
}

/// The record of one borrow. Every copy of dlbridge reads and writes this layout directly.
#[repr(C, align(32))]
pub(crate) struct Slot {
    state: AtomicU64,
    bounds: [AtomicU64; 3],
    axes: [[AtomicU64; 2]; MAX_AXES],
}

impl Slot {
    pub(super) const fn new() -> Self {
        Self {
            state: AtomicU64::new(FREE),
            bounds: [const { AtomicU64::new(0) }; 3],
            axes: [const { [AtomicU64::new(0), AtomicU64::new(0)] }; MAX_AXES],
        }
    }

    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.state.load(Acquire) == FREE
    }

    pub(super) fn ends_with_call(&self) -> bool {
        self.state.load(Relaxed) & ENDS_WITH_CALL != 0
    }

    /// Records a borrow. The slot must be free, and only the thread that owns it may call this.
    #[inline(always)]
    pub(super) fn publish(&self, Bounds { space, start, end }: Bounds, state: u64) {
        // Pairs with the `Acquire` fences in `conflicting`. A thread that reads one of the new
        // bounds must also see that the slot's previous borrow has ended.
        fence(Release);
        for (word, value) in self.bounds.iter().zip([space, start, end]) {
            word.store(value, Relaxed);
        }
        self.state.store(state, Release);
    }

    /// Like [`Slot::publish`], for a tensor that may have gaps.
    #[inline(never)]
    pub(super) fn publish_footprint(&self, Footprint { bounds, axes }: Footprint, state: u64) {
        fence(Release);
        for (words, &(step, last)) in self.axes.iter().zip(&axes) {
            words[0].store(step, Relaxed);
            words[1].store(last, Relaxed);
        }
        self.publish(bounds, state | (axes.len() as u64 * ONE_AXIS));
    }

    #[inline(always)]
    pub(super) fn end_read(&self) {
        self.state.store(FREE, Release);
    }

    /// Ends the borrow, and says whether it was a writer's.
    #[inline]
    pub(super) fn end(&self) -> bool {
        let was_write = self.state.load(Relaxed) & WRITE != 0;
        self.state.store(FREE, Release);
        was_write
    }

    /// The slot's borrow, if its range intersects `bounds` and at least one of the two writes.
    #[inline]
    pub(super) fn conflicting(&self, bounds: &Bounds, write: bool) -> Option<Footprint> {
        let state = self.state.load(Acquire);
        if state & if write { READ | WRITE } else { WRITE } == 0 {
            return None;
        }
        let [space, start, end] = self.bounds.each_ref().map(|word| word.load(Relaxed));
        let theirs = Bounds { space, start, end };
        if !theirs.intersects(bounds) {
            // The slot may have been reused since `state` was read, and these may be the new
            // borrow's bounds. The old borrow, which may have overlapped ours, has then ended, and
            // this fence makes its writes to the tensor visible.
            fence(Acquire);
            return None;
        }
        let axes = self.axes.iter().take((state % ONE_BORROW / ONE_AXIS) as usize);
        let axes = axes.map(|[step, last]| (step.load(Relaxed), last.load(Relaxed))).collect();
        fence(Acquire);
        // A changed state means that the borrow has ended, and the fields may be a mix of two. Any
        // new borrow in the slot came after ours was published, so it will find ours.
        (self.state.load(Acquire) == state).then_some(Footprint { bounds: theirs, axes })
    }
}
