//! Checked arithmetic on shapes and strides.

use smallvec::SmallVec;

/// The highest rank that dlbridge accepts, which is NumPy's limit too.
pub const MAX_RANK: usize = 64;

/// What [`measure`] computes from a shape and its strides.
pub(in crate::tensor) struct Extent {
    /// The number of elements.
    pub len: usize,
    /// The lowest byte that is touched, relative to the first element.
    pub low: i64,
    /// One past the highest byte.
    pub high: i64,
    pub c_contiguous: bool,
}

/// Measures a tensor whose elements are `width` bits. `None` if a size is negative or overflows.
pub(in crate::tensor) fn measure(shape: &[i64], strides: &[i64], width: u32) -> Option<Extent> {
    let width = i64::from(width);
    let (mut count, mut low, mut high) = (1i64, 0i64, 1i64);
    let (mut empty, mut c_contiguous, mut overflowed) = (false, true, false);
    for (&size, &stride) in shape.iter().zip(strides).rev() {
        // The stride of an axis of size 0 or 1 is never used, and producers put anything there.
        if size <= 1 {
            empty |= size == 0;
            if size < 0 {
                return None;
            }
            continue;
        }
        c_contiguous &= stride == count;
        count = count.checked_mul(size)?;
        let end = if stride < 0 { &mut low } else { &mut high };
        match stride.checked_mul(size - 1).and_then(|reach| end.checked_add(reach)) {
            Some(moved) => *end = moved,
            None => overflowed = true,
        }
    }
    // Even a broadcast or empty tensor must have a size in bytes that consumers can compute.
    let bits = count.checked_mul(width)?;
    if empty {
        return Some(Extent { len: 0, low: 0, high: 0, c_contiguous: true });
    }
    let to_bytes = |bits: i64| (bits as u64).div_ceil(8) as i64;
    if c_contiguous {
        return Some(Extent { len: count as usize, low: 0, high: to_bytes(bits), c_contiguous });
    }
    if overflowed {
        return None;
    }
    let (low, high) = (low.checked_mul(width)? >> 3, to_bytes(high.checked_mul(width)?));
    Some(Extent { len: count as usize, low, high, c_contiguous })
}

/// Fills in the strides of C order. Overflow is left for [`measure`] to find.
#[inline]
pub(in crate::tensor) fn fill_c_strides(shape: &[i64], mut set: impl FnMut(usize, i64)) {
    let mut stride = 1i64;
    for (axis, &size) in shape.iter().enumerate().rev() {
        set(axis, stride);
        stride = stride.wrapping_mul(size.max(1));
    }
}

/// The axes longer than 1, as (absolute stride, size), from the smallest stride to the largest.
pub(in crate::tensor) fn sorted_axes(
    shape: &[usize],
    strides: &[isize],
) -> SmallVec<[(usize, usize); 8]> {
    let axes = shape.iter().zip(strides).filter(|(size, _)| **size > 1);
    let mut axes: SmallVec<_> = axes.map(|(&size, stride)| (stride.unsigned_abs(), size)).collect();
    axes.sort_unstable();
    axes
}

/// Whether two indices might name the same element. It may be wrongly `true` for unusual strides,
/// but not for a slice or a transpose of a contiguous tensor.
pub(in crate::tensor) fn may_overlap_itself(shape: &[usize], strides: &[isize]) -> bool {
    let mut reach = 0;
    sorted_axes(shape, strides).into_iter().any(|(stride, size)| {
        let overlaps = stride <= reach;
        reach += stride * (size - 1);
        overlaps
    })
}
