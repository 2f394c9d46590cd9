//! The bytes that a tensor touches, and whether two tensors share any.

use smallvec::SmallVec;

use crate::TensorRef;
use crate::tensor::descriptor::geometry::sorted_axes;

/// Beyond this many axes with gaps, the innermost gaps count as touched.
pub(in crate::tensor) const MAX_AXES: usize = 6;
/// An exact answer can take exponential time. After this many steps, it is "maybe".
const MAX_STEPS: u32 = 1 << 16;

/// The range of bytes from a tensor's lowest to its highest, including any gaps.
#[derive(Clone, Copy, Debug)]
pub(in crate::tensor) struct Bounds {
    /// Tensors in different spaces never overlap. All memory that the host can read is space 0.
    pub space: u64,
    pub start: u64,
    pub end: u64,
}

impl Bounds {
    #[inline]
    pub fn of(tensor: &TensorRef) -> Self {
        let (device, data) = (tensor.device(), tensor.data_ptr().addr() as u64);
        let device_key = (device.device_type() as u64) << 32 | u64::from(device.index() as u32);
        let (space, first) = if device.is_host() {
            (0, data)
        } else if device.has_addresses() {
            (device_key, data)
        } else {
            (device_key.rotate_left(24) ^ data, tensor.byte_offset())
        };
        let span = tensor.byte_span();
        Self {
            space,
            start: first.wrapping_add_signed(span.start),
            end: first.wrapping_add_signed(span.end),
        }
    }

    /// Like [`Bounds::of`], if the tensor is plain.
    #[inline(always)]
    pub fn of_plain(tensor: &TensorRef) -> Option<Self> {
        let start = tensor.data_ptr().addr() as u64;
        let end = start.wrapping_add_signed(tensor.byte_span().end);
        tensor.is_plain().then_some(Self { space: 0, start, end })
    }

    #[inline]
    pub fn intersects(&self, other: &Self) -> bool {
        self.space == other.space && self.start < other.end && other.start < self.end
    }
}

/// An axis's step in bytes, and its highest index.
pub(in crate::tensor) type Axis = (u64, u64);

/// The bytes that a tensor touches: `start + Σ step × index + offset`, for every index of each
/// axis. The innermost axes, which leave no gaps, are merged into one run, and `offset` is any
/// position in that run.
#[derive(Debug)]
pub(in crate::tensor) struct Footprint {
    pub bounds: Bounds,
    /// The axes outside the run. It is empty for a tensor without gaps.
    pub axes: SmallVec<[Axis; MAX_AXES]>,
}

impl Footprint {
    pub fn of(tensor: &TensorRef) -> Self {
        let mut axes = SmallVec::new();
        if !tensor.is_c_contiguous() && tensor.pitch().is_multiple_of(8) {
            let item = u64::from(tensor.pitch() / 8);
            let sorted = sorted_axes(tensor.shape(), tensor.strides());
            let mut run = item;
            for (index, &(stride, size)) in sorted.iter().enumerate() {
                let (step, last) = (stride as u64 * item, size as u64 - 1);
                if axes.is_empty() && (step <= run || sorted.len() - index > MAX_AXES) {
                    run += step * last;
                } else {
                    axes.push((step, last));
                }
            }
        }
        Self { bounds: Bounds::of(tensor), axes }
    }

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

fn reach(terms: &[Axis]) -> u64 {
    terms.iter().map(|(step, last)| step * last).sum()
}

fn gcd(a: u64, b: u64) -> u64 {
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
