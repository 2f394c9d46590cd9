//! The validated description of a tensor. Every tensor enters through [`TensorRef::write`].
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use dlbridge_abi::call::ObjectHeader;
use dlbridge_abi::dlpack::{DLTensor, FLAG_IS_COPIED, FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};

use super::geometry::{MAX_RANK, fill_c_strides, measure};
use super::owned::Tensor;
use crate::convert::Read;
use crate::object::Object;
use crate::scratch::Scratch;
use crate::value::{Unpacked, slice_or_empty};
use crate::{DataType, Device, Error, Mismatch, Result, Stream, ValueRef};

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
    origin: *mut c_void,
    hooks: Option<&'static Hooks>,
    /// The object that this is part of, or null in a borrowed description.
    object: *mut ObjectHeader,
    c_contiguous: bool,
    is_plain: bool,
    pub(super) owns_memory: bool,
    written: AtomicBool,
}

// SAFETY: the description is immutable but for an atomic, and elements are only reached through
// views, which the borrow table keeps apart.
unsafe impl Send for TensorRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for TensorRef {}

/// What the producer of a tensor does for it. Any thread may call these.
#[repr(C)]
pub struct Hooks {
    /// Makes an owned tensor of a borrowed description.
    pub share: unsafe extern "C" fn(&TensorRef, &mut Option<Tensor>) -> Option<Error>,
    /// Hears that a mutable view of an owned tensor was made.
    pub on_write: Option<unsafe extern "C" fn(&Tensor)>,
}

/// A tensor as its producer describes it, before any check.
#[derive(Clone, Copy)]
pub struct Spec {
    /// Its shape and strides need only live until they have been copied.
    pub dl: DLTensor,
    /// DLPack's flags.
    pub flags: u64,
    /// The stream on which the contents are ready.
    pub stream: Stream,
    /// The Python object that the tensor came from, or null. The tensor's owner keeps it alive.
    pub origin: *mut c_void,
    /// The producer's hooks.
    pub hooks: Option<&'static Hooks>,
}

impl Spec {
    /// A tensor with no origin, on the default stream.
    #[inline]
    pub fn new(dl: DLTensor, flags: u64) -> Self {
        Self { dl, flags, stream: Stream::DEFAULT, origin: ptr::null_mut(), hooks: None }
    }

    /// The rank, if it is acceptable.
    #[inline(always)]
    pub(super) fn rank(&self) -> Read<usize> {
        #[cold]
        fn refuse(ndim: i32) -> Mismatch {
            match usize::try_from(ndim) {
                Ok(..=MAX_RANK) => invalid(format_args!("has no shape")),
                _ => invalid(format_args!("has rank {ndim}, and the most is {MAX_RANK}")),
            }
        }
        match self.dl.ndim as usize {
            rank @ ..=MAX_RANK if !self.dl.shape.is_null() || rank == 0 => Ok(rank),
            _ => Err(refuse(self.dl.ndim)),
        }
    }
}

#[cold]
fn invalid(predicate: fmt::Arguments<'_>) -> Mismatch {
    Mismatch::new("ValueError", predicate)
}

/// The bits from one element to the next.
#[inline]
fn pitch(dtype: DataType, flags: u64) -> u32 {
    let padded = flags & FLAG_IS_SUBBYTE_TYPE_PADDED != 0;
    if padded { dtype.width().next_multiple_of(8) } else { dtype.width() }
}

impl TensorRef {
    /// Validates `spec` and describes it at `place`, with its shape and strides copied to `dims`;
    /// a producer may change its own.
    ///
    /// # Safety
    /// `rank` must come from [`Spec::rank`], and `dims` must fit twice as many words. They, and the
    /// memory that `spec` describes, must outlive the description.
    #[inline(always)]
    pub(super) unsafe fn write(
        place: *mut Self,
        spec: &Spec,
        rank: usize,
        dims: *mut i64,
        object: *mut ObjectHeader,
    ) -> Read<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match Self::plain(spec, rank, dims, object) {
                Some(plain) => place.write(plain),
                None => place.write(Self::any(*spec, rank, dims, object)?),
            }
        }
        Ok(())
    }

    /// The description of a plain tensor of whole bytes, for which the checks come to little.
    /// `None` leaves all else, good or bad, to [`TensorRef::any`].
    ///
    /// # Safety
    /// As for [`TensorRef::write`].
    #[inline(always)]
    unsafe fn plain(
        spec: &Spec,
        rank: usize,
        dims: *mut i64,
        object: *mut ObjectHeader,
    ) -> Option<Self> {
        let (dl, width) = (&spec.dl, DataType::from(spec.dl.dtype).width());
        let is_candidate = Device::from(dl.device) == Device::CPU
            && dl.byte_offset == 0
            && spec.flags & !FLAG_READ_ONLY == 0
            && width % 8 == 0;
        if !is_candidate {
            return None;
        }
        let mut count = 1i64;
        for axis in (0..rank).rev() {
            // SAFETY: the caller's promise. What is checked is what is kept, since it is read once.
            unsafe {
                let size = dl.shape.add(axis).read_volatile();
                let stride =
                    if dl.strides.is_null() { count } else { dl.strides.add(axis).read_volatile() };
                if size <= 0 || (stride != count && size != 1) {
                    return None;
                }
                dims.add(axis).write(size);
                dims.add(rank + axis).write(stride);
                count = count.checked_mul(size)?;
            }
        }
        let high = (count.checked_mul(width.into())? as u64 / 8) as i64;
        let first = dl.data.addr();
        (first != 0 && first.wrapping_add(high as usize) > first).then(|| Self {
            dl: DLTensor { shape: dims, strides: dims.wrapping_add(rank), ..*dl },
            flags: spec.flags,
            len: count as usize,
            low: 0,
            high,
            stream: spec.stream,
            origin: spec.origin,
            hooks: spec.hooks,
            object,
            c_contiguous: true,
            is_plain: true,
            owns_memory: false,
            written: AtomicBool::new(false),
        })
    }

    /// # Safety
    /// As for [`TensorRef::write`].
    #[inline(never)]
    unsafe fn any(
        spec: Spec,
        rank: usize,
        dims: *mut i64,
        object: *mut ObjectHeader,
    ) -> Read<Self> {
        let mut dl = spec.dl;
        // SAFETY: the caller's promise.
        let (shape, strides) = unsafe {
            let strides = dims.add(rank);
            for axis in 0..rank {
                dims.add(axis).write(dl.shape.add(axis).read_volatile());
                if !dl.strides.is_null() {
                    strides.add(axis).write(dl.strides.add(axis).read_volatile());
                }
            }
            let shape = std::slice::from_raw_parts(dims, rank);
            if dl.strides.is_null() {
                fill_c_strides(shape, |axis, stride| strides.add(axis).write(stride));
            }
            (dl.shape, dl.strides) = (dims, strides);
            (shape, std::slice::from_raw_parts(strides, rank))
        };
        let pitch = pitch(dl.dtype.into(), spec.flags);
        if pitch == 0 {
            return Err(invalid(format_args!("has a dtype of no width")));
        }
        let Some(extent) = measure(shape, strides, pitch) else {
            return Err(invalid(format_args!(
                "has the impossible shape {shape:?} or strides {strides:?}"
            )));
        };
        if extent.len > 0 && dl.data.is_null() {
            return Err(invalid(format_args!("has elements but no memory")));
        }
        // Consumers are known to ignore the offset, so it is folded in wherever it can be.
        let has_addresses = Device::from(dl.device).has_addresses();
        let base = if has_addresses { dl.data.addr() as u64 } else { 0 };
        let fits = |first: u64| {
            first.checked_add_signed(extent.low).and(first.checked_add_signed(extent.high))
        };
        if base.checked_add(dl.byte_offset).and_then(fits).is_none() && extent.len > 0 {
            return Err(invalid(format_args!("reaches outside the address space")));
        }
        if has_addresses {
            dl.data = dl.data.wrapping_byte_add(std::mem::take(&mut dl.byte_offset) as usize);
        }
        // Writes to a producer's temporary copy would be lost.
        let lossy = if spec.flags & FLAG_IS_COPIED == 0 { 0 } else { FLAG_READ_ONLY };
        Ok(Self {
            dl,
            flags: spec.flags & (FLAG_READ_ONLY | FLAG_IS_SUBBYTE_TYPE_PADDED) | lossy,
            len: extent.len,
            low: extent.low,
            high: extent.high,
            stream: spec.stream,
            origin: spec.origin,
            hooks: spec.hooks,
            object,
            c_contiguous: extent.c_contiguous,
            is_plain: extent.c_contiguous
                && extent.len > 0
                && Device::from(dl.device) == Device::CPU,
            owns_memory: false,
            written: AtomicBool::new(false),
        })
    }

    /// Validates `spec` and describes it in `scratch`, with no heap allocation.
    ///
    /// # Safety
    /// `spec` must be truthful, and its memory and origin must outlive the borrow of `scratch`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn borrow<'a>(spec: &Spec, scratch: &'a Scratch) -> Read<&'a Self> {
        let rank = spec.rank()?;
        let place = scratch.room::<i64>(Self::words(rank)).cast::<Self>();
        // SAFETY: the caller's promise; the room fits the description and its dimensions.
        unsafe {
            Self::write(place, spec, rank, place.add(1).cast(), ptr::null_mut())?;
            Ok(&*place)
        }
    }

    /// Like [`TensorRef::borrow`], in few instructions, for a plain tensor. `None` leaves it to that.
    ///
    /// # Safety
    /// As for [`TensorRef::borrow`], and `spec` must have a shape unless its rank is 0.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn borrow_plain<'a>(spec: &Spec, scratch: &'a Scratch) -> Option<&'a Self> {
        let rank = Some(spec.dl.ndim as usize).filter(|&rank| rank <= MAX_RANK)?;
        let place = scratch.inline_words(Self::words(rank))?.cast::<Self>();
        // SAFETY: as in `borrow`.
        unsafe {
            place.write(Self::plain(spec, rank, place.add(1).cast(), ptr::null_mut())?);
            Some(&*place)
        }
    }

    /// The size of a description with its dimensions.
    const fn words(rank: usize) -> usize {
        size_of::<Self>() / size_of::<i64>() + 2 * rank
    }

    /// Describes the bare `DLTensor*` that `value` holds. It has no flags, so it counts as writable.
    #[doc(hidden)]
    pub fn lent<'a>(value: &'a ValueRef, scratch: &'a Scratch) -> Read<&'a Self> {
        let Unpacked::LentTensor(&dl) = value.unpack() else {
            return Err(Mismatch::wrong_type("a tensor", value.type_name()));
        };
        let spec = Spec { stream: Stream::current(dl.device.into()), ..Spec::new(dl, 0) };
        // SAFETY: a value is valid for as long as it is borrowed.
        unsafe { Self::borrow(&spec, scratch) }
    }

    /// This description, for another tensor on the same memory.
    #[doc(hidden)]
    #[inline]
    pub fn spec(&self) -> Spec {
        Spec {
            dl: self.dl,
            flags: self.flags,
            stream: self.stream,
            origin: self.origin,
            // An owned tensor's hooks may rely on its owner.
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
        // SAFETY: this is our own copy, which has no negative size.
        unsafe { slice_or_empty(self.dl.shape.cast(), self.rank()) }
    }

    /// The step of each axis, in elements. That of an axis of size 1 or 0 is arbitrary.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        // SAFETY: this is our own copy.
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
        self.origin
    }

    /// Whether a mutable view has been made of this borrowed description.
    #[doc(hidden)]
    #[inline]
    pub fn was_written(&self) -> bool {
        self.written.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn note_write(&self) {
        let Some(on_write) = self.hooks.and_then(|hooks| hooks.on_write) else { return };
        match self.owner() {
            // SAFETY: the hooks came with this tensor.
            Some(tensor) => unsafe { on_write(&tensor) },
            None => self.written.store(true, Ordering::Relaxed),
        }
    }

    /// The tensor that this is part of, without a count of its own.
    #[inline]
    pub(super) fn owner(&self) -> Option<ManuallyDrop<Tensor>> {
        // SAFETY: the object lives while `self` is borrowed, and the handle is never dropped.
        unsafe { Object::steal(self.object) }.map(|object| ManuallyDrop::new(Tensor(object)))
    }

    #[inline]
    pub(super) fn is_borrowed(&self) -> bool {
        self.object.is_null()
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.is_borrowed() && self.hooks.is_none()
    }

    /// An owned tensor on the same memory.
    ///
    /// This fails for a bare `DLTensor*` that a C caller lends; [`copy`](Self::copy) that.
    pub fn share(&self) -> Result<Tensor> {
        if let Some(owner) = self.owner() {
            return Ok(Tensor::clone(&owner));
        }
        let mut shared = None;
        // SAFETY: the hooks came with this description.
        match self.hooks.and_then(|hooks| unsafe { (hooks.share)(self, &mut shared) }) {
            Some(error) => Err(error),
            None => shared.ok_or_else(|| {
                Error::type_error(
                    "a tensor that is only lent for this call cannot be kept; copy it",
                )
            }),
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
