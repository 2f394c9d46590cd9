//! What the runtime needs from the layers that are built on it, and how this copy starts.

use std::cell::Cell;

use dlbridge_core::for_macros::ClassInfo;
use dlbridge_core::for_python::{Args, catch_panic};
use dlbridge_core::{Error, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use crate::cpython::thread_exit::guard_attached_thread;
use crate::{Obj, TensorClass};

/// This copy of dlbridge, for which `start.rs` implements [`Services`].
pub(crate) enum ThisCopy {}

/// The work that the runtime leaves to higher layers.
///
/// Every copy runs its own `start` and `to_builtins`. The other functions run in the first copy
/// only, and all copies reach them through
/// the methods of the same names on [`Runtime`](super::Runtime).
pub(crate) trait Services {
    const WRAPPER_DEALLOC: pyo3::ffi::destructor;
    /// The `tp_dealloc` of open classes.
    const OPEN_DEALLOC: pyo3::ffi::destructor;

    fn start(py: Python<'_>) -> Result<()>;
    fn to_builtins<'py>(
        py: Python<'py>,
        value: &ValueRef,
        class: TensorClass<'_, 'py>,
    ) -> Result<Obj<'py>>;
    fn wrap<'py>(py: Python<'py>, value: &ValueRef, class: TensorClass<'_, '_>)
    -> Result<Obj<'py>>;
    fn wrap_tensor(py: Python<'_>, tensor: Tensor, is_remembered: bool) -> Result<Obj<'_>>;
    fn instance_class<'py>(
        py: Python<'py>,
        info: &'static ClassInfo,
        module: &str,
    ) -> Result<Obj<'py>>;
    fn run_py_func(
        operation: &Obj<'_>,
        class: TensorClass<'_, '_>,
        args: Args<'_>,
    ) -> Result<Value>;
    fn export_capsule(
        py: Python<'_>,
        tensor: Tensor,
        is_versioned: bool,
        is_copy: bool,
    ) -> Result<Obj<'_>>;
    fn is_released(capsule: &Bound<'_, PyCapsule>) -> bool;
}

static STARTED: PyOnceLock<()> = PyOnceLock::new();

/// Starts this copy of dlbridge, if it has not started.
#[inline]
pub(crate) fn init(py: Python<'_>) -> Result<()> {
    // This may be a plain `#[pyfunction]`, which has passed none of our trampolines.
    guard_attached_thread();
    if STARTED.get(py).is_some() { Ok(()) } else { start_once(py) }
}

#[cold]
fn start_once(py: Python<'_>) -> Result<()> {
    thread_local!(static IS_STARTING: Cell<bool> = const { Cell::new(false) });
    // Starting runs Python, which may run a destructor or a signal handler that calls dlbridge.
    // That call would deadlock on `STARTED`, which this thread is still initialising.
    if IS_STARTING.replace(true) {
        return Err(Error::runtime_error("dlbridge was called while it was starting"));
    }
    let started = catch_panic(|| STARTED.get_or_try_init(py, || ThisCopy::start(py)).copied());
    IS_STARTING.set(false);
    started
}
