//! Iteration over strided elements, in C order.
#![allow(unsafe_code)]

use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::ptr::NonNull;

use smallvec::{SmallVec, smallvec};

use crate::TensorRef;

/// The offset of each element from the first, in elements.
pub(in crate::tensor) struct Offsets<'a> {
    /// All axes but the innermost; none for a contiguous tensor, which is one long row.
    outer_shape: &'a [usize],
    outer_strides: &'a [isize],
    outer_index: SmallVec<[usize; 7]>,
    row_len: usize,
    step: isize,
    row_start: isize,
    column: usize,
    remaining: usize,
}

impl<'a> Offsets<'a> {
    #[inline]
    pub fn new(tensor: &'a TensorRef) -> Self {
        let ((row_len, outer_shape), (step, outer_strides)) =
            match tensor.shape().split_last().zip(tensor.strides().split_last()) {
                Some(((&len, shape), (&step, strides))) if !tensor.is_c_contiguous() => {
                    ((len, shape), (step, strides))
                }
                _ => ((tensor.len(), &[][..]), (1, &[][..])),
            };
        let (outer_index, remaining) = (smallvec![0; outer_shape.len()], tensor.len());
        Self {
            outer_shape,
            outer_strides,
            outer_index,
            row_len,
            step,
            row_start: 0,
            column: 0,
            remaining,
        }
    }

    fn next_row(&mut self) {
        self.column = 0;
        for axis in (0..self.outer_index.len()).rev() {
            let (index, stride) = (&mut self.outer_index[axis], self.outer_strides[axis]);
            if *index + 1 < self.outer_shape[axis] {
                *index += 1;
                self.row_start += stride;
                return;
            }
            self.row_start -= std::mem::take(index) as isize * stride;
        }
    }
}

impl Iterator for Offsets<'_> {
    type Item = isize;

    #[inline]
    fn next(&mut self) -> Option<isize> {
        self.remaining = self.remaining.checked_sub(1)?;
        if self.column == self.row_len {
            self.next_row();
        }
        self.column += 1;
        Some(self.row_start + (self.column - 1) as isize * self.step)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }

    /// Row by row, so that the compiler sees a plain loop that it can vectorise.
    #[inline]
    fn fold<B, F: FnMut(B, isize) -> B>(mut self, mut folded: B, mut f: F) -> B {
        while self.remaining > 0 {
            let (start, step, columns) = (self.row_start, self.step, self.column..self.row_len);
            self.remaining -= columns.len();
            folded = if step == 1 {
                columns.fold(folded, |folded, column| f(folded, start + column as isize))
            } else {
                columns.fold(folded, |folded, column| f(folded, start + column as isize * step))
            };
            self.next_row();
        }
        folded
    }
}

macro_rules! iterator {
    ($(#[$doc:meta])* $name:ident, $item:ty, $as_item:ident) => {
        $(#[$doc])*
        pub struct $name<'a, T> {
            first: NonNull<T>,
            offsets: Offsets<'a>,
            items: PhantomData<$item>,
        }

        // SAFETY: it stands for references of this kind, to elements that are `Send + Sync`.
        unsafe impl<T: Send + Sync> Send for $name<'_, T> {}
        // SAFETY: as for `Send`.
        unsafe impl<T: Send + Sync> Sync for $name<'_, T> {}

        impl<'a, T> $name<'a, T> {
            /// # Safety
            /// `first` must be the first element of `tensor`, and each element must be valid as
            /// an item for `'a`.
            #[inline]
            pub(in crate::tensor) unsafe fn new(first: NonNull<T>, tensor: &'a TensorRef) -> Self {
                Self { first, offsets: Offsets::new(tensor), items: PhantomData }
            }
        }

        impl<'a, T> Iterator for $name<'a, T> {
            type Item = $item;

            #[inline]
            fn next(&mut self) -> Option<$item> {
                // SAFETY: each offset is that of an element, and comes once.
                self.offsets.next().map(|offset| unsafe { self.first.offset(offset).$as_item() })
            }

            #[inline]
            fn size_hint(&self) -> (usize, Option<usize>) {
                self.offsets.size_hint()
            }

            #[inline]
            fn fold<B, F: FnMut(B, $item) -> B>(self, init: B, mut f: F) -> B {
                let first = self.first;
                // SAFETY: as in `next`.
                self.offsets.fold(init, |folded, offset| f(folded, unsafe { first.offset(offset).$as_item() }))
            }
        }

        impl<T> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.len()).finish_non_exhaustive()
            }
        }

        impl<T> ExactSizeIterator for $name<'_, T> {}
        impl<T> FusedIterator for $name<'_, T> {}
    };
}

iterator! {
    /// The elements of a view, with the last index changing fastest.
    Iter, &'a T, as_ref
}

iterator! {
    /// The elements of a mutable view, with the last index changing fastest.
    IterMut, &'a mut T, as_mut
}
