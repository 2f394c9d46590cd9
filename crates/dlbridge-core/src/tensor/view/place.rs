//! What a view requires of a tensor's device.

use dlbridge_abi::dlpack::device_type;

use crate::Device;
use crate::tensor::sealed::Sealed;

/// [`Host`], [`Cuda`], [`Rocm`] or [`Anywhere`]. Only views on the host give access to elements.
pub trait Place: Sealed + 'static {
    /// What error messages put after "tensor".
    #[doc(hidden)]
    const PHRASE: &'static str;

    /// Whether a tensor's `data` is an address, and not a handle, on every such device.
    #[doc(hidden)]
    const HAS_ADDRESSES: bool;

    #[doc(hidden)]
    fn accepts(device: Device) -> bool;
}

/// Memory that the CPU can read: its own, pinned or managed.
#[derive(Clone, Copy, Debug)]
pub enum Host {}

/// Memory on an NVIDIA GPU, or managed memory.
#[derive(Clone, Copy, Debug)]
pub enum Cuda {}

/// Memory on an AMD GPU.
#[derive(Clone, Copy, Debug)]
pub enum Rocm {}

/// Any device.
#[derive(Clone, Copy, Debug)]
pub enum Anywhere {}

macro_rules! places {
    ($($type:ident $has_addresses:literal $phrase:literal |$device:pat_param| $accepts:expr;)*) => {$(
        impl Sealed for $type {}

        impl Place for $type {
            const PHRASE: &'static str = $phrase;
            const HAS_ADDRESSES: bool = $has_addresses;

            #[inline]
            fn accepts($device: Device) -> bool {
                $accepts
            }
        }
    )*};
}

places! {
    Host true " on the CPU" |device| device.is_host();
    Cuda true " on a CUDA device" |device| {
        matches!(device.device_type(), device_type::CUDA | device_type::CUDA_MANAGED)
    };
    Rocm true " on a ROCm device" |device| device.device_type() == device_type::ROCM;
    Anywhere false "" |_| true;
}
