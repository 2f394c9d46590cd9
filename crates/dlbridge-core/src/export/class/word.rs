//! The state of an instance's lock, in one atomic word.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use crate::sys::fork::at_fork;

/// The number of readers. It cannot overflow, since each has an entry in a list of its thread.
const READERS: u64 = (1 << 44) - 1;
const WRITER: u64 = 1 << 44;
const HOLDERS: u64 = READERS | WRITER;
/// A thread is waiting, so newcomers go behind it.
const QUEUED: u64 = 1 << 45;
/// The garbage collector has looked at the value, and may be about to look again.
const SHOWN: u64 = 1 << 46;
/// The top bits say in which [`generation`] the lock was last taken while it was free.
const GENERATION_SHIFT: u32 = 48;

static GENERATION: AtomicU16 = AtomicU16::new(0);

/// How many forks lie between the first process and this one.
#[inline]
pub(super) fn generation() -> u16 {
    GENERATION.load(Relaxed)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

impl Access {
    pub fn excludes(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }

    #[inline]
    fn weight(self) -> u64 {
        if self == Self::Write { WRITER } else { 1 }
    }
}

pub(super) struct Word(AtomicU64);

impl Word {
    pub fn new() -> Self {
        static IS_COUNTING: AtomicBool = AtomicBool::new(false);
        extern "C" fn count_fork() {
            GENERATION.fetch_add(1, Relaxed);
        }
        if !IS_COUNTING.load(Relaxed) && !IS_COUNTING.swap(true, Relaxed) {
            at_fork(None, None, Some(count_fork));
        }
        Self(AtomicU64::new(0))
    }

    /// Takes the lock if that needs no wait. Only one whose turn it is may pass those who wait.
    #[inline]
    pub fn take(&self, access: Access, has_turn: bool) -> bool {
        let holders = if access == Access::Write { HOLDERS } else { WRITER };
        let obstacles = holders | SHOWN | if has_turn { 0 } else { QUEUED };
        let take = |word| (word & obstacles == 0).then(|| stamped(word) + access.weight());
        self.0.fetch_update(Acquire, Relaxed, take).is_ok()
    }

    /// Takes the lock as a writer unless it is held, and keeps all others out from then on, until
    /// [`Word::end_showing`].
    ///
    /// The collector looks at every object twice, and would free live objects if the second look
    /// showed less than the first. It has the GIL throughout, so whoever has the GIL may end this.
    pub fn take_for_collector(&self) -> bool {
        let take = |word| (word & HOLDERS == 0).then(|| stamped(word) | WRITER | SHOWN);
        self.0.fetch_update(Acquire, Relaxed, take).is_ok()
    }

    /// Gives the lock up, and says whether that has freed it for a thread that waits.
    #[inline]
    pub fn release(&self, access: Access) -> bool {
        (self.0.fetch_sub(access.weight(), Release) - access.weight()) & (HOLDERS | QUEUED)
            == QUEUED
    }

    pub fn is_held(&self) -> bool {
        self.0.load(Acquire) & HOLDERS != 0
    }

    /// Whether it has been held since before a fork, by a thread that will never release it here.
    pub fn is_held_by_ancestor(&self) -> bool {
        let word = self.0.load(Relaxed);
        word & HOLDERS != 0 && word >> GENERATION_SHIFT != u64::from(generation())
    }

    pub fn is_shown(&self) -> bool {
        self.0.load(Relaxed) & SHOWN != 0
    }

    /// The thread must have the GIL.
    pub fn end_showing(&self) {
        self.0.fetch_and(!SHOWN, Relaxed);
    }

    pub fn set_queued(&self, is_queued: bool) {
        if is_queued {
            self.0.fetch_or(QUEUED, Relaxed)
        } else {
            self.0.fetch_and(!QUEUED, Relaxed)
        };
    }
}

#[inline]
fn stamped(word: u64) -> u64 {
    if word & HOLDERS != 0 {
        return word;
    }
    word & (QUEUED | SHOWN) | u64::from(generation()) << GENERATION_SHIFT
}
