//! Where memory lives.

pub(crate) mod cuda;
pub(crate) mod entered;
pub(crate) mod stream;

use std::fmt;
use std::str::FromStr;

use dlbridge_abi::dlpack::{DLDevice, device_type as kind};

use crate::error::memory::brief;
use crate::tensor::descriptor::dtype::digits;
use crate::{Error, Result};

/// A device: any DLPack device type, and an index.
///
/// It prints and parses as `cpu` or `cuda:1`; a type without a name reads `device99:0`.
///
/// ```
/// use dlbridge::Device;
///
/// assert_eq!("cuda:1".parse::<Device>()?, Device::cuda(1));
/// assert!(Device::CPU.is_host());
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device(DLDevice);

const NAMES: [(i32, &str); 19] = [
    (kind::CPU, "cpu"),
    (kind::CUDA, "cuda"),
    (kind::CUDA_HOST, "cuda_host"),
    (kind::OPENCL, "opencl"),
    (kind::VULKAN, "vulkan"),
    (kind::METAL, "metal"),
    (kind::VPI, "vpi"),
    (kind::ROCM, "rocm"),
    (kind::ROCM_HOST, "rocm_host"),
    (kind::EXT_DEV, "ext_dev"),
    (kind::CUDA_MANAGED, "cuda_managed"),
    (kind::ONE_API, "oneapi"),
    (kind::WEBGPU, "webgpu"),
    (kind::HEXAGON, "hexagon"),
    (kind::MAIA, "maia"),
    (kind::TRN, "trn"),
    (kind::TPU, "tpu"),
    (kind::TPU_HOST, "tpu_host"),
    (kind::ASCEND, "ascend"),
];

impl Device {
    /// Ordinary host memory.
    pub const CPU: Self = Self::new(kind::CPU, 0);

    /// The device with this DLPack type, one of `dlpack::device_type`, and index.
    #[inline]
    pub const fn new(device_type: i32, index: i32) -> Self {
        Self(DLDevice { device_type, device_id: index })
    }

    /// An NVIDIA GPU.
    pub const fn cuda(index: i32) -> Self {
        Self::new(kind::CUDA, index)
    }

    /// The DLPack device type.
    #[inline]
    pub const fn device_type(self) -> i32 {
        self.0.device_type
    }

    /// Which device of its type this is.
    #[inline]
    pub const fn index(self) -> i32 {
        self.0.device_id
    }

    /// Whether the CPU can read this memory: its own, pinned and managed memory.
    #[inline]
    pub const fn is_host(self) -> bool {
        matches!(
            self.device_type(),
            kind::CPU | kind::CUDA_HOST | kind::ROCM_HOST | kind::TPU_HOST | kind::CUDA_MANAGED
        )
    }

    /// Whether work on this device is queued on streams.
    #[doc(hidden)]
    #[inline]
    pub const fn has_streams(self) -> bool {
        matches!(self.device_type(), kind::CUDA | kind::ROCM | kind::CUDA_MANAGED)
    }

    /// The other name of this GPU, which has the same streams: `cuda_managed` for `cuda`, and the
    /// reverse.
    #[doc(hidden)]
    pub const fn stream_twin(self) -> Option<Self> {
        match self.device_type() {
            kind::CUDA => Some(Self::new(kind::CUDA_MANAGED, self.index())),
            kind::CUDA_MANAGED => Some(Self::cuda(self.index())),
            _ => None,
        }
    }

    /// Whether this is `other`, under either of its names.
    #[doc(hidden)]
    pub fn is_with(self, other: Self) -> bool {
        self == other || self.stream_twin() == Some(other)
    }

    /// Whether the CPU's own memory cannot stand in for this device's.
    #[inline]
    pub(crate) const fn needs_allocator(self) -> bool {
        !self.is_host() || self.has_streams()
    }

    /// Whether a tensor's `data` is an address here, rather than an opaque handle.
    #[inline]
    pub(crate) const fn has_addresses(self) -> bool {
        self.is_host() || matches!(self.device_type(), kind::CUDA | kind::ROCM | kind::ONE_API)
    }
}

impl From<DLDevice> for Device {
    #[inline]
    fn from(device: DLDevice) -> Self {
        Self(device)
    }
}

impl From<Device> for DLDevice {
    #[inline]
    fn from(device: Device) -> Self {
        device.0
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.iter().find(|named| named.0 == self.device_type()) {
            _ if *self == Self::CPU => f.write_str("cpu"),
            Some((_, name)) => write!(f, "{name}:{}", self.index()),
            None => write!(f, "device{}:{}", self.device_type(), self.index()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, index) = text.split_once(':').unwrap_or((text, "0"));
        let device_type = match name {
            // torch's names.
            "mps" => Some(kind::METAL),
            "xpu" => Some(kind::ONE_API),
            _ => NAMES.iter().find(|named| named.1 == name).map(|named| named.0),
        };
        device_type
            .or_else(|| digits(name.strip_prefix("device")?))
            .zip(digits(index))
            .map(|(device_type, index)| Self::new(device_type, index))
            .ok_or_else(|| {
                Error::value_error(format!("'{}' is not the name of a device", brief(text)))
            })
    }
}
