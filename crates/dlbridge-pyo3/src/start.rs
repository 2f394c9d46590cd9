//! What the process's first copy of dlbridge does for all: the core's hooks, exit and fork.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dlbridge_abi::call::ByteArray;
use dlbridge_core::internal::{HostHooks, at_fork, catch_panic};
use dlbridge_core::{Error, Result, Value};
use pyo3::Borrowed;
use pyo3::prelude::*;

use crate::call::py_func;
use crate::convert::read_object;
use crate::cpython::optional_attribute;
use crate::error::OrError;
use crate::runtime::runtime;
use crate::runtime::{close_gate, is_python_thread, reset_after_fork, with_python};
use crate::wrapper;

static HOST: HostHooks = HostHooks {
    size: size_of::<HostHooks>(),
    check_interrupt,
    free_wrapper: wrapper::free_parked,
    attribute,
    call_by_token: py_func::call_by_token,
    scalar_type: crate::classes::dtype_and_device::scalar_type,
    check_stack,
};

pub(crate) fn install(py: Python<'_>) -> Result<()> {
    HOST.install();
    at_fork(None, None, Some(reset_after_fork));
    let hook = ExitHook { has_run: AtomicBool::new(false) };
    py.import("atexit")
        .and_then(|atexit| atexit.call_method1("register", (hook,)))
        .or_error(py)
        .map(drop)
}

/// Closes the gate when `atexit` lets go of it, which is after every handler has run.
///
/// Users' handlers can therefore still use callbacks, whenever they were registered.
#[pyclass(frozen, module = "dlbridge")]
struct ExitHook {
    /// `multiprocessing` discards the handlers of a forked child without running them.
    has_run: AtomicBool,
}

#[pymethods]
impl ExitHook {
    fn __call__(&self) {
        self.has_run.store(true, Ordering::Relaxed);
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        if *self.has_run.get_mut() {
            runtime().mark_closed();
            // SAFETY: Python drops its objects with the GIL.
            close_gate(unsafe { Python::assume_attached() });
        }
    }
}

extern "C" fn check_stack() -> Option<Error> {
    crate::runtime::check_stack().err()
}

extern "C" fn check_interrupt() -> Option<Error> {
    /// Taking the GIL can cost a whole switch interval, so it is not done on every check.
    const INTERVAL: Duration = Duration::from_millis(20);
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });

    let now = Instant::now();
    if !is_python_thread() || LAST.get().is_some_and(|last| now - last < INTERVAL) {
        return None;
    }
    LAST.set(Some(now));
    catch_panic(|| with_python(|py| py.check_signals().or_error(py))).err()
}

unsafe extern "C" fn attribute(
    object: *mut c_void,
    name: ByteArray,
    value: &mut Value,
    found: &mut bool,
) -> Option<Error> {
    let read = |py: Python<'_>| {
        // SAFETY: the core passes a live object and the bytes of a `str`.
        let (object, name) = unsafe {
            (
                Borrowed::from_ptr(py, object.cast()),
                std::slice::from_raw_parts(name.data, name.size),
            )
        };
        if let Some(attribute) = optional_attribute(&object, str::from_utf8(name)?)? {
            *value = read_object(&attribute, "an attribute")?;
            *found = true;
        }
        Ok(())
    };
    catch_panic(|| with_python(read)).err()
}
