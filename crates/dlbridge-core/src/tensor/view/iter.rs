//! Iteration over strided elements, in C order.
#![allow(unsafe_code)]

use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::ptr::NonNull;

/// Neighbouring axes that can be walked as one.
#[derive(Clone, Copy)]
struct Run {
    len: usize,
    step: isize,
}

/// The sizes and strides of some axes.
#[derive(Clone, Copy)]
struct Axes<'a>(&'a [usize], &'a [isize]);

impl Axes<'_> {
    /// Takes off as many of the last axes as make one run.
    #[inline]
    fn pop_run(&mut self) -> Run {
        let mut run = Run { len: 1, step: 1 };
        while let ([shape @ .., size], [strides @ .., stride]) = (self.0, self.1) {
            // The arithmetic wraps because the strides of an empty tensor are not validated.
            if run.len == 1 && *size != 1 {
                run.step = *stride;
            } else if *size != 1 && *stride != run.step.wrapping_mul(run.len as isize) {
                break;
            }
            run.len = run.len.wrapping_mul(*size);
            *self = Self(shape, strides);
        }
        run
    }

    /// The offset of the element that is number `index` in C order.
    #[inline(never)]
    fn offset_of(shape: &[usize], strides: &[isize], mut index: usize) -> isize {
        let mut offset = 0;
        for (&size, &stride) in shape.iter().zip(strides).rev() {
            offset += (index % size) as isize * stride;
            index /= size;
        }
        offset
    }
}

/// The offset of each element from the first, in elements.
///
/// Columns make a row, and rows make a plane. The state is a few numbers whose address nothing
/// takes, so that a loop can keep them in registers.
pub(in crate::tensor) struct Offsets<'a> {
    /// The tensor is contiguous. A loop tests this once, and is then as simple as one over a slice.
    is_flat: bool,
    next: isize,
    left_in_row: usize,
    columns: Run,
    row_start: isize,
    left_in_plane: usize,
    rows: Run,
    plane: usize,
    plane_count: usize,
    planes: Axes<'a>,
}

impl<'a> Offsets<'a> {
    #[inline]
    pub fn new(shape: &'a [usize], strides: &'a [isize]) -> Self {
        let mut planes = if shape.contains(&0) { Axes(&[0], &[1]) } else { Axes(shape, strides) };
        let columns = planes.pop_run();
        let is_flat = planes.0.is_empty() && columns.step == 1;
        let rows = planes.pop_run();
        Self {
            is_flat,
            next: 0,
            left_in_row: columns.len,
            columns,
            row_start: 0,
            left_in_plane: rows.len - 1,
            rows,
            plane: 0,
            plane_count: planes.0.iter().product(),
            planes,
        }
    }

    #[inline]
    fn next_row(&mut self) -> Option<()> {
        if self.left_in_plane > 0 {
            self.left_in_plane -= 1;
            self.row_start += self.rows.step;
        } else if self.plane + 1 < self.plane_count {
            self.plane += 1;
            self.left_in_plane = self.rows.len - 1;
            self.row_start = Axes::offset_of(self.planes.0, self.planes.1, self.plane);
        } else {
            return None;
        }
        (self.next, self.left_in_row) = (self.row_start, self.columns.len);
        Some(())
    }
}

impl Iterator for Offsets<'_> {
    type Item = isize;

    #[inline]
    fn next(&mut self) -> Option<isize> {
        if self.is_flat {
            self.left_in_row = self.left_in_row.checked_sub(1)?;
            self.next += 1;
            return Some(self.next - 1);
        }
        if self.left_in_row == 0 {
            self.next_row()?;
        }
        let offset = self.next;
        self.left_in_row -= 1;
        self.next = offset.wrapping_add(self.columns.step);
        Some(offset)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let rows = (self.plane_count - self.plane - 1) * self.rows.len + self.left_in_plane;
        let left = rows * self.columns.len + self.left_in_row;
        (left, Some(left))
    }

    /// Row by row, so that the compiler sees a plain loop that it can vectorise.
    #[inline]
    fn fold<B, F: FnMut(B, isize) -> B>(mut self, mut folded: B, mut f: F) -> B {
        loop {
            let (start, step, columns) = (self.next, self.columns.step, 0..self.left_in_row);
            folded = if step == 1 {
                columns.fold(folded, |folded, column| f(folded, start + column as isize))
            } else {
                columns.fold(folded, |folded, column| f(folded, start + column as isize * step))
            };
            if self.next_row().is_none() {
                return folded;
            }
        }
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
            /// Each element that `shape` and `strides` reach from `first` must be valid as an item
            /// for `'a`.
            #[inline]
            pub(in crate::tensor) unsafe fn new(first: NonNull<T>, shape: &'a [usize], strides: &'a [isize]) -> Self {
                Self { first, offsets: Offsets::new(shape, strides), items: PhantomData }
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
