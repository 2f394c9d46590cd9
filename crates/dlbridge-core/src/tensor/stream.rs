//! Each thread's current stream on each device.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use crate::shared::shared;
use crate::{Device, Result};

/// Stands for "none was set", since null is the default stream.
const UNSET: *mut c_void = ptr::without_provenance_mut(usize::MAX);

thread_local! {
    static CURRENT: RefCell<Vec<(Device, *mut c_void)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) extern "C" fn current(device: Device) -> *mut c_void {
    let find = |streams: &RefCell<Vec<(Device, *mut c_void)>>| {
        streams.borrow().iter().find(|entry| entry.0 == device).map(|entry| entry.1)
    };
    CURRENT.try_with(find).ok().flatten().unwrap_or(UNSET)
}

pub(crate) extern "C" fn swap(device: Device, stream: *mut c_void) -> *mut c_void {
    let before = current(device);
    let _ = CURRENT.try_with(|streams| {
        let mut streams = streams.borrow_mut();
        streams.retain(|entry| entry.0 != device);
        streams.push((device, stream));
    });
    before
}

/// A device's work queue, such as a `cudaStream_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(usize);

impl Stream {
    /// The default stream, whose handle is null.
    pub const DEFAULT: Self = Self(0);

    /// # Safety
    /// `handle` must be a stream that stays valid while it is in use; frameworks will follow it.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    /// The handle, to launch work with.
    pub fn as_raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// This thread's stream on `device`.
    ///
    /// During a call it is the stream on which the call's tensors are ready.
    pub fn current(device: Device) -> Self {
        Self::entered(device).unwrap_or(Self::DEFAULT)
    }

    /// This thread's stream on `device`, if one was entered.
    #[doc(hidden)]
    pub fn entered(device: Device) -> Option<Self> {
        let handle = (shared().stream)(device);
        (handle != UNSET).then(|| Self(handle.expose_provenance()))
    }

    /// Makes later work on this stream wait for the work that is queued on `earlier` now.
    ///
    /// Only CUDA streams can be ordered, through the driver that their framework has loaded.
    pub fn wait_for(self, earlier: Self, device: Device) -> Result<()> {
        if self == earlier || !device.has_streams() {
            Ok(())
        } else {
            super::cuda::order(device, earlier, self)
        }
    }

    /// Makes this the thread's stream on `device` until the guard is dropped.
    pub fn enter(self, device: Device) -> StreamGuard {
        let before = (shared().swap_stream)(device, self.as_raw());
        StreamGuard { device, before, same_thread: PhantomData }
    }
}

/// Restores the thread's earlier stream when it is dropped; see [`Stream::enter`].
#[must_use = "the stream is current only while the guard lives"]
pub struct StreamGuard {
    device: Device,
    before: *mut c_void,
    same_thread: PhantomData<*mut ()>,
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        (shared().swap_stream)(self.device, self.before);
    }
}
