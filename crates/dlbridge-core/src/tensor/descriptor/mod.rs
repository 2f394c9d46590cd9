//! The validated description of a tensor.
#![allow(unsafe_code)]

pub(super) mod dtype;
pub(super) mod geometry;
mod validate;
mod viewed;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;

use dlbridge_abi::call::ObjectHeader;
use dlbridge_abi::dlpack::{DLTensor, FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};

pub use self::validate::RawDescriptor;
pub(super) use self::viewed::Viewed;
use crate::object::Object;
use crate::sys::c_types::slice_or_empty;
use crate::tensor::owned::Tensor;
use crate::{DataType, Device, Error, Result, Stream};

/// A borrowed tensor of any dtype, rank and device, always seen as `&TensorRef`.
///
/// It is to [`Tensor`] what `str` is to `String`. As a parameter it costs no allocation. It gives
/// the tensor's metadata; the elements are reached through [`view`](Self::view) and
/// [`view_mut`](Self::view_mut).
///
/// ```
/// use dlbridge::prelude::*;
///
/// #[dlbridge::export]
/// fn describe(x: &TensorRef) -> String {
///     format!("{} of {} on {}", x.len(), x.dtype(), x.device())
/// }
///
/// assert_eq!(describe(&*Tensor::zeros::<u8>([2, 3])?), "6 of uint8 on cpu");
/// # dlbridge::Result::<()>::Ok(())
/// ```
// Every copy of dlbridge reads this layout, which starts with the ABI's cell.
#[repr(C)]
pub struct TensorRef {
    dl: DLTensor,
    flags: u64,
    len: usize,
    /// The bytes that are touched, relative to the first element.
    low: i64,
    high: i64,
    stream: Stream,
    /// What the hooks know the tensor by: its Python object or, in a part of a view, the whole.
    origin: *mut c_void,
    hooks: Option<&'static ProducerHooks>,
    /// The tensor object that contains this descriptor, or null if it lives in a scratch space.
    object: *mut ObjectHeader,
    c_contiguous: bool,
    is_plain: bool,
    pub(super) owns_memory: bool,
    /// See [`RawDescriptor::origin_references`]. It is 0 in the owned tensors of revision 0.
    origin_references: u8,
}

// SAFETY: the description is immutable, and elements are only reached through views, which
// the borrow table keeps apart.
unsafe impl Send for TensorRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for TensorRef {}

/// Functions that the producer of a tensor supplies with it. Any thread may call them.
#[repr(C)]
pub struct ProducerHooks {
    /// Makes an owned tensor of a borrowed description. Of an alias, it gives the base.
    pub share: unsafe extern "C" fn(&TensorRef, &mut Option<Tensor>) -> Option<Error>,
    /// Is called when a mutable view of an owned tensor begins, and when it ends.
    pub on_write: Option<unsafe extern "C" fn(&Tensor)>,
    /// The same for a borrowed description. Revision 0 lacks this field, but such a description is
    /// only ever viewed by the copy that made it.
    pub on_borrowed_write: Option<unsafe extern "C" fn(&TensorRef)>,
}

/// The bits from one element to the next.
#[inline]
fn pitch(dtype: DataType, flags: u64) -> u32 {
    let padded = flags & FLAG_IS_SUBBYTE_TYPE_PADDED != 0;
    if padded { dtype.width().next_multiple_of(8) } else { dtype.width() }
}

impl TensorRef {
    /// This description, for another tensor on the same memory.
    #[doc(hidden)]
    #[inline]
    pub fn raw(&self) -> RawDescriptor {
        RawDescriptor {
            dl: self.dl,
            flags: self.flags,
            stream: self.stream,
            origin: self.origin,
            origin_references: 0,
            // The hooks of an owned tensor may read the owner in that tensor's object, which
            // another tensor would not have.
            hooks: self.hooks.filter(|_| self.object.is_null()),
        }
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DataType {
        self.dl.dtype.into()
    }

    /// Where the elements are.
    #[inline]
    pub fn device(&self) -> Device {
        self.dl.device.into()
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.dl.ndim as usize
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        // SAFETY: validation copied `rank` sizes into memory that lives as long as `self` and never
        // changes. None is negative, so each `i64` is the same number as a `usize`.
        unsafe { slice_or_empty(self.dl.shape.cast(), self.rank()) }
    }

    /// The shape as DLPack spells it.
    #[cfg(feature = "op")]
    #[inline]
    pub(crate) fn sizes(&self) -> &[i64] {
        // SAFETY: as in `shape`.
        unsafe { slice_or_empty(self.dl.shape.cast(), self.rank()) }
    }

    /// The step of each axis, in elements. That of an axis of size 1 or 0 is arbitrary.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        // SAFETY: validation wrote `rank` strides beside the shape, and `isize` is 64 bits wide.
        unsafe { slice_or_empty(self.dl.strides.cast(), self.rank()) }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of the elements in bytes, as if they were contiguous.
    pub fn nbytes(&self) -> usize {
        (self.len * self.pitch() as usize).div_ceil(8)
    }

    /// The bits from one element to the next.
    #[doc(hidden)]
    #[inline]
    pub fn pitch(&self) -> u32 {
        pitch(self.dtype(), self.flags)
    }

    /// Whether the elements must not be written.
    #[inline]
    pub fn is_read_only(&self) -> bool {
        self.flags & FLAG_READ_ONLY != 0
    }

    /// Whether there are no gaps and the last index changes fastest.
    #[inline]
    pub fn is_c_contiguous(&self) -> bool {
        self.c_contiguous
    }

    /// Whether the tensor is C-contiguous, on the CPU and not empty, as most are.
    #[doc(hidden)]
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// Whether there are no gaps and the first index changes fastest.
    pub fn is_f_contiguous(&self) -> bool {
        let mut expected = 1;
        let mut axes = self.shape().iter().zip(self.strides()).filter(|(size, _)| **size > 1);
        self.is_empty()
            || axes.all(|(&size, &stride)| {
                let fits = stride == expected;
                expected *= size as isize;
                fits
            })
    }

    /// Whether the elements fill a range of memory without gaps or overlap, starting at the first
    /// element. The axes may be in any order.
    #[doc(hidden)]
    pub fn is_dense(&self) -> bool {
        let axes = self.strides().iter().zip(self.shape()).filter(|(_, size)| **size > 1);
        let mut axes: smallvec::SmallVec<[_; 8]> =
            axes.map(|(&stride, &size)| (stride, size as isize)).collect();
        axes.sort_unstable();
        let follow = |expected, (stride, size)| (stride == expected).then(|| expected * size);
        self.is_empty() || axes.into_iter().try_fold(1, follow).is_some()
    }

    /// The address of the first element, or on some devices an opaque handle.
    #[inline]
    pub fn data_ptr(&self) -> *mut c_void {
        self.dl.data
    }

    /// The first element's distance from [`data_ptr`](Self::data_ptr); 0 unless that is a handle.
    #[inline]
    pub fn byte_offset(&self) -> u64 {
        self.dl.byte_offset
    }

    /// The stream on which the contents are ready.
    #[inline]
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// The tensor as DLPack describes it, for C interfaces.
    #[inline]
    pub fn as_dlpack(&self) -> &DLTensor {
        &self.dl
    }

    /// The bytes that are touched, relative to the first element.
    #[doc(hidden)]
    #[inline]
    pub fn byte_span(&self) -> Range<i64> {
        self.low..self.high
    }

    /// The Python object that the tensor came from, or null.
    #[doc(hidden)]
    #[inline]
    pub fn origin(&self) -> *mut c_void {
        if self.origin.is_null() || self.is_part() { std::ptr::null_mut() } else { self.origin }
    }

    /// See [`RawDescriptor::origin_references`].
    #[doc(hidden)]
    #[inline]
    pub fn origin_references(&self) -> u8 {
        self.origin_references
    }

    /// Whether the tensor came from a framework that counts the writes to it, as torch does.
    #[inline]
    pub(crate) fn has_counted_writes(&self) -> bool {
        !self.origin.is_null() && self.hooks.is_some_and(|hooks| hooks.on_write.is_some())
    }

    /// Tells the producer that a mutable view begins or ends.
    #[inline]
    pub(super) fn note_write(&self) {
        let Some(hooks) = self.hooks else { return };
        // SAFETY: the hooks came with this tensor, and each gets the form that it is meant for.
        unsafe {
            match self.owner() {
                Some(tensor) => hooks.on_write.map_or((), |tell| tell(&tensor)),
                None => hooks.on_borrowed_write.map_or((), |tell| tell(self)),
            }
        }
    }

    /// The tensor that contains this descriptor, if any. The reference count is not raised, so the
    /// result must not be dropped, or outlive `self`.
    #[inline]
    pub(super) fn owner(&self) -> Option<ManuallyDrop<Tensor>> {
        // SAFETY: the object lives while `self` is borrowed, and the handle is never dropped.
        unsafe { Object::steal(self.object) }.map(|object| ManuallyDrop::new(Tensor(object)))
    }

    #[inline]
    pub(super) fn is_borrowed(&self) -> bool {
        self.object.is_null()
    }

    /// Whether this is a bare `DLTensor*`, which cannot be shared.
    #[doc(hidden)]
    #[inline]
    pub fn is_lent(&self) -> bool {
        self.is_borrowed() && self.hooks.is_none()
    }

    /// An owned tensor on the same memory.
    ///
    /// This fails for a bare `DLTensor*` that a C caller lends; [`copy`](Self::copy) that.
    pub fn share(&self) -> Result<Tensor> {
        self.owner().map_or_else(|| self.ask_to_share(), |owner| Ok(Tensor::clone(&owner)))
    }

    /// Calls the `share` hook, of a borrowed description or of an alias.
    pub(super) fn ask_to_share(&self) -> Result<Tensor> {
        let mut shared = None;
        // SAFETY: the hooks came with this description.
        match self.hooks.and_then(|hooks| unsafe { (hooks.share)(self, &mut shared) }) {
            Some(error) => Err(error),
            None => shared.ok_or_else(Error::keeps_lent_tensor),
        }
    }
}

/// Reads like `float32[2, 3]` or `read-only int8[4] on cuda:0`.
impl fmt::Display for TensorRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = if self.is_read_only() { "read-only " } else { "" };
        write!(f, "{access}{}{:?}", self.dtype(), self.shape())?;
        if self.device() == Device::CPU { Ok(()) } else { write!(f, " on {}", self.device()) }
    }
}

impl fmt::Debug for TensorRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({self})")
    }
}
