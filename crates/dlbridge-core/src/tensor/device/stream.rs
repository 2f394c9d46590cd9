//! Each thread's current stream on each device.
//!
//! Once `libtvm_ffi` is in the process, its current streams and ours are kept in step.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use super::cuda::Driver;
use super::entered::{Entered, Setting, devices_with_streams};
use crate::process::shared::shared;
use crate::tvm::Api;
use crate::{Device, Error, Result, Value};

/// Stands for "none was set", since null is the default stream.
const UNSET: *mut c_void = ptr::without_provenance_mut(usize::MAX);

struct CurrentStream {
    device: Device,
    stream: *mut c_void,
    /// This stream has been passed to `libtvm_ffi`. From then on that library's answer is
    /// preferred, since foreign code may have changed it.
    is_mirrored: bool,
}

thread_local! {
    static CURRENT: RefCell<Vec<CurrentStream>> = const { RefCell::new(Vec::new()) };
}

pub(crate) extern "C" fn current(device: Device) -> *mut c_void {
    let tvm = Api::for_streams_of(device);
    let find = |streams: &RefCell<Vec<CurrentStream>>| {
        let mut streams = streams.borrow_mut();
        let entry = streams.iter_mut().find(|entry| entry.device == device)?;
        if let Some(tvm) = tvm.filter(|_| !entry.is_mirrored && entry.stream != UNSET) {
            tvm.set_stream(device, entry.stream);
            entry.is_mirrored = true;
        }
        Some(entry.stream)
    };
    let ours = CURRENT.try_with(find).ok().flatten().unwrap_or(UNSET);
    // `libtvm_ffi` answers null both for the default stream and when none was set. Its null counts
    // as the default stream only if we have set a stream too.
    tvm.map(|tvm| tvm.stream(device)).filter(|it| !it.is_null() || ours != UNSET).unwrap_or(ours)
}

pub(crate) extern "C" fn swap(device: Device, stream: *mut c_void) -> *mut c_void {
    let entry =
        CurrentStream { device, stream, is_mirrored: Api::for_streams_of(device).is_some() };
    let replace = |streams: &RefCell<Vec<CurrentStream>>| {
        let mut streams = streams.borrow_mut();
        let place = streams.iter().position(|entry| entry.device == device);
        let before = place.map(|place| streams.swap_remove(place).stream);
        streams.push(entry);
        before
    };
    CURRENT.try_with(replace).ok().flatten().unwrap_or(UNSET)
}

pub(super) fn mirror(device: Device, stream: Stream) {
    Api::for_streams_of(device).inspect(|tvm| tvm.set_stream(device, stream.as_raw()));
}

/// A device's work queue, such as a `cudaStream_t`.
///
/// ```
/// use dlbridge::{Device, Stream};
///
/// // Outside a call, and unless another has been entered, work goes on the default stream.
/// let stream = Stream::current(Device::cuda(0));
/// assert!(stream == Stream::DEFAULT && stream.as_raw().is_null());
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(usize);

impl Stream {
    /// The default stream, whose handle is null.
    pub const DEFAULT: Self = Self(0);

    /// CUDA's handle for a stream of which each thread has its own.
    pub(super) const PER_THREAD: Self = Self(2);

    /// The stream with this handle.
    ///
    /// # Safety
    /// `handle` must be a stream that stays valid while it is in use, since frameworks and the
    /// driver will dereference it.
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
        if !device.has_streams() || (self == earlier && self != Self::PER_THREAD) {
            return Ok(());
        }
        let ordered = match Driver::of(device) {
            Some(driver) => driver.order(earlier, self),
            None if self == earlier => Ok(()),
            None => Err("that takes the CUDA driver; use one stream".into()),
        };
        ordered.map_err(|why| {
            let streams = format!("{:p} wait for stream {:p}", self.as_raw(), earlier.as_raw());
            Error::new("BufferError", format!("cannot make stream {streams} on {device}: {why}"))
        })
    }

    /// Blocks until the work that is queued on this stream is done.
    ///
    /// Without the CUDA driver this is only [`Stream::wait_for`] on the default stream.
    #[doc(hidden)]
    pub fn synchronize(self, device: Device) -> Result<()> {
        let Some(driver) = device.has_streams().then(|| Driver::of(device)).flatten() else {
            return Self::DEFAULT.wait_for(self, device);
        };
        driver.synchronize(self).map_err(|why| {
            let stream = self.as_raw();
            Error::new(
                "BufferError",
                format!("cannot wait for stream {stream:p} on {device}: {why}"),
            )
        })
    }

    /// Makes this the thread's stream on `device` until the guard is dropped.
    ///
    /// A GPU and its managed memory have one current stream.
    pub fn enter(self, device: Device) -> StreamGuard {
        let enter =
            |device| Entered::new(Setting::Stream { device, ours: self.as_raw(), theirs: self });
        let _entered = [Some(device), device.stream_twin()].map(|device| device.map(enter));
        StreamGuard { _entered, same_thread: PhantomData }
    }
}

/// Restores the thread's earlier stream when it is dropped; see [`Stream::enter`].
#[must_use = "the stream is current only while the guard lives"]
#[derive(Debug)]
pub struct StreamGuard {
    /// One for each name of the device, since `libtvm_ffi` keeps a stream under each.
    _entered: [Option<Entered>; 2],
    same_thread: PhantomData<*mut ()>,
}

/// The current streams of a call, for another thread that goes on with it. They are kept as a value,
/// so that any copy of dlbridge can read them.
#[repr(transparent)]
pub(crate) struct CallStreams(Value);

impl CallStreams {
    pub fn current() -> Result<Self> {
        let with_stream = |device| (device, Stream::current(device).0);
        let streams: Vec<_> = devices_with_streams().into_iter().map(with_stream).collect();
        if streams.is_empty() { Ok(Self(Value::NONE)) } else { Value::new(streams).map(Self) }
    }

    pub fn enter(&self) -> Result<Vec<StreamGuard>> {
        if self.0.is_none() {
            return Ok(Vec::new());
        }
        let streams: Vec<(Device, usize)> = self.0.get()?;
        Ok(streams.into_iter().map(|(device, handle)| Stream(handle).enter(device)).collect())
    }
}

/// A tensor's visit to another stream than its own. When the visit ends, its own stream waits for
/// the other, so that whoever uses the tensor there sees what was written meanwhile.
pub struct StreamVisit {
    device: Device,
    own: Stream,
    visited: Stream,
}

impl StreamVisit {
    /// `None` if it is the same stream.
    pub fn new(device: Device, own: Stream, visited: Stream) -> Option<Self> {
        (own != visited).then(|| Self { device, own, visited })
    }
}

impl Drop for StreamVisit {
    fn drop(&mut self) {
        // It fails without the CUDA driver, where a producer has ordered the streams on the way in.
        // The call has taken effect by now, so it must not be reported as failed.
        let _ = self.own.wait_for(self.visited, self.device);
    }
}
