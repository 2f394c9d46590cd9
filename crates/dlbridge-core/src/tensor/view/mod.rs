//! Typed views, the only way to a tensor's elements.
#![allow(unsafe_code)]

mod indexing;
pub(super) mod iter;
pub mod layout;
#[cfg(feature = "ndarray")]
mod ndarray;
mod parts;
pub mod place;
mod rank;
pub(super) mod requirements;

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::{fmt, slice};

use crate::sys::scratch::Scratch;
use crate::tensor::borrow::BorrowGuard;
use crate::tensor::cut::{row_count, row_offset};
use crate::tensor::descriptor::Viewed;
use crate::tensor::view::layout::{Dense, Layout, Strided};
use crate::tensor::view::place::{Host, Place};
use crate::tensor::view::requirements::{Refusal, Requirements};
use crate::{DataType, Device, Element, Iter, IterMut, Result, Stream, Tensor, TensorRef};

/// The rank of a view that takes tensors of every rank.
pub const ANY_RANK: usize = usize::MAX;

/// A read-only view of a tensor whose elements are `T`, of rank `N`, layout `L` and place `P`.
///
/// While it lives, no other view can write to the same bytes, on any thread or in any extension.
///
/// ```
/// use dlbridge::prelude::*;
///
/// let tensor = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// let matrix = TensorView::<f32, 2, COrder>::new(&tensor)?;
/// assert_eq!((matrix[[1, 0]], matrix.as_slice().len()), (3.0, 4));
/// assert!(tensor.view_mut::<f32, 2>().is_err());
/// # Result::<()>::Ok(())
/// ```
pub struct TensorView<'a, T, const N: usize = ANY_RANK, L = Strided, P = Host> {
    viewed: Viewed<'a, N>,
    marker: Marker<(T, L, P)>,
}

type Marker<T> = PhantomData<fn() -> T>;

/// A mutable view of a tensor. It dereferences to a [`TensorView`], whose parameters it shares.
///
/// While it lives, no other view can reach the same bytes, on any thread or in any extension.
///
/// ```
/// use dlbridge::prelude::*;
///
/// let tensor = Tensor::zeros::<i32>([2, 2])?;
/// let mut matrix = tensor.view_mut::<i32, 2>()?;
/// matrix.fill(1);
/// matrix[[0, 1]] = 5;
/// assert!([1, 5, 1, 1].iter().eq(&matrix));
/// assert!(tensor.view::<i32, 2>().is_err());
/// # dlbridge::Result::<()>::Ok(())
/// ```
pub struct TensorMut<'a, T, const N: usize = ANY_RANK, L = Strided, P = Host> {
    /// A write borrow covers this view, and no other live view has any of its elements.
    view: TensorView<'a, T, N, L, P>,
}

impl TensorRef {
    /// A read-only view of a tensor on the host. [`TensorView::new`] has more choices.
    #[inline]
    pub fn view<T: Element, const N: usize>(&self) -> Result<TensorView<'_, T, N>> {
        TensorView::new(self)
    }

    /// A mutable view of a tensor on the host. [`TensorMut::new`] has more choices.
    #[inline]
    pub fn view_mut<T: Element, const N: usize>(&self) -> Result<TensorMut<'_, T, N>> {
        TensorMut::new(self)
    }
}

/// The part of a slow path that is not inlined. It returns a guard and not a whole view, which is
/// large and would have to be in memory, on the fast path too.
#[inline(never)]
fn find_and_borrow<'a, E>(
    find: impl FnOnce() -> Result<&'a TensorRef, E>,
    borrow: impl FnOnce(&'a TensorRef) -> Result<BorrowGuard<'a>, Refusal>,
    refuse: impl FnOnce(Refusal, &TensorRef) -> E,
) -> Result<BorrowGuard<'a>, E> {
    let tensor = find()?;
    borrow(tensor).map_err(|refusal| refuse(refusal, tensor))
}

impl<'a, T: Element, const N: usize, L: Layout, P: Place> TensorView<'a, T, N, L, P> {
    /// Views `tensor`, if it has this type and no mutable view overlaps it.
    #[inline]
    pub fn new(tensor: &'a TensorRef) -> Result<Self> {
        Self::try_new(tensor).map_err(|refusal| refusal.into_error(tensor))
    }

    /// Like [`TensorView::new`], but the view keeps the tensor alive itself.
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        Self::try_from_tensor(tensor).map_err(|refusal| refusal.into_error(tensor))
    }

    pub(crate) fn try_from_tensor(tensor: &Tensor) -> Result<Self, Refusal> {
        Ok(Self::on(Self::borrow(tensor)?.owning(tensor)))
    }

    #[inline(always)]
    pub(crate) fn try_new(tensor: &'a TensorRef) -> Result<Self, Refusal> {
        Self::borrow(tensor).map(Self::on)
    }

    /// The slow path for an argument, whose tensor `find` gives.
    #[inline(always)]
    pub(crate) fn try_slowly<E>(
        find: impl FnOnce() -> Result<&'a TensorRef, E>,
        refuse: impl FnOnce(Refusal, &TensorRef) -> E,
    ) -> Result<Self, E> {
        Ok(Self::on(find_and_borrow(find, Self::borrow, refuse)?))
    }

    #[inline(always)]
    fn borrow(tensor: &TensorRef) -> Result<BorrowGuard<'_>, Refusal> {
        match Self::has_type(tensor).then(|| BorrowGuard::read_plain(tensor, None)).flatten() {
            Some(borrow) => Ok(borrow),
            None => const { &Requirements::of::<T, N, L, P>(false) }.grant(tensor),
        }
    }

    /// The fast path, for a plain tensor. If it returns `None`, call `try_new`, which decides.
    #[inline(always)]
    pub(crate) fn try_quickly(tensor: &'a TensorRef, call: Option<&Scratch>) -> Option<Self> {
        if !(Self::has_type(tensor) && tensor.is_plain()) {
            return None;
        }
        let borrow =
            BorrowGuard::read_plain(tensor, call).or_else(|| BorrowGuard::take(tensor, false));
        borrow.map(Self::on)
    }

    /// The tensor must have this view's type.
    #[inline(always)]
    fn on(borrow: BorrowGuard<'a>) -> Self {
        // SAFETY: each caller has checked the rank, or has worked it out from the parent's.
        Self { viewed: unsafe { Viewed::new(borrow) }, marker: PhantomData }
    }

    /// Whether the tensor has this view's type, supposing that it is on the CPU.
    #[inline(always)]
    fn has_type(tensor: &TensorRef) -> bool {
        let word = |dtype: DataType| {
            u32::from(dtype.code()) | u32::from(dtype.bits()) << 8 | u32::from(dtype.lanes()) << 16
        };
        word(tensor.dtype()) == word(T::DTYPE)
            && (N == ANY_RANK || tensor.rank() == N)
            && P::accepts(Device::CPU)
            && L::accepts(tensor)
            && tensor.data_ptr().cast::<T>().is_aligned()
    }

    /// The first element. On the host it is aligned and not null, even if there are no elements.
    #[inline]
    fn first(&self) -> NonNull<T> {
        let is_usable = |first: &NonNull<T>| {
            first.is_aligned() || !(P::HAS_ADDRESSES || self.tensor().device().has_addresses())
        };
        NonNull::new(self.viewed.data().cast()).filter(is_usable).unwrap_or(NonNull::dangling())
    }

    /// The tensor that is viewed, with all of its metadata.
    #[inline]
    pub fn tensor(&self) -> &TensorRef {
        self.viewed.tensor()
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.tensor().shape()
    }

    /// See [`Viewed::geometry`].
    #[inline(always)]
    fn geometry(&self) -> (&[usize], &[isize]) {
        self.viewed.geometry()
    }

    /// The size of each axis, for a view whose rank is fixed: `let [height, width] = x.dims()`.
    #[inline]
    pub fn dims(&self) -> [usize; N] {
        const { assert!(N != ANY_RANK, "`dims` needs a fixed rank; use `shape`") };
        let mut dims = [0; N];
        dims.copy_from_slice(self.geometry().0);
        dims
    }

    /// The step of each axis, in elements. That of an axis of size 1 or 0 is arbitrary.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        self.tensor().strides()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        // The view's own copy shows the compiler that `x[i]` is in range for `i < x.len()`.
        if N == 1 { self.geometry().0[0] } else { self.tensor().len() }
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first element, on whichever device that is.
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.first().as_ptr()
    }

    /// The stream on which the contents are ready.
    #[inline]
    pub fn stream(&self) -> Stream {
        self.tensor().stream()
    }

    /// The rows, which run along the last axis, in C order. A scalar is one row of one element.
    ///
    /// A row allocates nothing, and the rows of a [`COrder`](layout::COrder) view are slices.
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let tensor = Tensor::from_vec((0..6).collect(), [2, 3])?;
    /// let matrix = TensorView::<i32, 2, COrder>::new(&tensor)?;
    /// let sums: Vec<i32> = matrix.rows().map(|row| row.as_slice().iter().sum()).collect();
    /// assert_eq!(sums, [3, 12]);
    /// # Result::<()>::Ok(())
    /// ```
    #[inline]
    pub fn rows(
        &self,
    ) -> impl DoubleEndedIterator<Item = TensorView<'_, T, 1, L::Part, P>> + ExactSizeIterator {
        let (tensor, (shape, strides)) = (self.tensor(), self.geometry());
        (0..row_count(shape)).map(
            #[inline(always)]
            move |index| {
                let offset = row_offset(shape, strides, index);
                // SAFETY: the index is that of a row, and the tensor has this view's type.
                let viewed = unsafe { Viewed::row::<T>(tensor, offset, P::HAS_ADDRESSES) };
                TensorView { viewed, marker: PhantomData }
            },
        )
    }
}

impl<T: Element, const N: usize, L: Layout> TensorView<'_, T, N, L> {
    /// The elements, with the last index changing fastest.
    #[inline]
    pub fn iter(&self) -> Iter<'_, T> {
        // SAFETY: the borrow keeps writers away, and every bit pattern is a valid element.
        unsafe { Iter::new(self.first(), self.shape(), self.strides()) }
    }

    /// The elements as a slice, if they are C-contiguous.
    #[inline]
    pub fn try_as_slice(&self) -> Option<&[T]> {
        // SAFETY: as in `iter`; a contiguous tensor's elements follow the first without gaps.
        self.tensor()
            .is_c_contiguous()
            .then(|| unsafe { slice::from_raw_parts(self.as_ptr(), self.len()) })
    }

    /// A copy of the elements, with the last index changing fastest.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        super::copy::to_vec(self)
    }
}

impl<T: Element, const N: usize, L: Dense> TensorView<'_, T, N, L> {
    /// The elements in the order of memory.
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        // SAFETY: as in `try_as_slice`; the layout was found dense.
        unsafe { slice::from_raw_parts(self.as_ptr(), self.len()) }
    }
}

impl<'a, T: Element, const N: usize, L: Layout, P: Place> TensorMut<'a, T, N, L, P> {
    /// Views `tensor`, if it has this type, is writable, and no other view overlaps it.
    #[inline]
    pub fn new(tensor: &'a TensorRef) -> Result<Self> {
        Self::try_new(tensor).map_err(|refusal| refusal.into_error(tensor))
    }

    /// Like [`TensorMut::new`], but the view keeps the tensor alive itself.
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        Self::try_from_tensor(tensor).map_err(|refusal| refusal.into_error(tensor))
    }

    pub(crate) fn try_from_tensor(tensor: &Tensor) -> Result<Self, Refusal> {
        Ok(Self { view: TensorView::on(Self::borrow(tensor)?.owning(tensor)) })
    }

    #[inline(always)]
    pub(crate) fn try_new(tensor: &'a TensorRef) -> Result<Self, Refusal> {
        Ok(Self { view: TensorView::on(Self::borrow(tensor)?) })
    }

    /// The slow path for an argument, whose tensor `find` gives.
    #[inline(always)]
    pub(crate) fn try_slowly<E>(
        find: impl FnOnce() -> Result<&'a TensorRef, E>,
        refuse: impl FnOnce(Refusal, &TensorRef) -> E,
    ) -> Result<Self, E> {
        Ok(Self { view: TensorView::on(find_and_borrow(find, Self::borrow, refuse)?) })
    }

    #[inline(always)]
    fn borrow(tensor: &TensorRef) -> Result<BorrowGuard<'_>, Refusal> {
        const { &Requirements::of::<T, N, L, P>(true) }.grant(tensor)
    }

    /// The fast path, for a plain tensor. If it returns `None`, call `try_new`, which decides.
    #[inline(always)]
    pub(crate) fn try_quickly(tensor: &'a TensorRef, _: Option<&Scratch>) -> Option<Self> {
        let fits = tensor.is_plain() && TensorView::<T, N, L, P>::has_type(tensor);
        let borrow =
            BorrowGuard::take(Some(tensor).filter(|_| fits && !tensor.is_read_only())?, true)?;
        tensor.note_write();
        Some(Self { view: TensorView::on(borrow) })
    }

    /// The address of the first element, on whichever device that is.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.view.first().as_ptr()
    }
}

impl<T: Element, const N: usize, L: Layout> TensorMut<'_, T, N, L> {
    /// The elements, with the last index changing fastest.
    #[inline]
    pub fn iter_mut(&mut self) -> IterMut<'_, T> {
        // SAFETY: the borrow keeps every other view away, and `self` is borrowed mutably. No two
        // indices of a mutable view share an element.
        unsafe { IterMut::new(self.view.first(), self.view.shape(), self.view.strides()) }
    }

    /// The elements as a slice, if they are C-contiguous.
    #[inline]
    pub fn try_as_mut_slice(&mut self) -> Option<&mut [T]> {
        let contiguous = self.tensor().is_c_contiguous();
        // SAFETY: as in `iter_mut`; a contiguous tensor's elements follow the first without gaps.
        contiguous.then(|| unsafe { slice::from_raw_parts_mut(self.as_mut_ptr(), self.len()) })
    }

    /// Sets every element to `value`.
    pub fn fill(&mut self, value: T) {
        super::zip::fill(self, value);
    }
}

impl<T: Element, const N: usize, L: Dense> TensorMut<'_, T, N, L> {
    /// The elements in the order of memory.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: as in `try_as_mut_slice`; the layout was found dense.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr(), self.len()) }
    }
}

impl<'a, T, const N: usize, L, P> Deref for TensorMut<'a, T, N, L, P> {
    type Target = TensorView<'a, T, N, L, P>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

impl<'v, T: Element, const N: usize, L: Layout> IntoIterator for &'v TensorView<'_, T, N, L> {
    type Item = &'v T;
    type IntoIter = Iter<'v, T>;

    fn into_iter(self) -> Iter<'v, T> {
        self.iter()
    }
}

impl<'v, T: Element, const N: usize, L: Layout> IntoIterator for &'v TensorMut<'_, T, N, L> {
    type Item = &'v T;
    type IntoIter = Iter<'v, T>;

    fn into_iter(self) -> Iter<'v, T> {
        self.iter()
    }
}

impl<'v, T: Element, const N: usize, L: Layout> IntoIterator for &'v mut TensorMut<'_, T, N, L> {
    type Item = &'v mut T;
    type IntoIter = IterMut<'v, T>;

    fn into_iter(self) -> IterMut<'v, T> {
        self.iter_mut()
    }
}

impl<T: Element, const N: usize, L: Layout, P: Place> fmt::Debug for TensorView<'_, T, N, L, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorView({})", self.tensor())
    }
}

impl<T: Element, const N: usize, L: Layout, P: Place> fmt::Debug for TensorMut<'_, T, N, L, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({})", self.tensor())
    }
}
