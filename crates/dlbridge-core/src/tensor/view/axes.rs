//! A view's own copy of what indexing needs.

use crate::TensorRef;

/// The highest rank whose shape and strides a view holds itself.
const MOST: usize = 6;

/// The shape and strides of a view of rank `N`.
///
/// The tensor's descriptor has them too, but behind a pointer. For all that the compiler knows, a
/// write to an element could change them there, so a loop would load them again for each element,
/// and would not be vectorised. The same goes for this copy if its address is ever passed on.
pub(super) struct Axes<const N: usize> {
    shape: [usize; MOST],
    strides: [isize; MOST],
}

impl<const N: usize> Axes<N> {
    /// `tensor` must have rank `N`.
    #[inline(always)]
    pub fn of(tensor: &TensorRef) -> Self {
        let mut axes = Self { shape: [0; MOST], strides: [0; MOST] };
        if N <= MOST {
            axes.shape[..N].copy_from_slice(tensor.shape());
            axes.strides[..N].copy_from_slice(tensor.strides());
        }
        axes
    }

    /// The shape and strides. `None` if the rank is too high, or is not fixed.
    #[inline(always)]
    pub fn get(&self) -> Option<(&[usize], &[isize])> {
        // `Option::zip` is not marked `#[inline]`. It would be inlined too late for a loop's sake.
        if N <= MOST { Some((&self.shape[..N], &self.strides[..N])) } else { None }
    }
}
