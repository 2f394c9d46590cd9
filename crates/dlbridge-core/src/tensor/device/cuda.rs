//! Orders CUDA streams and chooses the current GPU with the driver, which is looked up, never linked or loaded.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::entered::{Entered, Setting};
use crate::sys::library::{SharedLibrary, Watch};
use crate::tensor::view::place::{Cuda, Place};
use crate::{Device, Error, Stream};

type Handle = *mut c_void;

/// An error is the reason alone. The caller says what could not be done.
type Result<T = ()> = std::result::Result<T, String>;

const FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
const EVENT_DISABLE_TIMING: c_uint = 2;

macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "system" fn($($type),*) -> c_int;
        static FOUND: OnceLock<Function> = OnceLock::new();
        let name = stringify!($name);
        // SAFETY: the types are those in `cuda.h`, a `Stream` is valid by its constructor's
        // contract, and the other handles have just come from the driver.
        let code = unsafe {
            let find = || $driver.library.symbol(name).map(|found| FOUND.get_or_init(|| found));
            FOUND.get().or_else(find).map(|function| function($($argument),*))
        };
        match code {
            Some(0) => Ok(()),
            Some(code) => Err(format!("{name} failed with code {code}")),
            None => Err(format!("the driver lacks {name}")),
        }
    }};
}

/// The driver of one GPU.
#[derive(Clone, Copy)]
pub(super) struct Driver {
    library: &'static SharedLibrary,
    device: Device,
}

impl Driver {
    /// `None` unless `device` is NVIDIA's and a framework has loaded the driver.
    pub fn of(device: Device) -> Option<Self> {
        static LIBRARY: OnceLock<SharedLibrary> = OnceLock::new();
        static WATCH: Watch = Watch::new();
        let find = || {
            let found = WATCH.search(|| SharedLibrary::find_file(FILE.as_ref(), false))?;
            Some(LIBRARY.get_or_init(|| found))
        };
        let library = Cuda::accepts(device).then(|| LIBRARY.get().or_else(find))??;
        Some(Self { library, device })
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

    /// Runs `body` with the GPU's primary context current.
    fn in_context(&self, body: impl FnOnce() -> Result) -> Result {
        let primary = Primary::retain(*self, self.gpu()?)?;
        let mut context = primary.context.handle;
        call!(self.cuCtxPushCurrent_v2(context => Handle))?;
        body().and(call!(self.cuCtxPopCurrent_v2(&raw mut context => *mut Handle)))
    }

    /// The driver's handle for the GPU.
    fn gpu(&self) -> Result<c_int> {
        let (index, mut gpu) = (self.device.index(), 0);
        call!(self.cuDeviceGet(&raw mut gpu => *mut c_int, index => c_int)).map(|()| gpu)
    }

    fn current_context(&self) -> Result<Context> {
        let mut handle = ptr::null_mut();
        call!(self.cuCtxGetCurrent(&raw mut handle => *mut Handle))?;
        Ok(Context { driver: *self, handle })
    }

    /// The GPU of the current context. A thread that has not used CUDA has none.
    fn current_gpu(&self, current: Context) -> Option<c_int> {
        let mut gpu = 0;
        let is_known = !current.handle.is_null()
            && call!(self.cuCtxGetDevice(&raw mut gpu => *mut c_int)).is_ok();
        is_known.then_some(gpu)
    }
}

/// A context, or none if the handle is null. The current one's GPU is what CUDA's runtime, and so
/// every framework, calls the current device.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    driver: Driver,
    handle: Handle,
}

impl Context {
    /// Returns the one that was current.
    pub(super) fn make_current(self) -> Result<Self> {
        let (driver, before) = (self.driver, self.driver.current_context()?);
        if before.handle != self.handle {
            call!(driver.cuCtxSetCurrent(self.handle => Handle))?;
        }
        Ok(before)
    }
}

/// A reference to a GPU's primary context, which is the one that frameworks use.
struct Primary {
    context: Context,
    gpu: c_int,
}

impl Primary {
    fn retain(driver: Driver, gpu: c_int) -> Result<Self> {
        let mut handle = ptr::null_mut();
        call!(driver.cuDevicePrimaryCtxRetain(&raw mut handle => *mut Handle, gpu => c_int))?;
        Ok(Self { context: Context { driver, handle }, gpu })
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        let driver = self.context.driver;
        let _ = call!(driver.cuDevicePrimaryCtxRelease_v2(self.gpu => c_int));
    }
}

/// Keeps a GPU current, and restores the thread's earlier one when it is dropped.
pub struct CurrentGpu {
    _entered: Entered,
    /// It is released only once it is no longer current.
    _primary: Option<Primary>,
}

impl CurrentGpu {
    /// Makes the first of `devices` that is NVIDIA's the current GPU.
    ///
    /// There is nothing to do where no kernel could be launched: without a driver that a framework
    /// has started, or on a GPU that the driver does not know.
    pub fn first_of(mut devices: impl Iterator<Item = Device>) -> crate::Result<Option<Self>> {
        let Some(driver) = devices.find_map(Driver::of) else { return Ok(None) };
        let Ok(before) = driver.current_context() else { return Ok(None) };
        let Ok(gpu) = driver.gpu() else { return Ok(None) };
        Self::enter(gpu, before).map(Some).map_err(|why| {
            Error::runtime_error(format!("cannot make {} the current GPU: {why}", driver.device))
        })
    }

    fn enter(gpu: c_int, before: Context) -> Result<Self> {
        // A context of the caller's own on the right GPU stays.
        let is_current = before.driver.current_gpu(before) == Some(gpu);
        let primary = (!is_current).then(|| Primary::retain(before.driver, gpu)).transpose()?;
        let context = match &primary {
            Some(Primary { context, .. }) => context.make_current().map(|_| *context)?,
            None => before,
        };
        let _entered = Entered::applied(Setting::Gpu(context), Setting::Gpu(before));
        Ok(Self { _entered, _primary: primary })
    }
}
