//! Keeps threads away from Python once it exits, and resets that state in the child of a fork.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dlbridge_core::Result;
use dlbridge_core::for_python::at_fork;
use pyo3::prelude::*;

use super::{gate_shards, release};
use crate::cpython::OrError;
use crate::runtime::{runtime, with_python_even_at_exit, without_gil};

pub(crate) fn watch_exit_and_fork(py: Python<'_>) -> Result<()> {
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
            // Python drops its objects with the GIL, so this cannot be refused.
            let _ = with_python_even_at_exit(close_gate);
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

extern "C" fn reset_after_fork() {
    gate_shards::reset_after_fork();
    release::reset_after_fork();
}
