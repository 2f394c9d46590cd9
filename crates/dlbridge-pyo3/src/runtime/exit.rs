//! Keeps threads away from Python once it exits, and resets that state in the child of a fork.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dlbridge_core::for_python::at_fork;
use dlbridge_core::{Error, Result};
use pyo3::prelude::*;

use super::{gate_shards, release};
use crate::cpython::{OrError, thread_exit};
use crate::runtime::{runtime, with_python_even_at_exit, without_gil};

pub(crate) fn watch_fork() {
    at_fork(None, None, Some(reset_after_fork));
}

pub(crate) fn watch_exit(py: Python<'_>) -> Result<()> {
    after_exit_handlers(py, close_gate)
}

/// Runs `action` when Python exits, after every handler of `atexit`.
pub(crate) fn after_exit_handlers(py: Python<'_>, action: fn(Python<'_>)) -> Result<()> {
    let hook = ExitHook { action, has_run: AtomicBool::new(false) };
    py.import("atexit")
        .and_then(|atexit| atexit.call_method1("register", (hook,)))
        .or_error(py)
        .map(drop)
}

/// Acts when `atexit` lets go of it, which is after every handler has run.
///
/// Users' handlers can therefore still use callbacks, whenever they were registered.
#[pyclass(frozen, module = "dlbridge")]
struct ExitHook {
    action: fn(Python<'_>),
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
        // A hook that another handler has registered is not run, but finds the exit under way.
        if *self.has_run.get_mut() || runtime().is_closed() {
            runtime().mark_closed();
            // Python drops its objects with the GIL, so this cannot be refused.
            let _ = with_python_even_at_exit(self.action);
        }
    }
}

/// Refuses all later callbacks, and lets those in flight finish.
fn close_gate(py: Python<'_>) {
    /// How long the exit waits. There is a limit because a callback may never return.
    const PATIENCE: Duration = Duration::from_secs(3);
    let start = Instant::now();
    let pause = || {
        std::thread::sleep(Duration::from_micros(200));
        start.elapsed() < PATIENCE
    };
    without_gil(py, || gate_shards::close(pause));
}

pub(crate) extern "C" fn is_exiting() -> bool {
    runtime().is_closed()
}

/// Another library's function may be a Python callback, which takes the GIL without our gate.
pub(crate) extern "C" fn before_foreign_call() -> Option<Error> {
    thread_exit::guard_thread();
    runtime().was_closed_by_another_thread().then(Error::shutdown)
}

extern "C" fn reset_after_fork() {
    thread_exit::forget_latest_thread();
    gate_shards::reset_after_fork();
    release::reset_after_fork();
}
