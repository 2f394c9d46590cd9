//! The state of an instance's lock, in one atomic word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::fork::{count_forks, generation};

/// The number of readers. It cannot overflow, since each has an entry in a list of its thread.
const READERS: u64 = (1 << 44) - 1;
const WRITER: u64 = 1 << 44;
const HOLDERS: u64 = READERS | WRITER;
/// A thread is waiting, so newcomers go behind it.
const QUEUED: u64 = 1 << 45;
/// The garbage collector has looked at the value, and may be about to look again.
const SHOWN: u64 = 1 << 46;
/// A word that is [`SHOWN`] has no readers, so their bits say in which round of looks that was.
const ROUND: u64 = READERS;
/// The top bits say in which [`generation`] the lock was last taken while it was free.
const GENERATION_SHIFT: u32 = 48;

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
        count_forks();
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
    /// [`Word::end_showing_before`].
    ///
    /// The collector looks at every object twice, and would free live objects if the second look
    /// showed less than the first. Both looks fall into one `round`.
    pub fn take_for_collector(&self, round: u64) -> bool {
        let shown = |word| stamped(word & !ROUND) | WRITER | SHOWN | round & ROUND;
        let take = |word| (!is_held(word)).then(|| shown(word));
        self.0.fetch_update(Acquire, Relaxed, take).is_ok()
    }

    /// Gives the lock up, and says whether that has freed it for a thread that waits.
    #[inline]
    pub fn release(&self, access: Access) -> bool {
        (self.0.fetch_sub(access.weight(), Release) - access.weight()) & (HOLDERS | QUEUED)
            == QUEUED
    }

    pub fn is_held(&self) -> bool {
        is_held(self.0.load(Acquire))
    }

    /// Whether it has been held since before a fork, by a thread that will never release it here.
    pub fn is_held_by_ancestor(&self) -> bool {
        let word = self.0.load(Relaxed);
        is_held(word) && word >> GENERATION_SHIFT != u64::from(generation())
    }

    pub fn is_shown(&self) -> bool {
        self.0.load(Relaxed) & SHOWN != 0
    }

    /// Lets others in again, unless the collector has looked in `round` or later.
    pub fn end_showing_before(&self, round: u64) {
        let is_over = |word: u64| word & SHOWN != 0 && word & ROUND < round;
        let end = |word| is_over(word).then_some(word & !(SHOWN | ROUND));
        let _ = self.0.fetch_update(Relaxed, Relaxed, end);
    }

    pub fn set_queued(&self, is_queued: bool) {
        if is_queued {
            self.0.fetch_or(QUEUED, Relaxed)
        } else {
            self.0.fetch_and(!QUEUED, Relaxed)
        };
    }
}

fn is_held(word: u64) -> bool {
    word & if word & SHOWN == 0 { HOLDERS } else { WRITER } != 0
}

#[inline]
fn stamped(word: u64) -> u64 {
    if word & HOLDERS != 0 {
        return word;
    }
    word & QUEUED | u64::from(generation()) << GENERATION_SHIFT
}
