//! The record of one borrow, which other threads read without a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::tensor::borrow::footprint::{Bounds, Footprint, MAX_AXES};

// The parts of a slot's state.
const FREE: u64 = 0;
const READ: u64 = 1;
const WRITE: u64 = 2;
/// The borrow is on a call's argument, so it cannot outlive that call.
const ENDS_WITH_CALL: u64 = 4;
const ONE_AXIS: u64 = 8;
/// The rest numbers the borrows of a block, so that others can tell a torn read.
pub(super) const ONE_BORROW: u64 = 256;

/// The state of a borrow, without its axes and its number.
#[inline(always)]
pub(super) fn state_of(write: bool, ends_with_call: bool) -> u64 {
    (if write { WRITE } else { READ }) | if ends_with_call { ENDS_WITH_CALL } else { 0 }
}

/// Every copy of dlbridge knows this layout.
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

    /// Only the thread that has the block calls this, on a free slot.
    #[inline(always)]
    pub(super) fn publish(&self, Bounds { space, start, end }: Bounds, state: u64) {
        // Whoever reads a new field must then see that the last borrow has ended.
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

    /// The slot's borrow, if it meets `bounds` and one of the two is a write.
    #[inline]
    pub(super) fn conflicting(&self, bounds: &Bounds, write: bool) -> Option<Footprint> {
        let state = self.state.load(Acquire);
        if state & if write { READ | WRITE } else { WRITE } == 0 {
            return None;
        }
        let [space, start, end] = self.bounds.each_ref().map(|word| word.load(Relaxed));
        let theirs = Bounds { space, start, end };
        if !theirs.intersects(bounds) {
            // The bounds may be a later borrow's, and the earlier one's writes must then be visible.
            fence(Acquire);
            return None;
        }
        let axes = self.axes.iter().take((state % ONE_BORROW / ONE_AXIS) as usize);
        let axes = axes.map(|[step, last]| (step.load(Relaxed), last.load(Relaxed))).collect();
        fence(Acquire);
        // If the slot was reused meanwhile, its new borrow came after ours and will see ours.
        (self.state.load(Acquire) == state).then_some(Footprint { bounds: theirs, axes })
    }
}
