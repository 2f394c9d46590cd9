//! Orders two CUDA streams with an event. The driver is looked up, never linked or loaded.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use crate::sys::library::SharedLibrary;
use crate::tensor::view::place::{Cuda, Place};
use crate::{Device, Error, Result, Stream};

type Handle = *mut c_void;

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
const EVENT_DISABLE_TIMING: c_uint = 2;

/// Makes later work on `later` wait for what is queued on `earlier`.
pub(in crate::tensor) fn order(device: Device, earlier: Stream, later: Stream) -> Result<()> {
    let fail = |why: String| {
        let streams = format!("stream {:p} wait for stream {:p}", later.as_raw(), earlier.as_raw());
        Error::new("BufferError", format!("cannot make {streams} on {device}: {why}"))
    };
    let driver = SharedLibrary::find_file(DRIVER.as_ref(), false)
        .filter(|_| Cuda::accepts(device))
        .ok_or_else(|| fail("that takes the CUDA driver; use one stream".into()))?;

    macro_rules! driver {
        ($name:ident($($argument:expr => $type:ty),*)) => {
            // SAFETY: the types are those in `cuda.h`, a `Stream` is valid by its constructor's
            // contract, and the other handles have just come from the driver.
            match unsafe {
                driver.symbol::<unsafe extern "system" fn($($type),*) -> c_int>(stringify!($name)).map(|f| f($($argument),*))
            } {
                Some(0) => Ok(()),
                Some(code) => Err(fail(format!("{} failed with code {code}", stringify!($name)))),
                None => Err(fail(format!("the driver lacks {}", stringify!($name)))),
            }
        };
    }

    let (mut gpu, mut context, mut event) = (0, ptr::null_mut(), ptr::null_mut());
    driver!(cuDeviceGet(&raw mut gpu => *mut c_int, device.index() => c_int))?;
    driver!(cuDevicePrimaryCtxRetain(&raw mut context => *mut Handle, gpu => c_int))?;
    let ordered = driver!(cuCtxPushCurrent_v2(context => Handle)).and_then(|()| {
        let created = driver!(cuEventCreate(&raw mut event => *mut Handle, EVENT_DISABLE_TIMING => c_uint));
        let ordered = created.and_then(|()| {
            let waited = driver!(cuEventRecord(event => Handle, earlier.as_raw() => Handle))
                .and_then(|()| driver!(cuStreamWaitEvent(later.as_raw() => Handle, event => Handle, 0 => c_uint)));
            waited.and(driver!(cuEventDestroy_v2(event => Handle)))
        });
        ordered.and(driver!(cuCtxPopCurrent_v2(&raw mut context => *mut Handle)))
    });
    ordered.and(driver!(cuDevicePrimaryCtxRelease_v2(gpu => c_int)))
}
