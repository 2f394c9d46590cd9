//! XLA's buffers as tensors, which are only ever lent.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::{ptr, slice};

use dlbridge_abi::call::{Any, Payload, type_index};
use dlbridge_abi::dlpack::{DLTensor, type_code as code};
use dlbridge_abi::xla::{Buffer, KIND_BUFFER, Operands, data_type as xla};

use crate::layout::COrder;
use crate::sys::scratch::Scratch;
use crate::tensor::RawDescriptor;
use crate::{DataType, Device, Error, Result, Tensor, TensorRef, TensorView, Value, ValueRef};

/// A description of each of a call's arguments, and then of each of its results.
///
/// # Safety
/// `operands` must be those of a call on `device` that outlasts the borrow of `scratch`, and
/// whose layouts are C order.
#[inline(always)]
pub(super) unsafe fn describe<'a>(
    operands: [&Operands; 2],
    device: Device,
    scratch: &'a Scratch,
) -> Result<&'a [&'a TensorRef]> {
    let [arguments, results] = operands.map(|operands| operands.count as usize);
    let tensors = scratch.room::<&TensorRef>(arguments + results);
    // SAFETY: XLA fills both arrays of each, and every place in the room is written in turn.
    unsafe {
        for (&Operands { count, kinds, items, .. }, first) in
            operands.into_iter().zip([0, arguments])
        {
            for index in 0..count as usize {
                let is_buffer = *kinds.add(index) == KIND_BUFFER;
                let buffer = is_buffer.then(|| &*(*items.add(index)).cast::<Buffer>());
                tensors.add(first + index).write(describe_one(buffer, device, scratch)?);
            }
        }
        Ok(slice::from_raw_parts(tensors, arguments + results))
    }
}

/// # Safety
/// `buffer` must be among operands that [`describe`] would accept.
#[inline(always)]
unsafe fn describe_one<'a>(
    buffer: Option<&Buffer>,
    device: Device,
    scratch: &'a Scratch,
) -> Result<&'a TensorRef> {
    /// # Safety
    /// As for [`TensorRef::borrow`].
    #[cold]
    unsafe fn unusual(dl: DLTensor, scratch: &Scratch) -> Result<&TensorRef> {
        // SAFETY: the caller's promise.
        unsafe { TensorRef::borrow(&RawDescriptor::new(dl, 0), scratch) }
            .map_err(|mismatch| mismatch.about("a buffer of XLA's"))
    }
    let Some((buffer, dtype)) = buffer.and_then(|it| Some((it, data_type(it.dtype)?))) else {
        let message = "under JAX, an op takes and gives only numbers of whole bytes";
        return Err(Error::new("NotImplementedError", message));
    };
    let dl = DLTensor {
        data: buffer.data,
        device: device.into(),
        ndim: buffer.rank.try_into()?,
        dtype: dtype.into(),
        shape: buffer.dims,
        strides: ptr::null_mut(),
        byte_offset: 0,
    };
    // SAFETY: the caller's promise, and XLA gives a size for each axis.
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

/// `tensors` and then `values`, as the arguments of a call.
#[inline(always)]
pub(super) fn lend<'a>(
    tensors: &[&'a TensorRef],
    values: &'a [Value],
    scratch: &'a Scratch,
) -> &'a [ValueRef] {
    let count = tensors.len() + values.len();
    let raw = scratch.room::<Any>(count);
    // SAFETY: the room fits all of them, and they stay borrowed for as long as it does.
    unsafe {
        for (index, tensor) in tensors.iter().enumerate() {
            let payload = Payload { pointer: ptr::from_ref(tensor.as_dlpack()).cast_mut().cast() };
            raw.add(index).write(Any {
                type_index: type_index::DL_TENSOR_PTR,
                small_len: 0,
                payload,
            });
        }
        for (index, value) in values.iter().enumerate() {
            raw.add(tensors.len() + index).write(*value.as_raw());
        }
        ValueRef::from_raw_slice(slice::from_raw_parts(raw, count))
    }
}

/// Fills the outputs that safe Rust can read with zeros, since frameworks allocate them
/// uninitialised. Nothing else may be using them yet.
#[inline]
pub(in crate::op) fn clear(outputs: &[&TensorRef]) {
    // Memory that has streams may have been recycled while earlier kernels still use it.
    let is_for_host = |it: &TensorRef| it.device().is_host() && !it.device().has_streams();
    for output in outputs {
        if is_for_host(output)
            && output.is_c_contiguous()
            && !output.is_read_only()
            && !output.is_empty()
        {
            // SAFETY: these are the tensor's own writable bytes, which its op has just allocated.
            unsafe { output.data_ptr().cast::<u8>().write_bytes(0, output.nbytes()) };
        }
    }
}

/// Copies `source` into `output`, a result from [`describe`] on the host.
pub(super) fn fill(output: &TensorRef, source: &Tensor) -> Result<()> {
    let source = source.to_bytes()?;
    let source = TensorView::<u8, 1, COrder>::new(&source)?;
    assert!(output.is_c_contiguous() && output.device().is_host());
    assert_eq!(output.nbytes(), source.len());
    if !output.is_empty() {
        // SAFETY: the sizes are equal, and XLA gives a result to the handler alone.
        unsafe { ptr::copy(source.as_ptr(), output.data_ptr().cast(), source.len()) };
    }
    Ok(())
}
