//! Tensors from the allocator of the framework that called through `tvm_ffi`.

use super::api::Api;
use crate::tensor::allocate_on_cpu;
use crate::{DataType, Device, Error, Result, Tensor};

/// A new C-contiguous tensor on `device`, from the framework that called through `tvm_ffi`.
///
/// On the host it holds zeros, and elsewhere whatever the memory held. If the caller lends no
/// allocator, dlbridge allocates on the CPU, and any other device is an error.
pub fn allocate(dtype: DataType, shape: impl AsRef<[usize]>, device: Device) -> Result<Tensor> {
    let shape = shape.as_ref();
    let lent = Api::find().map_or(Ok(None), |api| api.allocate(dtype, shape, device))?;
    let Some(tensor) = lent else { return allocate_on_cpu(dtype, shape, device) };
    let tensor: Tensor = tensor.get()?;
    if (tensor.dtype(), tensor.shape()) != (dtype, shape) || !tensor.is_c_contiguous() {
        return Err(Error::runtime_error(format!("the caller's allocator made {}", *tensor)));
    }
    if tensor.device().is_host() {
        // Rust must not read the memory uninitialised.
        tensor.fill_with_zeros()?;
    }
    Ok(tensor)
}
