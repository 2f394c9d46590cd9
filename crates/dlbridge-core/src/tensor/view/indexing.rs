//! Single elements. Indexing panics out of range, as it does on slices; `get` does not.
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use super::layout::Layout;
use crate::{ANY_RANK, Element, TensorMut, TensorView};

impl<T: Element, const N: usize, L: Layout> TensorView<'_, T, N, L> {
    /// The element at `index`. If there is none, it panics if it `MUST` find one.
    ///
    /// The panic gets only the number that is at fault. If it needed the others, the check of an
    /// outer loop's index could not move out of the inner loop, which would not be vectorised.
    #[inline]
    #[track_caller]
    fn element<const MUST: bool>(&self, index: impl AsRef<[usize]>) -> Option<NonNull<T>> {
        let (index, (shape, strides)) = (index.as_ref(), self.geometry());
        if index.len() != shape.len() {
            return if MUST { wrong_rank(index, self.shape()) } else { None };
        }
        let mut offset = 0isize;
        for axis in 0..index.len() {
            if index[axis] >= shape[axis] {
                return if MUST { out_of_range(axis, index[axis], self.shape()) } else { None };
            }
            // This wraps because an empty tensor's strides are not validated and may overflow. The
            // offset is then never used, since no index fits the axis of size 0.
            offset = offset.wrapping_add(strides[axis].wrapping_mul(index[axis] as isize));
        }
        // SAFETY: the index is within the shape, so the tensor is not empty. Validation then found
        // that the address is not null, and that no element's offset overflows.
        Some(unsafe { NonNull::new_unchecked(self.viewed.data().cast::<T>()).offset(offset) })
    }

    /// The element at `index`, or `None` if that is out of range or of another rank.
    #[inline]
    pub fn get(&self, index: impl AsRef<[usize]>) -> Option<&T> {
        // SAFETY: the borrow keeps writers away, and every bit pattern is a valid element.
        self.element::<false>(index).map(|element| unsafe { element.as_ref() })
    }
}

impl<T: Element, const N: usize, L: Layout> TensorMut<'_, T, N, L> {
    /// The element at `index`, or `None` if that is out of range or of another rank.
    #[inline]
    pub fn get_mut(&mut self, index: impl AsRef<[usize]>) -> Option<&mut T> {
        // SAFETY: the borrow keeps every other view away, and `self` is borrowed mutably.
        self.view.element::<false>(index).map(|mut element| unsafe { element.as_mut() })
    }
}

#[cold]
#[inline(never)]
#[track_caller]
fn out_of_range(axis: usize, position: usize, shape: &[usize]) -> ! {
    let (before, after) = ("_, ".repeat(axis), ", _".repeat(shape.len() - axis - 1));
    panic!("index [{before}{position}{after}] is out of range for shape {shape:?}")
}

#[cold]
#[track_caller]
fn wrong_rank(index: &[usize], shape: &[usize]) -> ! {
    panic!("index {index:?} is out of range for shape {shape:?}")
}

macro_rules! indexing {
    ([$($generics:tt)*] $Index:ty, $N:tt, |$index:ident| $as_array:expr) => {
        impl<T: Element, L: Layout, $($generics)*> Index<$Index> for TensorView<'_, T, $N, L> {
            type Output = T;

            #[inline]
            #[track_caller]
            fn index(&self, $index: $Index) -> &T {
                // SAFETY: as in `get`. With `true`, there is an element or a panic.
                unsafe { self.element::<true>($as_array).unwrap_unchecked().as_ref() }
            }
        }

        impl<T: Element, L: Layout, $($generics)*> Index<$Index> for TensorMut<'_, T, $N, L> {
            type Output = T;

            #[inline]
            #[track_caller]
            fn index(&self, index: $Index) -> &T {
                &self.view[index]
            }
        }

        impl<T: Element, L: Layout, $($generics)*> IndexMut<$Index> for TensorMut<'_, T, $N, L> {
            #[inline]
            #[track_caller]
            fn index_mut(&mut self, $index: $Index) -> &mut T {
                // SAFETY: as in `get_mut`. With `true`, there is an element or a panic.
                unsafe { self.view.element::<true>($as_array).unwrap_unchecked().as_mut() }
            }
        }
    };
}

indexing!([const N: usize] [usize; N], N, |index| index);
indexing!([] usize, 1, |index| [index]);
indexing!([] & [usize], ANY_RANK, |index| index);
