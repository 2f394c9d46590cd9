//! A simple shape that contains one or more footprints.

use super::footprint::{Footprint, Span, gcd, reach};

/// The bytes of `span` that lie in stripes: one of `width` bytes at its start, and again after
/// every `period`.
///
/// The columns of a matrix all have nearly the same span. It is the stripes that tell them apart.
#[derive(Clone)]
pub(super) struct Hull {
    pub span: Span,
    /// It is 0 if there is just the one stripe.
    period: u64,
    width: u64,
}

impl Hull {
    /// Of the ways to count some inner axes as part of a stripe, this takes the thinnest.
    pub fn of(Footprint { bounds, axes }: &Footprint) -> Self {
        let (span, size) = (bounds.span(), bounds.end.wrapping_sub(bounds.start));
        let stripes = (0..axes.len()).map(|inner| {
            let outer = &axes[inner..];
            let period = outer.iter().fold(0, |period, &(step, _)| gcd(period, step));
            (period, size - reach(outer))
        });
        let thinnest = stripes.max_by_key(|&(period, width)| period / width);
        let (period, width) = thinnest.unwrap_or((0, size));
        Self { span, period, width }
    }

    /// A hull that contains both.
    pub fn union(&self, other: &Self) -> Self {
        let (low, high, period, shift) = self.aligned_with(other);
        let width = low.width.max(shift.saturating_add(high.width));
        Self { span: low.span.start..low.span.end.max(high.span.end), period, width }
    }

    /// Whether a byte may lie in both. It is never wrongly `false`.
    pub fn may_meet(&self, other: &Self) -> bool {
        if self.span.end <= other.span.start || other.span.end <= self.span.start {
            return false;
        }
        let (low, high, period, shift) = self.aligned_with(other);
        period == 0 || shift < low.width || period - shift < high.width
    }

    /// The hull that starts first, the other, a period that suits both, and how far the other's
    /// stripes lie behind those of the first.
    fn aligned_with<'a>(&'a self, other: &'a Self) -> (&'a Self, &'a Self, u64, u64) {
        let (low, high) =
            if self.span.start <= other.span.start { (self, other) } else { (other, self) };
        let (period, distance) = (gcd(low.period, high.period), high.span.start - low.span.start);
        let shift = distance.checked_rem(period.into()).unwrap_or(distance);
        (low, high, period, shift.try_into().unwrap_or(u64::MAX))
    }
}
