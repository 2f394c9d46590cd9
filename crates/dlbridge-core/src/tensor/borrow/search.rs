//! One search for borrows that conflict with a new one.

use super::footprint::{Footprint, Span};

/// Every byte of every device.
pub(super) const EVERYTHING: Span = 0..u128::MAX;

/// A new borrow on its way past the others. Besides conflicts, it finds how large a lease can be.
pub(super) struct Search<'a> {
    pub footprint: &'a Footprint,
    pub write: bool,
    /// The span of the footprint.
    pub wanted: Span,
    /// The widest span around `wanted` that holds nothing which was passed so far. It is `None` if
    /// something lies within `wanted`, as another column of the same matrix does.
    pub room: Option<Span>,
}

impl<'a> Search<'a> {
    pub fn new(footprint: &'a Footprint, write: bool) -> Self {
        Self { footprint, write, wanted: footprint.bounds.span(), room: Some(EVERYTHING) }
    }

    /// Takes `taken` out of the room.
    pub fn avoid(&mut self, taken: &Span) {
        let Some(room) = &mut self.room else { return };
        if taken.end <= self.wanted.start {
            room.start = room.start.max(taken.end);
        } else if taken.start >= self.wanted.end {
            room.end = room.end.min(taken.start);
        } else {
            self.room = None;
        }
    }

    /// Passes a live borrow, and says whether the two may share a byte.
    pub fn hits(&mut self, other: &Footprint) -> bool {
        self.avoid(&other.bounds.span());
        other.may_overlap(self.footprint)
    }
}
