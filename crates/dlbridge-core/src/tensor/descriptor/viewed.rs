//! The tensor that a view shows, which may be a part of the one that was borrowed.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use dlbridge_abi::dlpack::DLTensor;

use super::{ProducerHooks, RawDescriptor, TensorRef};
use crate::tensor::borrow::BorrowGuard;
use crate::tensor::cut::Cut;
use crate::tensor::redescribe::about_the_part;
use crate::{Device, Error, Result, Tensor};

/// Only a whole tensor is in the borrow table. Its parts are covered by that entry, and the
/// compiler keeps them apart.
pub(in crate::tensor) struct Viewed<'a> {
    borrow: BorrowGuard<'a>,
    /// Stands in for the guard's tensor. A row is too small a thing to allocate for.
    row: Option<TensorRef>,
}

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

impl<'a> Viewed<'a> {
    #[inline(always)]
    pub fn new(borrow: BorrowGuard<'a>) -> Self {
        Self { borrow, row: None }
    }

    /// The tensor of a view of rank `N`.
    ///
    /// A row's is inside the view. Once such an address is passed on, the compiler must expect any
    /// write to change the view, so the other ranks do not look there.
    #[inline(always)]
    pub fn tensor<const N: usize>(&self) -> &TensorRef {
        match &self.row {
            Some(row) if N == 1 => row,
            _ => self.borrow.tensor(),
        }
    }

    /// The part that `cut` takes.
    pub fn cut(self, cut: Cut<'_>) -> Result<Self> {
        let parent = self.tensor::<1>();
        let (window, (origin, hooks)) = (cut.apply(parent)?, parent.link_from_parts());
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
        drop(window);
        Ok(Self::new(self.borrow.into_part(description, dims)))
    }

    /// The row of `parent` that starts `offset` elements of `T` from its first. This is a short way
    /// to what [`Viewed::cut`] would make, and the compiler drops the fields that go unused.
    ///
    /// # Safety
    /// `offset` must be that of a row, and `T` the element type. `has_addresses` may be true only
    /// if the device has them. The result must go into a view of rank 1.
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
        Self { borrow: BorrowGuard::covered(parent), row: Some(row) }
    }
}
