//! The allocator through which a function gets tensors from its caller's framework.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::ptr;

use dlbridge_abi::dlpack::{DLManagedTensorVersioned, DLTensor, SetError};

use super::api::{Api, check};
use crate::error::catch_panic;
use crate::object::Object;
use crate::value::slice_or_empty;
use crate::{DataType, Device, Error, Result, Tensor, Value};

pub(super) type Allocator = unsafe extern "C" fn(
    *mut DLTensor,
    *mut *mut DLManagedTensorVersioned,
    *mut c_void,
    Option<SetError>,
) -> c_int;

/// A new C-contiguous tensor on `device`, from the framework that called through `tvm_ffi`.
///
/// On the host it holds zeros, and elsewhere whatever the memory held. If the caller lends no
/// allocator, dlbridge allocates on the CPU, and any other device is an error.
pub fn allocate(dtype: DataType, shape: impl AsRef<[usize]>, device: Device) -> Result<Tensor> {
    let shape = shape.as_ref();
    // SAFETY: the getter only reads the thread's context.
    let is_lent = |api: &&Api| api.get_allocator.and_then(|get| unsafe { get() }).is_some();
    let Some(allocate) = Api::find().filter(is_lent).and_then(|api| api.allocate) else {
        return allocate_here(dtype, shape, device);
    };
    let mut sizes = shape.iter().map(|&size| size.try_into()).collect::<Result<Vec<i64>, _>>()?;
    let mut prototype = DLTensor {
        data: ptr::null_mut(),
        device: device.into(),
        ndim: shape.len().try_into()?,
        dtype: dtype.into(),
        shape: sizes.as_mut_ptr(),
        strides: ptr::null_mut(),
        byte_offset: 0,
    };
    let mut object = ptr::null_mut();
    // SAFETY: the prototype is valid, and on success we get one reference.
    let object = unsafe {
        check(allocate(&mut prototype, &raw mut object))?;
        Object::steal(object)
    };
    let tensor: Tensor = object.map_or(Value::NONE, Value::from).get()?;
    if (tensor.dtype(), tensor.shape()) != (dtype, shape) || !tensor.is_c_contiguous() {
        return Err(Error::runtime_error(format!("the caller's allocator made {}", *tensor)));
    }
    if tensor.device().is_host() && !tensor.is_empty() {
        // SAFETY: the memory is new, contiguous and the host's. Rust must not read it uninitialised.
        unsafe { tensor.data_ptr().write_bytes(0, tensor.nbytes()) };
    }
    Ok(tensor)
}

fn allocate_here(dtype: DataType, shape: &[usize], device: Device) -> Result<Tensor> {
    if device == Device::CPU {
        return Tensor::zeros_of(dtype, shape);
    }
    Err(Error::runtime_error(format!("the caller lends no allocator for tensors on {device}")))
}

/// Becomes the library's allocator of last resort, without which its kernels cannot return tensors.
pub(super) fn offer(api: &Api) {
    let (Some(get), Some(set)) = (api.get_allocator, api.set_allocator) else { return };
    // SAFETY: both only touch the context, and our allocator is never unloaded.
    unsafe {
        if get().is_none() {
            set(Some(fallback), 1, ptr::null_mut());
            // That has set this thread's too, which would hide a later global one.
            set(None, 0, ptr::null_mut());
        }
    }
}

unsafe extern "C" fn fallback(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    context: *mut c_void,
    set_error: Option<SetError>,
) -> c_int {
    // SAFETY: DLPack's allocator gets a valid prototype, room for the result, and a function that
    // copies two C strings.
    unsafe {
        let made = catch_panic(|| {
            let DLTensor { dtype, device, ndim, shape, .. } = *prototype;
            let sizes = slice_or_empty(shape, ndim.try_into()?).iter().map(|&size| size.try_into());
            allocate_here(dtype.into(), &sizes.collect::<Result<Vec<usize>, _>>()?, device.into())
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
