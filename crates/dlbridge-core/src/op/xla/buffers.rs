//! XLA's buffers as tensors, which are only ever lent.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::{ptr, slice};

use dlbridge_abi::dlpack::{DLTensor, type_code as code};
use dlbridge_abi::xla::{Buffer, KIND_BUFFER, Operands, data_type as xla};

use super::examples::Example;
use crate::sys::scratch::Scratch;
use crate::tensor::RawDescriptor;
use crate::{DataType, Device, Error, Result, TensorRef};

/// A description of each of a call's arguments, and then of each of its results: of the whole
/// buffer, or of its part for `example`.
///
/// # Safety
/// `operands` must be those of a call on `device` that outlasts the borrow of `scratch`, and
/// whose layouts are C order.
#[inline(always)]
pub(super) unsafe fn describe<'a>(
    operands: [&Operands; 2],
    example: Option<Example<'_>>,
    device: Device,
    scratch: &'a Scratch,
) -> Result<&'a [&'a TensorRef]> {
    let [arguments, results] = operands.map(|operands| operands.count as usize);
    let tensors = scratch.room::<&TensorRef>(arguments + results);
    // SAFETY: XLA fills both arrays of each, and every place in the room is written in turn.
    unsafe {
        for (operands, first) in operands.into_iter().zip([0, arguments]) {
            for index in 0..operands.count as usize {
                let mut dl = whole(operands, index, device)?;
                if let Some(example) = example {
                    narrow(&mut dl, example, first + index)?;
                }
                tensors.add(first + index).write(borrow(dl, scratch)?);
            }
        }
        Ok(slice::from_raw_parts(tensors, arguments + results))
    }
}

/// The shape of the last of `results`, or no axes if there are none.
///
/// # Safety
/// `results` must be those of a call in progress.
pub(super) unsafe fn last_shape(results: &Operands) -> Result<&[i64]> {
    let Some(last) = (results.count as usize).checked_sub(1) else { return Ok(&[]) };
    // SAFETY: the caller's promise. The sizes belong to the call, as `results` does.
    unsafe { Ok(shape(&whole(results, last, Device::CPU)?)) }
}

/// # Safety
/// `dl` must have come from [`whole`], for a call that outlasts `'a`.
unsafe fn shape<'a>(dl: &DLTensor) -> &'a [i64] {
    // SAFETY: XLA gives a size for each axis. Where there are none, the pointer may be null.
    if dl.ndim == 0 { &[] } else { unsafe { slice::from_raw_parts(dl.shape, dl.ndim as usize) } }
}

/// # Safety
/// `operands` must be those of a call in progress, and have one at `index`.
#[inline(always)]
unsafe fn whole(operands: &Operands, index: usize, device: Device) -> Result<DLTensor> {
    // SAFETY: the caller's promise, and the kind says what the item is.
    let buffer = unsafe {
        let is_buffer = *operands.kinds.add(index) == KIND_BUFFER;
        is_buffer.then(|| &*(*operands.items.add(index)).cast::<Buffer>())
    };
    let Some((buffer, dtype)) = buffer.and_then(|it| Some((it, data_type(it.dtype)?))) else {
        let message = "under JAX, an op takes and gives only numbers of whole bytes";
        return Err(Error::new("NotImplementedError", message));
    };
    Ok(DLTensor {
        data: buffer.data,
        device: device.into(),
        ndim: buffer.rank.try_into()?,
        dtype: dtype.into(),
        shape: buffer.dims,
        strides: ptr::null_mut(),
        byte_offset: 0,
    })
}

/// # Safety
/// `dl` must have come from [`whole`], for a call in progress.
unsafe fn narrow(dl: &mut DLTensor, example: Example<'_>, position: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    let (offset, shape) = example.part(position, unsafe { shape(dl) })?;
    dl.data = dl.data.wrapping_byte_add(offset as usize * usize::from(dl.dtype.bits / 8));
    (dl.ndim, dl.shape) = (shape.len().try_into()?, shape.as_ptr().cast_mut());
    Ok(())
}

/// # Safety
/// `dl` must describe a buffer, or a part of one, among operands that [`describe`] would accept.
#[inline(always)]
unsafe fn borrow(dl: DLTensor, scratch: &Scratch) -> Result<&TensorRef> {
    /// # Safety
    /// As for [`TensorRef::borrow`].
    #[cold]
    unsafe fn unusual(dl: DLTensor, scratch: &Scratch) -> Result<&TensorRef> {
        // SAFETY: the caller's promise.
        unsafe { TensorRef::borrow(&RawDescriptor::new(dl, 0), scratch) }
            .map_err(|mismatch| mismatch.about("a buffer of XLA's"))
    }
    // SAFETY: the caller's promise.
    unsafe {
        TensorRef::borrow_plain(&RawDescriptor::new(dl, 0), scratch)
            .map_or_else(|| unusual(dl, scratch), Ok)
    }
}

#[inline]
fn data_type(dtype: c_int) -> Option<DataType> {
    let (code, bits) = match dtype {
        xla::PRED => (code::BOOL, 8),
        xla::S8 => (code::INT, 8),
        xla::S16 => (code::INT, 16),
        xla::S32 => (code::INT, 32),
        xla::S64 => (code::INT, 64),
        xla::U8 => (code::UINT, 8),
        xla::U16 => (code::UINT, 16),
        xla::U32 => (code::UINT, 32),
        xla::U64 => (code::UINT, 64),
        xla::F16 => (code::FLOAT, 16),
        xla::F32 => (code::FLOAT, 32),
        xla::F64 => (code::FLOAT, 64),
        xla::BF16 => (code::BFLOAT, 16),
        xla::C64 => (code::COMPLEX, 64),
        xla::C128 => (code::COMPLEX, 128),
        xla::F8E3M4 => (code::FLOAT8_E3M4, 8),
        xla::F8E4M3 => (code::FLOAT8_E4M3, 8),
        xla::F8E4M3B11FNUZ => (code::FLOAT8_E4M3B11FNUZ, 8),
        xla::F8E4M3FN => (code::FLOAT8_E4M3FN, 8),
        xla::F8E4M3FNUZ => (code::FLOAT8_E4M3FNUZ, 8),
        xla::F8E5M2 => (code::FLOAT8_E5M2, 8),
        xla::F8E5M2FNUZ => (code::FLOAT8_E5M2FNUZ, 8),
        xla::F8E8M0FNU => (code::FLOAT8_E8M0FNU, 8),
        _ => return None,
    };
    Some(DataType::new(code, bits, 1))
}
