//! A view's own copy of what indexing needs.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice;

use crate::TensorRef;

/// The highest rank whose shape and strides a view holds itself.
const MOST: usize = 6;

/// The shape and strides of a view of rank `N`.
///
/// The tensor's descriptor has them too, but behind a pointer. For all that the compiler knows, a
/// write to an element could change them there, so a loop would load them again for each element,
/// and would not be vectorised. The same goes for this copy if its address is ever passed on.
pub(super) struct Axes<const N: usize> {
    /// Only the first `N` are written, and none if there are more than fit.
    shape: [MaybeUninit<usize>; MOST],
    strides: [MaybeUninit<isize>; MOST],
}

impl<const N: usize> Axes<N> {
    /// `tensor` must have rank `N`.
    #[inline(always)]
    pub fn of(tensor: &TensorRef) -> Self {
        let (shape, strides) = ([MaybeUninit::uninit(); MOST], [MaybeUninit::uninit(); MOST]);
        let mut axes = Self { shape, strides };
        if N <= MOST {
            for axis in 0..N {
                axes.shape[axis].write(tensor.shape()[axis]);
                axes.strides[axis].write(tensor.strides()[axis]);
            }
        }
        axes
    }

    /// The shape and strides. `None` if the rank is too high, or is not fixed.
    #[inline(always)]
    pub fn get(&self) -> Option<(&[usize], &[isize])> {
        // `Option::zip` is not marked `#[inline]`. It would be inlined too late for a loop's sake.
        if N > MOST {
            return None;
        }
        let (shape, strides) = (self.shape.as_ptr().cast(), self.strides.as_ptr().cast());
        // SAFETY: `of` has written the first `N` of each.
        unsafe { Some((slice::from_raw_parts(shape, N), slice::from_raw_parts(strides, N))) }
    }
}
