//! Orders CUDA streams with the driver, which is looked up, never linked or loaded.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use crate::sys::library::SharedLibrary;
use crate::tensor::view::place::{Cuda, Place};
use crate::{Device, Stream};

type Handle = *mut c_void;

/// An error is the reason alone. The caller says what could not be done.
type Result<T = ()> = std::result::Result<T, String>;

const FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
const EVENT_DISABLE_TIMING: c_uint = 2;

macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "system" fn($($type),*) -> c_int;
        let name = stringify!($name);
        // SAFETY: the types are those in `cuda.h`, a `Stream` is valid by its constructor's
        // contract, and the other handles have just come from the driver.
        match unsafe { $driver.library.symbol::<Function>(name).map(|f| f($($argument),*)) } {
            Some(0) => Ok(()),
            Some(code) => Err(format!("{name} failed with code {code}")),
            None => Err(format!("the driver lacks {name}")),
        }
    }};
}

/// The driver of one GPU.
pub(super) struct Driver {
    library: SharedLibrary,
    device: Device,
}

impl Driver {
    /// `None` unless `device` is NVIDIA's and a framework has loaded the driver.
    pub fn of(device: Device) -> Option<Self> {
        let library = SharedLibrary::find_file(FILE.as_ref(), false);
        Some(Self { library: library.filter(|_| Cuda::accepts(device))?, device })
    }

    /// Makes later work on `later` wait for what is queued on `earlier`.
    pub fn order(&self, earlier: Stream, later: Stream) -> Result {
        self.in_context(|| {
            let earlier = self.covering(earlier);
            if earlier == later {
                return Ok(());
            }
            let (earlier, later, mut event) = (earlier.as_raw(), later.as_raw(), ptr::null_mut());
            call!(self.cuEventCreate(&raw mut event => *mut Handle, EVENT_DISABLE_TIMING => c_uint))?;
            let waited = call!(self.cuEventRecord(event => Handle, earlier => Handle)).and_then(
                |()| call!(self.cuStreamWaitEvent(later => Handle, event => Handle, 0 => c_uint)),
            );
            waited.and(call!(self.cuEventDestroy_v2(event => Handle)))
        })
    }

    /// Blocks until what is queued on `stream` is done.
    pub fn synchronize(&self, stream: Stream) -> Result {
        self.in_context(|| {
            let stream = self.covering(stream).as_raw();
            call!(self.cuStreamSynchronize(stream => Handle))
        })
    }

    /// A stream whose next work follows all that was queued under the name `stream`.
    ///
    /// The per-thread stream may have been another thread's, which this one cannot name. But the
    /// default stream waits for those of all threads. It must not be used during a graph's
    /// capture, which in any case can only depend on what this thread has captured.
    fn covering(&self, stream: Stream) -> Stream {
        if stream == Stream::PER_THREAD && !self.is_capturing(stream) {
            Stream::DEFAULT
        } else {
            stream
        }
    }

    fn is_capturing(&self, stream: Stream) -> bool {
        let (stream, mut status) = (stream.as_raw(), 0);
        let asked =
            call!(self.cuStreamIsCapturing(stream => Handle, &raw mut status => *mut c_int));
        asked.is_ok() && status != 0
    }

    /// Runs `body` with the GPU's primary context current, which is the one that frameworks use.
    fn in_context(&self, body: impl FnOnce() -> Result) -> Result {
        let (index, mut gpu, mut context) = (self.device.index(), 0, ptr::null_mut());
        call!(self.cuDeviceGet(&raw mut gpu => *mut c_int, index => c_int))?;
        call!(self.cuDevicePrimaryCtxRetain(&raw mut context => *mut Handle, gpu => c_int))?;
        let outcome = call!(self.cuCtxPushCurrent_v2(context => Handle)).and_then(|()| {
            body().and(call!(self.cuCtxPopCurrent_v2(&raw mut context => *mut Handle)))
        });
        outcome.and(call!(self.cuDevicePrimaryCtxRelease_v2(gpu => c_int)))
    }
}
