//! The buffer protocol, in and out.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_int};
use std::ptr;

use dlbridge_abi::dlpack::{
    DLTensor, FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY, type_code as code,
};
use dlbridge_core::for_python::{ProducerHooks, RawDescriptor, Read};
use dlbridge_core::{DataType, Device, Error, Mismatch, Result, Tensor, TensorRef};
use pyo3::ffi;
use smallvec::SmallVec;

use crate::Obj;
use crate::classes::tensor::tensor_of;
use crate::convert::Frame;
use crate::cpython::AsException;
use crate::cpython::entry::{argument, returning_status};
use crate::runtime::{DropAttached, StrongRef};
use crate::tensor::{Adapter, given_other_memory, share_with, unfit_for};
use crate::wrapper::is_remembered;

#[cfg(feature = "package")]
pub(crate) const WAY_IN: &str = "buffer protocol";

pub(crate) static ADAPTER: Adapter = Adapter {
    #[cfg(feature = "package")]
    way_in: |_| Ok(WAY_IN),
    numpy_may_copy: |_| Ok(true),
    ..Adapter::importing(|object, _| import(object))
};

/// Formats of the `struct` module. The first that fits a dtype is the one that we export.
const FORMATS: [(&CStr, u8, u8); 16] = [
    (c"?", code::BOOL, 8),
    (c"b", code::INT, 8),
    (c"B", code::UINT, 8),
    (c"h", code::INT, 16),
    (c"H", code::UINT, 16),
    (c"i", code::INT, 32),
    (c"I", code::UINT, 32),
    (c"l", code::INT, std::ffi::c_long::BITS as u8),
    (c"L", code::UINT, std::ffi::c_long::BITS as u8),
    (c"q", code::INT, 64),
    (c"Q", code::UINT, 64),
    (c"e", code::FLOAT, 16),
    (c"f", code::FLOAT, 32),
    (c"d", code::FLOAT, 64),
    (c"Zf", code::COMPLEX, 64),
    (c"Zd", code::COMPLEX, 128),
];

#[inline]
fn dtype_of(format: &[u8], item_size: isize) -> Option<DataType> {
    /// The type code of each format of one letter.
    static CODES: [Option<(u8, u8)>; 128] = {
        let (mut codes, mut index) = ([None; 128], 0);
        while index < FORMATS.len() {
            if let (&[letter], code, bits) =
                (FORMATS[index].0.to_bytes(), FORMATS[index].1, FORMATS[index].2)
            {
                codes[letter as usize] = Some((code, bits));
            }
            index += 1;
        }
        codes
    };
    const NATIVE_ORDER: u8 = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let name = match format {
        [b'@' | b'=' | NATIVE_ORDER, name @ ..] | name => name,
    };
    let bits = u8::try_from(item_size.checked_mul(8)?).ok()?;
    let code = match name {
        // The size of these depends on the prefix and the platform.
        b"l" | b"n" => code::INT,
        b"L" | b"N" => code::UINT,
        &[letter] => CODES.get(usize::from(letter))?.filter(|known| known.1 == bits)?.0,
        _ => FORMATS.iter().find(|known| known.0.to_bytes() == name && known.2 == bits)?.1,
    };
    Some(DataType::new(code, bits, 1))
}

/// Strides in elements. `None` if one that matters is not a whole number of them.
#[inline]
pub(crate) fn element_stride(bytes: isize, size: isize, item_size: isize) -> Option<i64> {
    let shift = item_size.trailing_zeros();
    (item_size.count_ones() == 1 && (bytes.trailing_zeros() >= shift || size <= 1))
        .then(|| (bytes >> shift) as i64)
}

/// Strides in bytes. One that overflows belongs to an axis that is never stepped along.
pub(crate) fn byte_strides(tensor: &TensorRef) -> impl Iterator<Item = isize> {
    let item_size = tensor.pitch() as isize / 8;
    tensor.strides().iter().map(move |stride| stride.checked_mul(item_size).unwrap_or(0))
}

/// A buffer that has been requested. It must not move, since exporters may point into it.
struct Requested(UnsafeCell<ffi::Py_buffer>);

// SAFETY: once it is filled, it is only touched again to be released, with the GIL.
unsafe impl Send for Requested {}
// SAFETY: as for `Send`.
unsafe impl Sync for Requested {}

impl Drop for Requested {
    fn drop(&mut self) {
        // SAFETY: the buffer was filled or is empty, and its owner drops it with the GIL.
        unsafe { ffi::PyBuffer_Release(self.0.get()) }
    }
}

impl Requested {
    #[inline]
    fn new() -> Self {
        Self(ffi::Py_buffer::new().into())
    }

    /// Requests the buffer of `object`, and describes it with the help of `steps`.
    ///
    /// # Safety
    /// `self` must be new, and must not move afterwards.
    #[inline(always)]
    unsafe fn fill(
        &self,
        object: &Obj<'_>,
        flags: c_int,
        dtype: Option<DataType>,
        steps: &mut SmallVec<[i64; 8]>,
    ) -> Read<RawDescriptor> {
        // SAFETY: the object is alive, and the struct is ready to be filled.
        let &ffi::Py_buffer { buf, itemsize, readonly, ndim, format, shape, strides, .. } = unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), self.0.get(), flags) != 0 {
                return Err(Error::fetch(object.py()).into());
            }
            &*self.0.get()
        };
        // SAFETY: the exporter filled the struct. A missing format means bytes.
        let format = if format.is_null() { c"B" } else { unsafe { CStr::from_ptr(format) } };
        let Some(own_dtype) = dtype_of(format.to_bytes(), itemsize) else {
            return Err(Mismatch::wrong_type(
                "a buffer of numbers in native byte order",
                format_args!("the format {:?}", format.to_owned()),
            ));
        };
        let dtype = dtype
            .filter(|dtype| (dtype.bits().max(8), dtype.lanes()) == (own_dtype.bits(), 1))
            .unwrap_or(own_dtype);
        let padded = if dtype.bits() < 8 { FLAG_IS_SUBBYTE_TYPE_PADDED } else { 0 };
        let axes = if strides.is_null() || shape.is_null() { 0 } else { ndim.max(0) as usize };
        for axis in 0..axes {
            // SAFETY: both arrays have `ndim` entries.
            let step = unsafe { element_stride(*strides.add(axis), *shape.add(axis), itemsize) };
            steps.push(step.ok_or_else(|| {
                let predicate = "has strides that are not whole elements; copy it first";
                Mismatch::new("BufferError", predicate)
            })?);
        }
        let dl = DLTensor {
            data: buf,
            device: Device::CPU.into(),
            ndim,
            dtype: dtype.into(),
            shape: shape.cast(),
            strides: if axes == 0 { ptr::null_mut() } else { steps.as_mut_ptr() },
            byte_offset: 0,
        };
        Ok(RawDescriptor::new(dl, if readonly == 0 { padded } else { padded | FLAG_READ_ONLY }))
    }
}

pub(crate) fn import(object: &Obj<'_>) -> Read<Tensor> {
    import_as(object, object, None)
}

/// The buffer of `object`, as a tensor that came from `origin`.
///
/// If `dtype` is as wide as the buffer's own dtype, the tensor gets `dtype` instead. A `dtype`
/// narrower than a byte replaces a one-byte dtype, and the tensor is then marked as padded.
pub(crate) fn import_as(
    object: &Obj<'_>,
    origin: &Obj<'_>,
    dtype: Option<DataType>,
) -> Read<Tensor> {
    let (buffer, mut steps) = (Box::new(Requested::new()), SmallVec::new());
    // SAFETY: the buffer is new, and moving its box does not move it. The exporter keeps the memory
    // in place until the buffer is released, which happens when the tensor drops its owner.
    unsafe {
        let raw = buffer.fill(object, ffi::PyBUF_RECORDS_RO, dtype, &mut steps)?;
        // Some CPythons crash when they collect a memoryview that has an export.
        let is_reported = (*buffer.0.get()).obj == origin.as_ptr()
            && ffi::PyMemoryView_Check(origin.as_ptr()) == 0;
        let origin_references = 1 + u8::from(is_reported);
        let raw = RawDescriptor { origin: origin.as_ptr().cast(), origin_references, ..raw };
        Tensor::wrap(raw, (DropAttached::new(buffer), StrongRef::new(origin.clone())))
    }
}

/// Describes the buffer of `object` without allocating. It is released when the frame ends.
///
/// No strides are asked for, which is quicker, so the object refuses unless it is C-contiguous.
/// To outlive the frame it is requested again, so the object must keep giving the same memory.
#[inline]
pub(crate) fn borrow_contiguous<'a>(object: &'a Obj<'a>, frame: &Frame<'a>) -> Read<&'a TensorRef> {
    static HOOKS: ProducerHooks = ProducerHooks { share, on_write: None, on_borrowed_write: None };
    extern "C" fn share(tensor: &TensorRef, shared: &mut Option<Tensor>) -> Option<Error> {
        share_with(tensor, shared, |object, tensor| {
            let again = import(object)?;
            let place = |tensor: &TensorRef| (tensor.data_ptr(), tensor.byte_span());
            if place(&again) == place(tensor) {
                Ok(again)
            } else {
                Err(given_other_memory().into())
            }
        })
    }
    let (buffer, mut steps) = (frame.scratch().keep(Requested::new()), SmallVec::new());
    // SAFETY: the buffer is new and stays in the scratch space, which releases it on an attached
    // thread when the frame ends. The exporter keeps the memory in place until then.
    unsafe {
        let raw = buffer.fill(object, ffi::PyBUF_ND | ffi::PyBUF_FORMAT, None, &mut steps)?;
        let raw = RawDescriptor { origin: object.as_ptr().cast(), hooks: Some(&HOOKS), ..raw };
        TensorRef::borrow(&raw, frame.scratch())
    }
}

/// The format of `tensor`, if it can be exported as `flags` ask.
///
/// `torch.asarray` asks for a buffer without a format and reads it as `float32`, so only a vector
/// of bytes is exported without a format. The exception is the base of a NumPy array (`is_base`),
/// which NumPy asks in the same way to learn whether it is writable.
fn check_export(tensor: &Tensor, flags: c_int, is_base: bool) -> Result<&'static CStr> {
    let asks = |flag| flags & flag == flag;
    let (c_order, f_order) = (tensor.is_c_contiguous(), tensor.is_f_contiguous());
    let format = FORMATS.iter().find(|known| DataType::new(known.1, known.2, 1) == tensor.dtype());
    let is_bytes = tensor.rank() == 1 && tensor.dtype() == DataType::of::<u8>();
    let refusal = if !tensor.device().is_host() {
        "it is not on the host"
    } else if asks(ffi::PyBUF_WRITABLE) && tensor.is_read_only() {
        "it is read-only"
    } else if (!c_order && (asks(ffi::PyBUF_C_CONTIGUOUS) || !asks(ffi::PyBUF_STRIDES)))
        || (!f_order && asks(ffi::PyBUF_F_CONTIGUOUS))
        || (!c_order && !f_order && asks(ffi::PyBUF_ANY_CONTIGUOUS))
    {
        "it is not contiguous in the order asked for"
    } else if !(asks(ffi::PyBUF_FORMAT) || is_bytes || is_base) {
        "its dtype would be lost; pass a memoryview of it for its bytes"
    } else if let Some((format, ..)) = format {
        return Ok(format);
    } else {
        "there is no format for its dtype"
    };
    Err(unfit_for("the buffer protocol", tensor, refusal))
}

pub(crate) unsafe extern "C" fn get_buffer(
    object: *mut ffi::PyObject,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> c_int {
    // SAFETY: Python calls this with the GIL, a live object and a struct to fill. On failure that
    // stays empty, which tells Python that there is no buffer.
    unsafe {
        view.write(ffi::Py_buffer::new());
        returning_status(view, |py| describe(argument(py, &object), flags))
    }
}

fn describe(object: &Obj<'_>, flags: c_int) -> Result<ffi::Py_buffer> {
    let tensor = tensor_of(object)?;
    let format = check_export(tensor, flags, !is_remembered(object, tensor))?;
    let if_asked = |flag, pointer: *const isize| {
        if flags & flag == flag && tensor.rank() > 0 { pointer.cast_mut() } else { ptr::null_mut() }
    };
    let strides = Box::new(byte_strides(tensor).collect::<Vec<_>>());
    let mut view = ffi::Py_buffer::new();
    view.buf =
        if tensor.is_empty() { ptr::dangling_mut::<u128>().cast() } else { tensor.data_ptr() };
    view.len = tensor.nbytes() as isize;
    view.itemsize = tensor.pitch() as isize / 8;
    view.readonly = tensor.is_read_only().into();
    view.ndim = if flags & ffi::PyBUF_ND == 0 { 1 } else { tensor.rank() as c_int };
    view.format =
        if flags & ffi::PyBUF_FORMAT == 0 { ptr::null_mut() } else { format.as_ptr().cast_mut() };
    view.shape = if_asked(ffi::PyBUF_ND, tensor.shape().as_ptr().cast());
    view.strides = if_asked(ffi::PyBUF_STRIDES, strides.as_ptr());
    view.internal = Box::into_raw(strides).cast();
    view.obj = object.clone().into_ptr();
    Ok(view)
}

pub(crate) unsafe extern "C" fn release_buffer(_: *mut ffi::PyObject, view: *mut ffi::Py_buffer) {
    // SAFETY: Python releases each buffer of `get_buffer` once.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Vec<isize>>()) });
}
