//! Typed views, the only way to a tensor's elements.
#![allow(unsafe_code)]

pub(super) mod iter;
pub mod layout;
#[cfg(feature = "ndarray")]
mod ndarray;
pub mod place;
pub(super) mod requirements;

use std::marker::PhantomData;
use std::ops::{Deref, Index, IndexMut};
use std::ptr::NonNull;
use std::{fmt, slice};

use crate::sys::scratch::Scratch;
use crate::tensor::borrow::BorrowGuard;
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
    borrow: BorrowGuard<'a>,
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
    /// This view holds a write borrow.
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
        Ok(Self::on(TensorView::<T, N, L, P>::try_new(tensor)?.borrow.owning(tensor)))
    }

    #[inline(always)]
    pub(crate) fn try_new(tensor: &'a TensorRef) -> Result<Self, Refusal> {
        match Self::try_quickly(tensor, None) {
            Some(view) => Ok(view),
            None => const { &Requirements::of::<T, N, L, P>(false) }.grant(tensor).map(Self::on),
        }
    }

    /// The fast path, for a plain tensor. If it returns `None`, call `try_new`, which decides.
    #[inline(always)]
    pub(crate) fn try_quickly(tensor: &'a TensorRef, call: Option<&Scratch>) -> Option<Self> {
        if Self::has_type(tensor) {
            BorrowGuard::read_plain(tensor, call).map(Self::on)
        } else {
            None
        }
    }

    #[inline(always)]
    fn on(borrow: BorrowGuard<'a>) -> Self {
        Self { borrow, marker: PhantomData }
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
            !self.is_empty() || first.is_aligned() || !self.tensor().device().has_addresses()
        };
        NonNull::new(self.tensor().data_ptr().cast())
            .filter(is_usable)
            .unwrap_or(NonNull::dangling())
    }

    /// The tensor that is viewed, with all of its metadata.
    #[inline]
    pub fn tensor(&self) -> &TensorRef {
        self.borrow.tensor()
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        // SAFETY: the rank was checked against `N` when the view was made. Telling the compiler so
        // lets it unroll indexing.
        unsafe { std::hint::assert_unchecked(N == ANY_RANK || self.tensor().rank() == N) };
        self.tensor().shape()
    }

    /// The step of each axis, in elements. That of an axis of size 1 or 0 is arbitrary.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        self.tensor().strides()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.tensor().len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tensor().is_empty()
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
}

impl<T: Element, const N: usize, L: Layout> TensorView<'_, T, N, L> {
    #[inline]
    fn element(&self, index: &[usize]) -> Option<NonNull<T>> {
        if index.len() != self.shape().len() {
            return None;
        }
        let mut offset = 0isize;
        for ((&index, &size), &stride) in index.iter().zip(self.shape()).zip(self.strides()) {
            if index >= size {
                return None;
            }
            // This wraps because an empty tensor's strides are not validated and may overflow. The
            // offset is then never used, since no index fits the axis of size 0.
            offset = offset.wrapping_add(stride.wrapping_mul(index as isize));
        }
        // SAFETY: the index is within the shape, so the tensor is not empty. Validation then found
        // that the address is not null, and that no element's offset overflows.
        Some(unsafe { NonNull::new_unchecked(self.tensor().data_ptr().cast::<T>()).offset(offset) })
    }

    /// The element at `index`, or `None` if that is out of range or of another rank.
    #[inline]
    pub fn get(&self, index: impl AsRef<[usize]>) -> Option<&T> {
        // SAFETY: the borrow keeps writers away, and every bit pattern is a valid element.
        self.element(index.as_ref()).map(|element| unsafe { element.as_ref() })
    }

    /// The elements, with the last index changing fastest.
    #[inline]
    pub fn iter(&self) -> Iter<'_, T> {
        // SAFETY: as in `get`.
        unsafe { Iter::new(self.first(), self.shape(), self.strides()) }
    }

    /// The elements as a slice, if they are C-contiguous.
    #[inline]
    pub fn try_as_slice(&self) -> Option<&[T]> {
        // SAFETY: as in `get`; a contiguous tensor's elements follow the first without gaps.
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
        let borrow = TensorMut::<T, N, L, P>::try_new(tensor)?.view.borrow;
        Ok(Self { view: TensorView::on(borrow.owning(tensor)) })
    }

    #[inline(always)]
    pub(crate) fn try_new(tensor: &'a TensorRef) -> Result<Self, Refusal> {
        let borrow = const { &Requirements::of::<T, N, L, P>(true) }.grant(tensor)?;
        Ok(Self { view: TensorView::on(borrow) })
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
    /// The element at `index`, or `None` if that is out of range or of another rank.
    #[inline]
    pub fn get_mut(&mut self, index: impl AsRef<[usize]>) -> Option<&mut T> {
        // SAFETY: the borrow keeps every other view away, and `self` is borrowed mutably.
        self.view.element(index.as_ref()).map(|mut element| unsafe { element.as_mut() })
    }

    /// The elements, with the last index changing fastest.
    #[inline]
    pub fn iter_mut(&mut self) -> IterMut<'_, T> {
        // SAFETY: as in `get_mut`; `try_new` found that no two indices share an element.
        unsafe { IterMut::new(self.view.first(), self.view.shape(), self.view.strides()) }
    }

    /// The elements as a slice, if they are C-contiguous.
    #[inline]
    pub fn try_as_mut_slice(&mut self) -> Option<&mut [T]> {
        let contiguous = self.tensor().is_c_contiguous();
        // SAFETY: as in `get_mut`; a contiguous tensor's elements follow the first without gaps.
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

#[cold]
#[track_caller]
fn out_of_range(index: &[usize], shape: &[usize]) -> ! {
    panic!("index {index:?} is out of range for shape {shape:?}")
}

/// Indexing panics out of range, as it does on slices; `get` does not.
macro_rules! indexing {
    ([$($generics:tt)*] $Index:ty, $N:tt, |$index:ident| $as_array:expr) => {
        impl<T: Element, L: Layout, $($generics)*> Index<$Index> for TensorView<'_, T, $N, L> {
            type Output = T;

            #[inline]
            #[track_caller]
            fn index(&self, $index: $Index) -> &T {
                let Some(element) = self.get($as_array) else { out_of_range(&$as_array, self.shape()) };
                element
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
                let Some(mut element) = self.element(&$as_array) else { out_of_range(&$as_array, self.shape()) };
                // SAFETY: as in `get_mut`.
                unsafe { element.as_mut() }
            }
        }
    };
}

indexing!([const N: usize] [usize; N], N, |index| index);
indexing!([] usize, 1, |index| [index]);
indexing!([] & [usize], ANY_RANK, |index| index);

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
