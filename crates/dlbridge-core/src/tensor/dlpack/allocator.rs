//! Allocators in the form that DLPack prescribes: ours for other libraries, and theirs for us.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use dlbridge_abi::dlpack::{DLManagedTensorVersioned, DLTensor, SetError};

use super::Managed;
use crate::error::catch_panic;
use crate::sys::c_types::slice_or_empty;
use crate::tensor::RawDescriptor;
use crate::{DataType, Device, Error, Result, Tensor, tvm};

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

/// For the kernels of `libtvm_ffi`: the frameworks of the call's tensors, or else [`ALLOCATOR`].
pub(crate) const KERNEL_ALLOCATOR: Allocator = allocate::<true>;

unsafe extern "C" fn allocate<const IS_FOR_KERNELS: bool>(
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
            if !IS_FOR_KERNELS && Device::from(device) != Device::CPU {
                return Err(Error::value_error("dlbridge allocates only CPU tensors"));
            }
            let rank =
                RawDescriptor::new(*prototype, 0).rank().map_err(|m| m.about("the new tensor"))?;
            let sizes = slice_or_empty(shape, rank).iter().map(|&size| size.try_into());
            let sizes = sizes.collect::<Result<Vec<usize>, _>>()?;
            match IS_FOR_KERNELS {
                true => tvm::allocate_for_kernel(dtype.into(), &sizes, device.into()),
                false => Tensor::zeros_of(dtype.into(), sizes),
            }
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

/// Runs `allocate` with the description that an allocator takes.
pub(crate) fn with_prototype<R>(
    dtype: DataType,
    shape: &[usize],
    device: Device,
    allocate: impl FnOnce(&mut DLTensor) -> R,
) -> Result<R> {
    let mut sizes = shape.iter().map(|&size| size.try_into()).collect::<Result<Vec<i64>, _>>()?;
    Ok(allocate(&mut DLTensor {
        data: ptr::null_mut(),
        device: device.into(),
        ndim: shape.len().try_into()?,
        dtype: dtype.into(),
        shape: sizes.as_mut_ptr(),
        strides: ptr::null_mut(),
        byte_offset: 0,
    }))
}

impl Managed {
    /// A new tensor from another library's `allocator`.
    ///
    /// # Safety
    /// `allocator` must follow the protocol, and the result be dropped only where its deleter may run.
    pub unsafe fn allocate(
        allocator: Allocator,
        dtype: DataType,
        shape: &[usize],
        device: Device,
    ) -> Result<Self> {
        unsafe extern "C" fn report(slot: *mut c_void, kind: *const c_char, text: *const c_char) {
            // SAFETY: the allocator passes our context back, with two C strings.
            unsafe {
                let [kind, text] = [kind, text].map(|it| CStr::from_ptr(it).to_string_lossy());
                *slot.cast::<Option<Error>>() = Some(Error::new(&kind, text.into_owned()));
            }
        }
        let (mut managed, mut error) = (ptr::null_mut(), None::<Error>);
        // SAFETY: the caller's promise. On success the allocator hands the tensor over.
        unsafe {
            let code = with_prototype(dtype, shape, device, |prototype| {
                allocator(prototype, &raw mut managed, (&raw mut error).cast(), Some(report))
            })?;
            let made = NonNull::new(managed).filter(|_| code == 0).map(|it| Self::versioned(it));
            made.ok_or_else(|| error.unwrap_or_else(|| Error::runtime_error("an allocator failed")))
        }
    }
}
