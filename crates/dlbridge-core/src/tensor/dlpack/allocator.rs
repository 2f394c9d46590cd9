//! dlbridge's allocator in the form that DLPack prescribes, for other libraries to call.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};

use dlbridge_abi::dlpack::{DLManagedTensorVersioned, DLTensor, SetError};

use crate::error::catch_panic;
use crate::sys::c_types::slice_or_empty;
use crate::tensor::RawDescriptor;
use crate::{DataType, Device, Error, Result, Tensor};

/// DLPack's allocator. It takes a prototype with the dtype, shape and device, a place for the new
/// tensor, and a context and a function with which to report an error.
pub type Allocator = unsafe extern "C" fn(
    *mut DLTensor,
    *mut *mut DLManagedTensorVersioned,
    *mut c_void,
    Option<SetError>,
) -> c_int;

/// Makes tensors of zeros on the CPU. To ask it for another device is a `ValueError`.
pub const ALLOCATOR: Allocator = allocate::<false>;

/// [`ALLOCATOR`] in place of one that the caller should have lent, which the error then says.
pub(crate) const FALLBACK_ALLOCATOR: Allocator = allocate::<true>;

/// A tensor of zeros, for a caller that lends no allocator.
pub(crate) fn allocate_on_cpu(dtype: DataType, shape: &[usize], device: Device) -> Result<Tensor> {
    if device == Device::CPU {
        return Tensor::zeros_of(dtype, shape);
    }
    Err(Error::runtime_error(format!("the caller lends no allocator for tensors on {device}")))
}

unsafe extern "C" fn allocate<const IS_FALLBACK: bool>(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    context: *mut c_void,
    set_error: Option<SetError>,
) -> c_int {
    // SAFETY: DLPack's allocator gets a valid prototype, room for the result, and a function that
    // copies two C strings.
    unsafe {
        let made = catch_panic(|| {
            let DLTensor { dtype, device, shape, .. } = *prototype;
            if !IS_FALLBACK && Device::from(device) != Device::CPU {
                return Err(Error::value_error("dlbridge allocates only CPU tensors"));
            }
            let rank =
                RawDescriptor::new(*prototype, 0).rank().map_err(|m| m.about("the new tensor"))?;
            let sizes = slice_or_empty(shape, rank).iter().map(|&size| size.try_into());
            allocate_on_cpu(dtype.into(), &sizes.collect::<Result<Vec<usize>, _>>()?, device.into())
        });
        match made {
            Ok(tensor) => {
                out.write(tensor.into_dlpack().as_ptr());
                0
            }
            Err(error) => {
                let [kind, message] = [error.kind(), error.message()]
                    .map(|text| CString::new(text).unwrap_or_default());
                set_error.inspect(|set| set(context, kind.as_ptr(), message.as_ptr()));
                -1
            }
        }
    }
}
