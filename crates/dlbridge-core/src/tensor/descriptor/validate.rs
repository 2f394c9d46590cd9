//! The checks that every tensor passes on its way in.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{fmt, ptr};

use dlbridge_abi::call::ObjectHeader;
use dlbridge_abi::dlpack::{DLTensor, FLAG_IS_COPIED, FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};

use super::{ProducerHooks, TensorRef, pitch};
use crate::convert::Read;
use crate::sys::scratch::Scratch;
use crate::tensor::descriptor::geometry::{MAX_RANK, fill_c_strides, measure};
use crate::value::Unpacked;
use crate::{DataType, Device, Mismatch, Stream, ValueRef};

/// A tensor as its producer describes it, before any check.
#[derive(Clone, Copy)]
pub struct RawDescriptor {
    /// Its shape and strides need only live until they have been copied.
    pub dl: DLTensor,
    /// DLPack's flags.
    pub flags: u64,
    /// The stream on which the contents are ready.
    pub stream: Stream,
    /// The Python object that the tensor came from, or null. The tensor's owner keeps it alive.
    pub origin: *mut c_void,
    /// How many references to the origin end with the tensor's owner. Python's garbage collector is
    /// told of that many, so too few only keep a cycle alive, but too many are unsound.
    pub origin_references: u8,
    /// The producer's hooks.
    pub hooks: Option<&'static ProducerHooks>,
}

impl RawDescriptor {
    /// A tensor with no origin, on the default stream.
    #[inline]
    pub fn new(dl: DLTensor, flags: u64) -> Self {
        Self {
            dl,
            flags,
            stream: Stream::DEFAULT,
            origin: ptr::null_mut(),
            origin_references: 0,
            hooks: None,
        }
    }

    /// A tensor of another library, which has no flags and is ready on the thread's stream.
    #[inline]
    pub(in crate::tensor) fn on_current_stream(dl: DLTensor) -> Self {
        let device = Device::from(dl.device);
        let stream = if device == Device::CPU { Stream::DEFAULT } else { Stream::current(device) };
        Self { stream, ..Self::new(dl, 0) }
    }

    /// The rank, if it is acceptable.
    #[inline(always)]
    pub(in crate::tensor) fn rank(&self) -> Read<usize> {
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

impl TensorRef {
    /// Validates `raw` and writes the result to `place`. The shape and strides are copied to
    /// `dims`, because the producer may later change its own arrays.
    ///
    /// # Safety
    /// `rank` must come from [`RawDescriptor::rank`], `place` must be writable, and `dims` must
    /// have room for `2 * rank` words. Those words, and the memory that `raw` describes, must
    /// outlive the descriptor.
    #[inline(always)]
    pub(in crate::tensor) unsafe fn write(
        place: *mut Self,
        raw: &RawDescriptor,
        rank: usize,
        dims: *mut i64,
        object: *mut ObjectHeader,
    ) -> Read<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match Self::plain(raw, rank, dims, object) {
                Some(plain) => place.write(plain),
                None => place.write(Self::any(*raw, rank, dims, object)?),
            }
        }
        Ok(())
    }

    /// The fast path, for a plain tensor whose elements are whole bytes, which needs few checks. It
    /// returns `None` for every other tensor, valid or not, and [`TensorRef::any`] then decides.
    ///
    /// # Safety
    /// As for [`TensorRef::write`].
    #[inline(always)]
    unsafe fn plain(
        raw: &RawDescriptor,
        rank: usize,
        dims: *mut i64,
        object: *mut ObjectHeader,
    ) -> Option<Self> {
        let (dl, width) = (&raw.dl, DataType::from(raw.dl.dtype).width());
        let is_candidate = Device::from(dl.device) == Device::CPU
            && dl.byte_offset == 0
            && raw.flags & !FLAG_READ_ONLY == 0
            && width % 8 == 0;
        if !is_candidate {
            return None;
        }
        let mut count = 1i64;
        for axis in (0..rank).rev() {
            // SAFETY: the producer's shape, and its strides unless they are null, have `rank`
            // entries, and the caller promises room for twice as many in `dims`. Each entry is read
            // once, with a volatile load, so the value that is checked is the one that is stored.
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
            flags: raw.flags,
            len: count as usize,
            low: 0,
            high,
            stream: raw.stream,
            origin: raw.origin,
            hooks: raw.hooks,
            object,
            c_contiguous: true,
            is_plain: true,
            owns_memory: false,
            origin_references: raw.origin_references,
        })
    }

    /// # Safety
    /// As for [`TensorRef::write`].
    #[inline(never)]
    unsafe fn any(
        raw: RawDescriptor,
        rank: usize,
        dims: *mut i64,
        object: *mut ObjectHeader,
    ) -> Read<Self> {
        let mut dl = raw.dl;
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
        let pitch = pitch(dl.dtype.into(), raw.flags);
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
        // Some consumers ignore `byte_offset`, so it is added to `data` wherever that is an
        // address.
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
        let lossy = if raw.flags & FLAG_IS_COPIED == 0 { 0 } else { FLAG_READ_ONLY };
        Ok(Self {
            dl,
            flags: raw.flags & (FLAG_READ_ONLY | FLAG_IS_SUBBYTE_TYPE_PADDED) | lossy,
            len: extent.len,
            low: extent.low,
            high: extent.high,
            stream: raw.stream,
            origin: raw.origin,
            hooks: raw.hooks,
            object,
            c_contiguous: extent.c_contiguous,
            is_plain: extent.c_contiguous
                && extent.len > 0
                && Device::from(dl.device) == Device::CPU,
            owns_memory: false,
            origin_references: raw.origin_references,
        })
    }

    /// Validates `raw` and describes it in `scratch`, with no heap allocation.
    ///
    /// # Safety
    /// `raw` must be truthful, and its memory and origin must outlive the borrow of `scratch`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn borrow<'a>(raw: &RawDescriptor, scratch: &'a Scratch) -> Read<&'a Self> {
        let rank = raw.rank()?;
        let place = scratch.room::<i64>(Self::words(rank)).cast::<Self>();
        // SAFETY: the caller's promise. The room has `words(rank)` words, which is the descriptor
        // followed by its shape and strides, and it lasts as long as `scratch` is borrowed.
        unsafe {
            Self::write(place, raw, rank, place.add(1).cast(), ptr::null_mut())?;
            Ok(&*place)
        }
    }

    /// The fast path of [`TensorRef::borrow`], for a plain tensor that fits on the stack. If it
    /// returns `None`, call that function instead.
    ///
    /// # Safety
    /// As for [`TensorRef::borrow`], and `raw` must have a shape unless its rank is 0.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn borrow_plain<'a>(raw: &RawDescriptor, scratch: &'a Scratch) -> Option<&'a Self> {
        let rank = Some(raw.dl.ndim as usize).filter(|&rank| rank <= MAX_RANK)?;
        let place = scratch.inline_words(Self::words(rank))?.cast::<Self>();
        // SAFETY: as in `borrow`.
        unsafe {
            place.write(Self::plain(raw, rank, place.add(1).cast(), ptr::null_mut())?);
            Some(&*place)
        }
    }

    /// How many words a descriptor takes together with its shape and strides.
    const fn words(rank: usize) -> usize {
        size_of::<Self>() / size_of::<i64>() + 2 * rank
    }

    /// Describes the bare `DLTensor*` that `value` holds. Such a tensor has no flags, so it counts
    /// as writable.
    #[doc(hidden)]
    pub fn lent<'a>(value: &'a ValueRef, scratch: &'a Scratch) -> Read<&'a Self> {
        let Unpacked::LentTensor(&dl) = value.unpack() else {
            return Err(Mismatch::wrong_type("a tensor", value.type_name()));
        };
        let raw = RawDescriptor::on_current_stream(dl);
        // SAFETY: a value is valid for as long as it is borrowed.
        unsafe { Self::borrow(&raw, scratch) }
    }
}
