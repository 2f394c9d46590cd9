//! DLPack 1.4.

use core::ffi::{c_char, c_int, c_void};

/// The version that these types describe.
pub const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 4 };

/// Consumers must not write to the tensor.
pub const FLAG_READ_ONLY: u64 = 1 << 0;
/// The producer made a copy, so writes do not reach its own tensor.
pub const FLAG_IS_COPIED: u64 = 1 << 1;
/// Elements narrower than a byte take a whole byte each.
pub const FLAG_IS_SUBBYTE_TYPE_PADDED: u64 = 1 << 2;

/// Values of [`DLDevice::device_type`].
pub mod device_type {
    /// Ordinary host memory.
    pub const CPU: i32 = 1;
    /// An NVIDIA GPU.
    pub const CUDA: i32 = 2;
    /// Host memory pinned by CUDA.
    pub const CUDA_HOST: i32 = 3;
    /// An OpenCL buffer.
    pub const OPENCL: i32 = 4;
    /// A Vulkan buffer.
    pub const VULKAN: i32 = 7;
    /// A Metal buffer.
    pub const METAL: i32 = 8;
    /// A Verilog simulator's buffer.
    pub const VPI: i32 = 9;
    /// An AMD GPU.
    pub const ROCM: i32 = 10;
    /// Host memory pinned by ROCm.
    pub const ROCM_HOST: i32 = 11;
    /// A device whose meaning its producer defines.
    pub const EXT_DEV: i32 = 12;
    /// CUDA memory that migrates between host and GPU.
    pub const CUDA_MANAGED: i32 = 13;
    /// A oneAPI allocation.
    pub const ONE_API: i32 = 14;
    /// A WebGPU buffer.
    pub const WEBGPU: i32 = 15;
    /// A Hexagon DSP.
    pub const HEXAGON: i32 = 16;
    /// A MAIA accelerator.
    pub const MAIA: i32 = 17;
    /// A Trainium accelerator.
    pub const TRN: i32 = 18;
    /// A TPU.
    pub const TPU: i32 = 19;
    /// Host memory pinned for a TPU.
    pub const TPU_HOST: i32 = 20;
    /// An Ascend accelerator.
    pub const ASCEND: i32 = 21;
}

/// Values of [`DLDataType::code`].
pub mod type_code {
    /// Signed integers.
    pub const INT: u8 = 0;
    /// Unsigned integers.
    pub const UINT: u8 = 1;
    /// IEEE floats.
    pub const FLOAT: u8 = 2;
    /// Handles whose meaning both sides agree on.
    pub const OPAQUE_HANDLE: u8 = 3;
    /// Brain floats.
    pub const BFLOAT: u8 = 4;
    /// Pairs of IEEE floats; `bits` counts both.
    pub const COMPLEX: u8 = 5;
    /// Booleans.
    pub const BOOL: u8 = 6;
    /// The 8-bit float `e3m4`.
    pub const FLOAT8_E3M4: u8 = 7;
    /// The 8-bit float `e4m3`.
    pub const FLOAT8_E4M3: u8 = 8;
    /// The 8-bit float `e4m3b11fnuz`.
    pub const FLOAT8_E4M3B11FNUZ: u8 = 9;
    /// The 8-bit float `e4m3fn`.
    pub const FLOAT8_E4M3FN: u8 = 10;
    /// The 8-bit float `e4m3fnuz`.
    pub const FLOAT8_E4M3FNUZ: u8 = 11;
    /// The 8-bit float `e5m2`.
    pub const FLOAT8_E5M2: u8 = 12;
    /// The 8-bit float `e5m2fnuz`.
    pub const FLOAT8_E5M2FNUZ: u8 = 13;
    /// The 8-bit float `e8m0fnu`.
    pub const FLOAT8_E8M0FNU: u8 = 14;
    /// The 6-bit float `e2m3fn`.
    pub const FLOAT6_E2M3FN: u8 = 15;
    /// The 6-bit float `e3m2fn`.
    pub const FLOAT6_E3M2FN: u8 = 16;
    /// The 4-bit float `e2m1fn`.
    pub const FLOAT4_E2M1FN: u8 = 17;
    /// Pairs of brain floats; `bits` counts both.
    pub const BCOMPLEX: u8 = 18;
}

/// A DLPack version.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLPackVersion {
    /// Changes when a layout does.
    pub major: u32,
    /// Changes when codes or flags are added.
    pub minor: u32,
}

/// Where a tensor's memory is.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DLDevice {
    /// One of [`device_type`], or a newer code.
    pub device_type: i32,
    /// Which device of that type.
    pub device_id: i32,
}

/// The type of a tensor's elements.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DLDataType {
    /// One of [`type_code`], or a newer code.
    pub code: u8,
    /// The width of one lane.
    pub bits: u8,
    /// Lanes per element; 1 for scalars.
    pub lanes: u16,
}

/// A description of a tensor, which owns nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DLTensor {
    /// An address, or on some devices an opaque handle.
    pub data: *mut c_void,
    /// Where `data` lives.
    pub device: DLDevice,
    /// The length of `shape` and `strides`.
    pub ndim: i32,
    /// The element type.
    pub dtype: DLDataType,
    /// The size of each axis. May be null when `ndim` is 0.
    pub shape: *mut i64,
    /// The step of each axis, in elements. Older producers pass null for C order.
    pub strides: *mut i64,
    /// The distance in bytes from `data` to the first element.
    pub byte_offset: u64,
}

/// An owned tensor in the form that predates versions and flags.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    /// The tensor.
    pub dl_tensor: DLTensor,
    /// Private to the producer.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor and this struct.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensor)>,
}

/// An owned tensor.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    /// Under another major version, only the fields up to `deleter` may be read.
    pub version: DLPackVersion,
    /// Private to the producer.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor and this struct.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned)>,
    /// A union of the `FLAG_` constants.
    pub flags: u64,
    /// The tensor.
    pub dl_tensor: DLTensor,
}

/// The part of an exchange table that is the same in every version.
#[repr(C)]
#[derive(Debug)]
pub struct DLPackExchangeAPIHeader {
    /// The version of the table that follows.
    pub version: DLPackVersion,
    /// The same producer's table for an older major version, or null.
    pub prev_api: *mut DLPackExchangeAPIHeader,
}

/// How an allocator reports failure: its context, an error kind and a message.
pub type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);

/// The C functions behind a Python class's `__dlpack_c_exchange_api__`. Each returns 0 on success.
#[repr(C)]
#[derive(Debug)]
pub struct DLPackExchangeAPI {
    /// The version and the chain of older tables.
    pub header: DLPackExchangeAPIHeader,
    /// Allocates a tensor with the prototype's dtype, shape and device.
    pub managed_tensor_allocator: Option<
        unsafe extern "C" fn(
            *mut DLTensor,
            *mut *mut DLManagedTensorVersioned,
            *mut c_void,
            Option<SetError>,
        ) -> c_int,
    >,
    /// Exports a Python object as an owned tensor.
    pub managed_tensor_from_py_object_no_sync:
        Option<unsafe extern "C" fn(*mut c_void, *mut *mut DLManagedTensorVersioned) -> c_int>,
    /// Turns an owned tensor into a Python object.
    pub managed_tensor_to_py_object_no_sync:
        Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned, *mut *mut c_void) -> c_int>,
    /// Describes a Python object without taking ownership.
    pub dltensor_from_py_object_no_sync:
        Option<unsafe extern "C" fn(*mut c_void, *mut DLTensor) -> c_int>,
    /// Gives the producer's current stream for a device type and id.
    pub current_work_stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}
