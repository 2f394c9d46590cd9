//! Views of a part of a view.
//!
//! A part needs no entry in the borrow table, since it consumes or borrows its parent. Mutable
//! parts that live at the same time are made of different indices of a mutable view, in which no
//! two indices share an element.

use std::ops::RangeBounds;

use super::layout::{Layout, Strided};
use super::place::Place;
use super::rank::{OneMoreThan, Rank, Sizes};
use crate::tensor::borrow::BorrowGuard;
use crate::tensor::cut::Cut;
use crate::{Element, Result, TensorMut, TensorView};

/// The methods that read-only and mutable views have in common.
macro_rules! cuts {
    ($View:ident) => {
        impl<'a, T: Element, const N: usize, L: Layout, P: Place> $View<'a, T, N, L, P> {
            /// The elements whose position along `axis` is `index`. The result lacks that axis.
            #[inline]
            pub fn select<const M: usize>(
                self,
                axis: usize,
                index: usize,
            ) -> Result<$View<'a, T, M, Strided, P>>
            where
                Rank<N>: OneMoreThan<M>,
            {
                self.cut(Cut::Select { axis, index })
            }

            /// The elements whose position along `axis` is in `range`.
            #[inline]
            pub fn narrow(
                self,
                axis: usize,
                range: impl RangeBounds<usize>,
            ) -> Result<$View<'a, T, N, Strided, P>> {
                self.cut(Cut::narrow(axis, range))
            }

            /// Every `step`th position along `axis`. A negative step starts from the last.
            #[inline]
            pub fn step(self, axis: usize, step: isize) -> Result<$View<'a, T, N, Strided, P>> {
                self.cut(Cut::Step { axis, step })
            }

            /// The same elements, where axis `i` is this view's axis `axes[i]`.
            #[inline]
            pub fn permute(self, axes: impl AsRef<[usize]>) -> Result<$View<'a, T, N, Strided, P>> {
                self.cut(Cut::Permute(axes.as_ref()))
            }

            /// The same elements, taken in C order, in another shape. It fails if that takes a
            /// copy. An array gives the result its rank, and a slice gives it `ANY_RANK`.
            #[inline]
            pub fn reshape<const M: usize>(
                self,
                shape: impl Sizes<M>,
            ) -> Result<$View<'a, T, M, L::Part, P>> {
                self.cut(Cut::Reshape(shape.as_ref()))
            }
        }
    };
}

cuts!(TensorView);
cuts!(TensorMut);

impl<'a, T: Element, const N: usize, L: Layout, P: Place> TensorView<'a, T, N, L, P> {
    /// The cut must lead to rank `M` and layout `K`.
    #[inline]
    fn cut<const M: usize, K: Layout>(self, cut: Cut<'_>) -> Result<TensorView<'a, T, M, K, P>> {
        self.viewed.cut(cut).map(TensorView::on)
    }

    /// Like `cut`, for one that is known to be in range. No view has packed elements.
    fn part<const M: usize, K: Layout>(&self, cut: Cut<'_>) -> TensorView<'_, T, M, K, P> {
        self.view().cut(cut).expect("the part is in range, and of whole bytes")
    }

    /// A view that borrows this one, for the methods that would consume it.
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let tensor = Tensor::from_vec((0..6).collect(), [2, 3])?;
    /// let matrix = tensor.view::<i32, 2>()?;
    /// let column = matrix.view().select(1, 2)?.step(0, -1)?;
    /// assert_eq!((column[0], column[1], matrix[[0, 0]]), (5, 2, 0));
    /// # Result::<()>::Ok(())
    /// ```
    #[inline]
    pub fn view(&self) -> TensorView<'_, T, N, L, P> {
        TensorView::on(BorrowGuard::covered(self.tensor()))
    }

    /// The elements repeated to fill `shape`, by NumPy's rule. The result is read-only.
    #[inline]
    pub fn broadcast<const M: usize>(
        self,
        shape: impl Sizes<M>,
    ) -> Result<TensorView<'a, T, M, Strided, P>> {
        self.cut(Cut::Broadcast(shape.as_ref()))
    }

    /// The positions along `axis` before `middle`, and the rest.
    pub fn split_at(
        &self,
        axis: usize,
        middle: usize,
    ) -> Result<[TensorView<'_, T, N, Strided, P>; 2]> {
        Ok([self.view().narrow(axis, ..middle)?, self.view().narrow(axis, middle..)?])
    }

    /// The items of a batch: what [`select`](Self::select) gives for each position of the first axis.
    pub fn unstack<const M: usize>(
        &self,
    ) -> Result<impl DoubleEndedIterator<Item = TensorView<'_, T, M, L::Part, P>> + ExactSizeIterator>
    where
        Rank<N>: OneMoreThan<M>,
    {
        Ok(Cut::unstack(self.tensor())?.map(|cut| self.part(cut)))
    }

    /// The parts that have `size` positions of the first axis each. The last may have fewer.
    pub fn chunks(
        &self,
        size: usize,
    ) -> Result<impl DoubleEndedIterator<Item = TensorView<'_, T, N, L::Part, P>> + ExactSizeIterator>
    {
        Ok(Cut::chunks(self.tensor(), size)?.map(|cut| self.part(cut)))
    }
}

impl<'a, T: Element, const N: usize, L: Layout, P: Place> TensorMut<'a, T, N, L, P> {
    /// The cut must lead to rank `M` and layout `K`, and must not be a broadcast.
    #[inline]
    fn cut<const M: usize, K: Layout>(self, cut: Cut<'_>) -> Result<TensorMut<'a, T, M, K, P>> {
        self.view.cut(cut).map(|view| TensorMut { view })
    }

    /// A mutable view that borrows this one, for the methods that would consume it.
    #[inline]
    pub fn view_mut(&mut self) -> TensorMut<'_, T, N, L, P> {
        TensorMut { view: self.view.view() }
    }

    /// Like [`TensorView::rows`]. Each row may go to a thread of its own.
    #[inline]
    pub fn rows_mut(
        &mut self,
    ) -> impl DoubleEndedIterator<Item = TensorMut<'_, T, 1, L::Part, P>> + ExactSizeIterator {
        self.view.rows().map(
            #[inline(always)]
            |view| TensorMut { view },
        )
    }

    /// Like [`TensorView::split_at`]. Each part may go to a thread of its own.
    pub fn split_at_mut(
        &mut self,
        axis: usize,
        middle: usize,
    ) -> Result<[TensorMut<'_, T, N, Strided, P>; 2]> {
        Ok(self.view.split_at(axis, middle)?.map(|view| TensorMut { view }))
    }

    /// Like [`TensorView::unstack`]. Each item may go to a thread of its own.
    pub fn unstack_mut<const M: usize>(
        &mut self,
    ) -> Result<impl DoubleEndedIterator<Item = TensorMut<'_, T, M, L::Part, P>> + ExactSizeIterator>
    where
        Rank<N>: OneMoreThan<M>,
    {
        Ok(self.view.unstack()?.map(|view| TensorMut { view }))
    }

    /// Like [`TensorView::chunks`]. Each chunk may go to a thread of its own.
    pub fn chunks_mut(
        &mut self,
        size: usize,
    ) -> Result<impl DoubleEndedIterator<Item = TensorMut<'_, T, N, L::Part, P>> + ExactSizeIterator>
    {
        Ok(self.view.chunks(size)?.map(|view| TensorMut { view }))
    }
}
