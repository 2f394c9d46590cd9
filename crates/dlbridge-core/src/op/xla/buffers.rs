//! XLA's buffers as tensors, which are only ever lent.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;

use dlbridge_abi::call::{Any, Payload, type_index};
use dlbridge_abi::dlpack::{DLTensor, type_code as code};
use dlbridge_abi::xla::{Buffer, KIND_BUFFER, Operands, data_type as xla};
use smallvec::SmallVec;

use crate::layout::COrder;
use crate::scratch::Scratch;
use crate::tensor::Spec;
use crate::value::slice_or_empty;
use crate::{DataType, Device, Error, Result, Tensor, TensorRef, TensorView, Value, ValueRef};

pub(super) type Tensors<'a> = SmallVec<[&'a TensorRef; 8]>;

/// Appends a description of each of `operands` to `tensors`.
///
/// # Safety
/// `operands` must be those of a call on `device` that outlasts the borrow of `scratch`, and
/// whose layouts are C order.
#[inline]
pub(super) unsafe fn describe<'a>(
    operands: &Operands,
    device: Device,
    scratch: &'a Scratch,
    tensors: &mut Tensors<'a>,
) -> Result<()> {
    let count = operands.count as usize;
    // SAFETY: XLA fills both arrays.
    let (kinds, items) =
        unsafe { (slice_or_empty(operands.kinds, count), slice_or_empty(operands.items, count)) };
    for (&kind, &item) in kinds.iter().zip(items) {
        // SAFETY: the kind says what the item points at.
        let buffer = (kind == KIND_BUFFER).then(|| unsafe { &*item.cast::<Buffer>() });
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
        let spec = Spec::new(dl, 0);
        // SAFETY: the caller's promise, and XLA gives a size for each axis.
        let tensor = unsafe {
            TensorRef::borrow_plain(&spec, scratch)
                .map_or_else(|| TensorRef::borrow(&spec, scratch), Ok)
        };
        tensors.push(tensor.map_err(|mismatch| mismatch.about("a buffer of XLA's"))?);
    }
    Ok(())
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

/// Lends `tensors` and then `values` to `call`, as arguments. It allocates only past eight.
#[inline]
pub(super) fn lend<R>(
    tensors: &[&TensorRef],
    values: &[Value],
    call: impl FnOnce(&[ValueRef]) -> R,
) -> R {
    let mut raw = SmallVec::<[Any; 8]>::new();
    for tensor in tensors {
        let payload = Payload { pointer: ptr::from_ref(tensor.as_dlpack()).cast_mut().cast() };
        raw.push(Any { type_index: type_index::DL_TENSOR_PTR, small_len: 0, payload });
    }
    for value in values {
        raw.push(*value.as_raw());
    }
    // SAFETY: all of them stay borrowed until the call is over.
    call(unsafe { ValueRef::from_raw_slice(&raw) })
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
