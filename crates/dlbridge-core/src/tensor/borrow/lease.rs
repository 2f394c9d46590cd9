//! The spans in which a thread may borrow without looking at other threads.

use super::footprint::Span;
use super::search::{EVERYTHING, Search};

/// After this many borrows a thread visits the others again, to take back what they no longer use.
pub(super) const TERM: u32 = 4096;
/// A thread with this many leases starts afresh, which bounds the cost of keeping them in order.
const MAX_LEASES: usize = 512;

/// A promise that no other thread has a conflicting borrow or lease within `span`.
struct Lease {
    span: Span,
    /// The borrow for which the lease was taken. The rest of the span is only a guess.
    core: Span,
}

impl Lease {
    /// Retreats to halfway between its core and `wanted`, or says that it cannot.
    ///
    /// Both threads thus keep the tensor that they are known to use and the addresses nearest to
    /// it, so the borders between threads settle after a few moves.
    fn retreat_from(&mut self, wanted: &Span) -> bool {
        if self.core.end <= wanted.start {
            self.span.end = self.core.end.midpoint(wanted.start);
        } else if self.core.start >= wanted.end {
            self.span.start = wanted.end.midpoint(self.core.start);
        } else {
            return false;
        }
        true
    }
}

/// One thread's leases for reading, or those for writing.
#[derive(Default)]
pub(super) struct Leases {
    /// They do not overlap.
    sorted: Vec<Lease>,
    /// The span of one of them, which is tried first, or an empty one.
    recent: Span,
    uses_left: u32,
    uses_left_at_review: u32,
}

impl Leases {
    /// Whether a lease covers `wanted`. It counts as a use.
    #[inline(always)]
    pub fn admit(&mut self, wanted: &Span) -> bool {
        let Some(uses_left) = self.uses_left.checked_sub(1) else { return false };
        self.uses_left = uses_left;
        covers(&self.recent, wanted) || self.look_up(wanted.clone())
    }

    #[inline(never)]
    fn look_up(&mut self, wanted: Span) -> bool {
        let Some(lease) = self.sorted.get(self.first_past(wanted.start)) else { return false };
        self.recent = lease.span.clone();
        covers(&self.recent, &wanted)
    }

    /// The span of the lease that last admitted a borrow.
    pub fn recent(&self) -> &Span {
        &self.recent
    }

    /// The index of the first lease that ends above `place`.
    fn first_past(&self, place: u128) -> usize {
        self.sorted.partition_point(|lease| lease.span.end <= place)
    }

    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    pub fn cover_everything(&self) -> bool {
        self.sorted.first().is_some_and(|lease| lease.span == EVERYTHING)
    }

    /// Starts a new term if this one is used up, and says whether leases ran out with it.
    pub fn renew(&mut self) -> bool {
        let is_used_up = self.uses_left == 0;
        if is_used_up {
            self.uses_left = TERM;
        }
        is_used_up && !self.is_empty()
    }

    /// Gives up the span that `search` wants, and takes what is left out of its room.
    pub fn give_way(&mut self, search: &mut Search<'_>) {
        self.recent = Span::default();
        let wanted = &search.wanted;
        let last = self.sorted.partition_point(|lease| lease.span.start < wanted.end);
        let in_the_way = self.first_past(wanted.start).min(last)..last;
        self.sorted.extract_if(in_the_way, |lease| !lease.retreat_from(wanted)).for_each(drop);
        let (below, above) = self.sorted.split_at(self.first_past(wanted.start));
        below.last().into_iter().chain(above.first()).for_each(|lease| search.avoid(&lease.span));
    }

    /// Takes a lease on the room that `search` has found among the other threads.
    pub fn take(&mut self, mut search: Search<'_>) {
        if search.room == Some(EVERYTHING) || self.sorted.len() == MAX_LEASES {
            self.clear();
        }
        self.give_way(&mut search);
        if let Some(span) = search.room {
            self.sorted.insert(self.first_past(span.start), Lease { span, core: search.wanted });
        }
        self.uses_left_at_review = u32::MAX;
    }

    /// Gives up all leases if none has been used since the last review.
    pub fn review(&mut self) {
        if self.uses_left == self.uses_left_at_review {
            self.clear();
        }
        self.uses_left_at_review = self.uses_left;
    }

    pub fn clear(&mut self) {
        self.sorted.clear();
        self.recent = Span::default();
    }
}

#[inline(always)]
fn covers(outer: &Span, inner: &Span) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}
