//! The tensor that a view shows, which may be a part of the one that was borrowed.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use dlbridge_abi::dlpack::DLTensor;

use super::{ProducerHooks, RawDescriptor, TensorRef};
use crate::tensor::borrow::BorrowGuard;
use crate::tensor::cut::Cut;
use crate::tensor::redescribe::about_the_part;
use crate::{ANY_RANK, Device, Error, Result, Tensor};

/// The highest rank whose shape and strides a view holds itself.
const MOST_AXES: usize = 6;
const WORDS: usize = 2 + size_of::<TensorRef>() / size_of::<usize>();
const _: () = assert!(2 * MOST_AXES <= WORDS && align_of::<TensorRef>() == align_of::<usize>());

/// The tensor of a view of rank `N`.
///
/// Only a whole tensor is in the borrow table. Its parts are covered by that entry, and the
/// compiler keeps them apart.
///
/// The descriptor has the address, shape and strides too, but behind a pointer. For all that the
/// compiler knows, a write to an element could change them there, so a loop would load them again
/// for each element, and would not be vectorised. The same goes for this copy of them if its address
/// is ever passed on.
pub(in crate::tensor) struct Viewed<'a, const N: usize> {
    borrow: BorrowGuard<'a>,
    data: *mut c_void,
    is_row: bool,
    /// `N` sizes and then `N` strides, unless there are more than fit. In a row its descriptor
    /// follows, since a row is too small a thing to allocate for. Sharing the room keeps views small.
    words: [MaybeUninit<usize>; WORDS],
}

// SAFETY: it stands for a guard and a `TensorRef`, which are both `Send`.
unsafe impl<const N: usize> Send for Viewed<'_, N> {}
// SAFETY: as for `Send`.
unsafe impl<const N: usize> Sync for Viewed<'_, N> {}

/// The hooks of a part. Its `origin` is not a Python object, but the whole tensor's descriptor.
///
/// No mutable view can be made of a part's descriptor, since the whole is still borrowed. That
/// borrow tells the producer of the writes.
static PART: ProducerHooks = ProducerHooks { share, on_write: None, on_borrowed_write: None };

unsafe extern "C" fn share(part: &TensorRef, shared: &mut Option<Tensor>) -> Option<Error> {
    // SAFETY: only a part or a row has these hooks, and the whole tensor outlives it.
    let whole = unsafe { &*part.origin.cast::<TensorRef>() };
    let raw = RawDescriptor { origin: ptr::null_mut(), ..part.raw() };
    // SAFETY: the elements of a part lie within the whole.
    let alias = |whole: Tensor| unsafe { whole.alias(raw) }.map_err(about_the_part);
    whole.share().and_then(alias).map(|tensor| *shared = Some(tensor)).err()
}

impl TensorRef {
    #[inline(always)]
    pub(super) fn is_part(&self) -> bool {
        self.hooks.is_some_and(|hooks| ptr::eq(hooks, &PART))
    }

    /// The `origin` and the `hooks` of this tensor's parts.
    #[inline(always)]
    fn link_from_parts(&self) -> (*mut c_void, Option<&'static ProducerHooks>) {
        if self.is_lent() {
            (ptr::null_mut(), None)
        } else if self.is_part() {
            (self.origin, Some(&PART))
        } else {
            (ptr::from_ref(self).cast_mut().cast(), Some(&PART))
        }
    }
}

impl<'a, const N: usize> Viewed<'a, N> {
    /// # Safety
    /// The tensor must have rank `N`, unless that is [`ANY_RANK`].
    #[inline(always)]
    pub unsafe fn new(borrow: BorrowGuard<'a>) -> Self {
        let (data, words) = (borrow.tensor().data_ptr(), [const { MaybeUninit::uninit() }; WORDS]);
        let mut this = Self { borrow, data, is_row: false, words };
        if N <= MOST_AXES {
            let DLTensor { shape, strides, .. } = this.borrow.tensor().dl;
            for axis in 0..N {
                // SAFETY: the caller's promise. A descriptor has a size and a stride for each axis.
                unsafe {
                    this.words[axis].write(shape.add(axis).read() as usize);
                    this.words[N + axis].write(strides.add(axis).read() as usize);
                }
            }
        }
        this
    }

    /// The descriptor.
    ///
    /// A row's is inside the view. Once such an address is passed on, the compiler must expect any
    /// write to change the view, so the other ranks do not look there.
    #[inline(always)]
    pub fn tensor(&self) -> &TensorRef {
        // SAFETY: only `row` sets the flag, and it writes a descriptor of rank 1 there. `new` was
        // promised the rank.
        unsafe {
            let is_row = N == 1 && self.is_row;
            let tensor =
                if is_row { &*self.words.as_ptr().add(2).cast() } else { self.borrow.tensor() };
            std::hint::assert_unchecked(N == ANY_RANK || TensorRef::rank(tensor) == N);
            tensor
        }
    }

    #[inline(always)]
    pub fn data(&self) -> *mut c_void {
        self.data
    }

    /// The shape and strides. They must not be passed to a function that is not inlined.
    #[inline(always)]
    pub fn geometry(&self) -> (&[usize], &[isize]) {
        if N > MOST_AXES {
            return (self.tensor().shape(), self.tensor().strides());
        }
        let shape = self.words.as_ptr();
        // SAFETY: both constructors write the first `2 * N` words.
        unsafe {
            (slice::from_raw_parts(shape.cast(), N), slice::from_raw_parts(shape.add(N).cast(), N))
        }
    }

    /// The guard of the part that `cut` takes.
    #[inline]
    pub fn cut(self, cut: Cut<'_>) -> Result<BorrowGuard<'a>> {
        let (description, dims) = self.tensor().describe_part(cut)?;
        Ok(self.borrow.into_part(description, dims))
    }
}

impl TensorRef {
    /// The description points into the vector, and is valid only while `self` stays borrowed.
    fn describe_part(&self, cut: Cut<'_>) -> Result<(Self, Vec<i64>)> {
        let (window, (origin, hooks)) = (cut.apply(self)?, self.link_from_parts());
        let raw = RawDescriptor { origin, hooks, ..window.raw()? };
        let rank = raw.rank().map_err(about_the_part)?;
        let (mut place, mut dims) = (MaybeUninit::uninit(), vec![0; 2 * rank]);
        // SAFETY: `dims` has room for the shape and strides, and is kept with the description. The
        // memory is the parent's, whose borrow the part takes over.
        let description = unsafe {
            TensorRef::write(place.as_mut_ptr(), &raw, rank, dims.as_mut_ptr(), ptr::null_mut())
                .map_err(about_the_part)?;
            place.assume_init()
        };
        Ok((description, dims))
    }
}

impl<'a> Viewed<'a, 1> {
    /// The row of `parent` that starts `offset` elements of `T` from its first. This is a short way
    /// to what [`Viewed::cut`] would make, and the compiler drops the fields that go unused.
    ///
    /// # Safety
    /// `offset` must be that of a row, and `T` the element type. `has_addresses` may be true only
    /// if the device has them.
    #[inline(always)]
    pub unsafe fn row<T>(parent: &'a TensorRef, offset: isize, has_addresses: bool) -> Self {
        let size = parent.shape().last().unwrap_or(&1);
        let stride = parent.strides().last().unwrap_or(&1);
        let mut dl = DLTensor {
            ndim: 1,
            shape: ptr::from_ref(size).cast_mut().cast(),
            strides: ptr::from_ref(stride).cast_mut().cast(),
            ..parent.dl
        };
        let (len, item) = (*size, size_of::<T>() as i64);
        let (mut low, mut high) = (0, 0);
        if len > 0 {
            // The parent is not empty then, and its validation showed that none of this wraps.
            let reach = (*stride as i64).wrapping_mul(len as i64 - 1).wrapping_mul(item);
            (low, high) = (reach.min(0), reach.max(0) + item);
            if has_addresses || parent.device().has_addresses() {
                dl.data = dl.data.cast::<T>().wrapping_offset(offset).cast();
            } else {
                dl.byte_offset = dl.byte_offset.wrapping_add_signed(offset as i64 * item);
            }
        }
        let c_contiguous = len <= 1 || *stride == 1;
        let (origin, hooks) = parent.link_from_parts();
        let row = TensorRef {
            dl,
            flags: parent.flags,
            len,
            low,
            high,
            stream: parent.stream,
            origin,
            hooks,
            object: ptr::null_mut(),
            c_contiguous,
            is_plain: c_contiguous && len > 0 && parent.device() == Device::CPU,
            owns_memory: false,
            origin_references: 0,
        };
        let mut words = [const { MaybeUninit::uninit() }; WORDS];
        (words[0], words[1]) = (MaybeUninit::new(len), MaybeUninit::new(*stride as usize));
        let mut this =
            Self { borrow: BorrowGuard::covered(parent), data: dl.data, is_row: true, words };
        // SAFETY: the rest of the words has the size and the alignment of a descriptor.
        unsafe { this.words.as_mut_ptr().add(2).cast::<TensorRef>().write(row) };
        this
    }
}
