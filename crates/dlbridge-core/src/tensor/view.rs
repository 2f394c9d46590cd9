//! Typed views, the only way to a tensor's elements.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Index, IndexMut};
use std::ptr::NonNull;
use std::slice;

use super::geometry::may_overlap_itself;
use super::layout::{Dense, Layout, Strided};
use super::loans::Loan;
use super::parameter::{Demand, Refusal};
use super::place::{Host, Place};
use crate::{Element, Iter, IterMut, Result, Stream, Tensor, TensorRef};

/// The rank of a view that takes tensors of every rank.
pub const ANY_RANK: usize = usize::MAX;

/// A read-only view of a tensor whose elements are `T`, of rank `N`, layout `L` and place `P`.
///
/// While it lives, no Rust code anywhere in the process can write to the same bytes.
///
/// ```
/// # use dlbridge_core::{layout::COrder, Result, Tensor, TensorView};
/// let tensor = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// let matrix = TensorView::<f32, 2, COrder>::new(&tensor)?;
/// assert_eq!((matrix[[1, 0]], matrix.as_slice().len()), (3.0, 4));
/// assert!(tensor.view_mut::<f32, 2>().is_err());
/// # Result::<()>::Ok(())
/// ```
pub struct TensorView<'a, T, const N: usize = ANY_RANK, L = Strided, P = Host> {
    /// Aligned and not null on the host, even if there are no elements.
    first: NonNull<T>,
    tensor: NonNull<TensorRef>,
    // The loan ends before the memory is freed, so that a new tensor there is not refused.
    _loan: Loan<false>,
    /// What keeps `tensor` alive, if `'a` does not.
    owner: Option<Tensor>,
    marker: Marker<'a, L, P>,
}

type Marker<'a, L, P> = PhantomData<(&'a TensorRef, fn() -> (L, P))>;

/// A mutable view of a tensor. It dereferences to a [`TensorView`], whose parameters it shares.
///
/// While it lives, no other Rust code anywhere in the process can read or write the same bytes.
pub struct TensorMut<'a, T, const N: usize = ANY_RANK, L = Strided, P = Host> {
    _loan: Loan<true>,
    view: TensorView<'a, T, N, L, P>,
}

// SAFETY: a view stands for references to elements and to a `TensorRef`, which are `Send + Sync`,
// and a loan can end on any thread.
unsafe impl<T: Element, const N: usize, L, P> Send for TensorView<'_, T, N, L, P> {}
// SAFETY: as for `Send`.
unsafe impl<T: Element, const N: usize, L, P> Sync for TensorView<'_, T, N, L, P> {}

/// Makes the compiler end a view, and so its loan, before the tensor that it borrows.
impl<T, const N: usize, L, P> Drop for TensorView<'_, T, N, L, P> {
    #[inline(always)]
    fn drop(&mut self) {}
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

    pub(super) fn try_from_tensor(tensor: &Tensor) -> Result<Self, Refusal> {
        // SAFETY: the description is on the heap, and the view keeps it alive.
        let mut view = Self::try_new(unsafe { NonNull::from(&**tensor).as_ref() })?;
        view.owner = Some(tensor.clone());
        Ok(view)
    }

    #[inline(always)]
    pub(super) fn try_new(tensor: &'a TensorRef) -> Result<Self, Refusal> {
        let demand = &const { Demand::of::<T, N, L, P>(false) };
        let first = Self::check(tensor).ok_or(Refusal::Unfit(demand))?;
        let _loan = Loan::take(tensor).ok_or(Refusal::BeingWritten)?;
        Ok(Self { first, tensor: tensor.into(), _loan, owner: None, marker: PhantomData })
    }

    /// The first element, if the tensor has this view's type.
    #[inline(always)]
    fn check(tensor: &TensorRef) -> Option<NonNull<T>> {
        let fits = tensor.dtype() == T::DTYPE
            && (N == ANY_RANK || tensor.rank() == N)
            && P::accepts(tensor.device())
            && L::accepts(tensor);
        let first = NonNull::new(tensor.data_ptr().cast::<T>());
        match first.filter(|first| first.is_aligned() || !tensor.device().has_addresses()) {
            _ if !fits => None,
            None if tensor.is_empty() => Some(NonNull::dangling()),
            first => first,
        }
    }

    /// The tensor that is viewed, with all of its metadata.
    #[inline]
    pub fn tensor(&self) -> &TensorRef {
        // SAFETY: `'a` or `owner` keeps it alive.
        unsafe { self.tensor.as_ref() }
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        // SAFETY: `check` compared the rank. Knowing it lets the compiler unroll indexing.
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
        self.first.as_ptr()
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
            // An empty tensor's strides can be anything, and a later axis will refuse it.
            offset = offset.wrapping_add(stride.wrapping_mul(index as isize));
        }
        // SAFETY: the index is within the shape, whose reach was measured.
        Some(unsafe { self.first.offset(offset) })
    }

    /// The element at `index`, or `None` if that is out of range or of another rank.
    #[inline]
    pub fn get(&self, index: impl AsRef<[usize]>) -> Option<&T> {
        // SAFETY: the loan keeps writers away, and every bit pattern is a valid element.
        self.element(index.as_ref()).map(|element| unsafe { element.as_ref() })
    }

    /// The elements, with the last index changing fastest.
    #[inline]
    pub fn iter(&self) -> Iter<'_, T> {
        // SAFETY: as in `get`.
        unsafe { Iter::new(self.first, self.tensor()) }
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
        let mut elements = Vec::new();
        // A broadcast tensor can be far larger than its memory.
        elements.try_reserve_exact(self.len())?;
        self.iter().for_each(|&element| elements.push(element));
        Ok(elements)
    }
}

impl<T: Element, const N: usize, L: Dense> TensorView<'_, T, N, L> {
    /// The elements in the order of memory.
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        // SAFETY: as in `try_as_slice`; `check` found the layout dense.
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

    pub(super) fn try_from_tensor(tensor: &Tensor) -> Result<Self, Refusal> {
        // SAFETY: the description is on the heap, and the view keeps it alive.
        let mut this = Self::try_new(unsafe { NonNull::from(&**tensor).as_ref() })?;
        this.view.owner = Some(tensor.clone());
        Ok(this)
    }

    #[inline(always)]
    pub(super) fn try_new(tensor: &'a TensorRef) -> Result<Self, Refusal> {
        let demand = &const { Demand::of::<T, N, L, P>(true) };
        let first = TensorView::<T, N, L, P>::check(tensor).filter(|_| !tensor.is_read_only());
        let first = first.ok_or(Refusal::Unfit(demand))?;
        if !tensor.is_c_contiguous() && may_overlap_itself(tensor.shape(), tensor.strides()) {
            return Err(Refusal::OverlapsItself);
        }
        let _loan = Loan::take(tensor).ok_or(Refusal::InUse)?;
        tensor.note_write();
        Ok(Self {
            _loan,
            view: TensorView {
                first,
                tensor: tensor.into(),
                _loan: Loan::none(),
                owner: None,
                marker: PhantomData,
            },
        })
    }

    /// The address of the first element, on whichever device that is.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.view.first.as_ptr()
    }
}

impl<T: Element, const N: usize, L: Layout> TensorMut<'_, T, N, L> {
    /// The element at `index`, or `None` if that is out of range or of another rank.
    #[inline]
    pub fn get_mut(&mut self, index: impl AsRef<[usize]>) -> Option<&mut T> {
        // SAFETY: the loan keeps every other view away, and `self` is borrowed mutably.
        self.view.element(index.as_ref()).map(|mut element| unsafe { element.as_mut() })
    }

    /// The elements, with the last index changing fastest.
    #[inline]
    pub fn iter_mut(&mut self) -> IterMut<'_, T> {
        // SAFETY: as in `get_mut`; `try_new` found that no two indices share an element.
        unsafe { IterMut::new(self.view.first, self.view.tensor()) }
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
        self.iter_mut().for_each(|element| *element = value);
    }
}

impl<T: Element, const N: usize, L: Dense> TensorMut<'_, T, N, L> {
    /// The elements in the order of memory.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: as in `try_as_mut_slice`; `check` found the layout dense.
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
