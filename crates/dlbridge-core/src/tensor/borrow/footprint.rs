//! The bytes that a tensor touches, and whether two tensors share any.

use std::ops::Range;

use smallvec::SmallVec;

/// Beyond this many axes with gaps, the innermost gaps count as touched.
pub(super) const MAX_AXES: usize = 6;
/// An exact answer can take exponential time. After this many steps, it is "maybe".
const MAX_STEPS: u32 = 1 << 16;

/// A range of bytes on one line, on which the spaces of all devices lie end to end.
pub(super) type Span = Range<u128>;

/// The range of bytes from a tensor's lowest to its highest, including any gaps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    /// Tensors in different spaces never overlap. All memory that the host can read is space 0.
    pub space: u64,
    pub start: u64,
    pub end: u64,
}

impl Bounds {
    #[inline]
    pub fn span(&self) -> Span {
        let place = |address| u128::from(self.space) << 64 | u128::from(address);
        place(self.start)..place(self.end)
    }

    #[inline]
    pub fn intersects(&self, other: &Self) -> bool {
        self.space == other.space && self.start < other.end && other.start < self.end
    }
}

/// An axis's step in bytes, and its highest index.
pub(super) type Axis = (u64, u64);

/// The bytes that a tensor touches: `start + Σ step × index + offset`, for every index of each
/// axis. The innermost axes, which leave no gaps, are merged into one run, and `offset` is any
/// position in that run.
#[derive(Debug)]
pub(super) struct Footprint {
    pub bounds: Bounds,
    /// The axes outside the run, by rising step. It is empty for a tensor without gaps.
    pub axes: SmallVec<[Axis; MAX_AXES]>,
}

impl From<Bounds> for Footprint {
    #[inline(always)]
    fn from(bounds: Bounds) -> Self {
        Self { bounds, axes: SmallVec::new() }
    }
}

impl Footprint {
    /// Whether a byte may lie in both. It is never wrongly `false`.
    pub fn may_overlap(&self, other: &Self) -> bool {
        if !self.bounds.intersects(&other.bounds) {
            return false;
        }
        // Count this tensor's bytes up from its first, and `other`'s down from its last. They share
        // a byte if the two distances add up to `target`. So the question is whether `target` is a
        // sum of steps from both tensors, plus at most `slack` bytes from within their two runs.
        let mut terms: SmallVec<[Axis; 2 * MAX_AXES]> =
            self.axes.iter().chain(&other.axes).copied().collect();
        terms.sort_unstable_by(|a, b| b.cmp(a));
        terms.dedup_by(|next, kept| {
            let same_step = next.0 == kept.0;
            kept.1 += if same_step { next.1 } else { 0 };
            same_step
        });
        let size = |bounds: Bounds| bounds.end - bounds.start - 1;
        let slack = size(self.bounds) + size(other.bounds) - reach(&terms);
        let target = other.bounds.end - 1 - self.bounds.start;
        is_reachable(&terms, target, slack, &mut { MAX_STEPS })
    }
}

/// How far the last index of each axis leads, in all.
pub(super) fn reach(terms: &[Axis]) -> u64 {
    terms.iter().map(|(step, last)| step * last).sum()
}

pub(super) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn is_reachable(terms: &[Axis], target: u64, slack: u64, steps_left: &mut u32) -> bool {
    let Some((&(step, last), rest)) = terms.split_first() else { return target <= slack };
    if target % terms.iter().fold(0, |divisor, term| gcd(divisor, term.0)) > slack {
        return false;
    }
    let fewest = target.saturating_sub(reach(rest) + slack).div_ceil(step);
    (fewest..=last.min(target / step)).any(|count| {
        *steps_left = steps_left.saturating_sub(1);
        *steps_left == 0 || is_reachable(rest, target - count * step, slack, steps_left)
    })
}
