//! Lets a long native call notice Ctrl-C.

use std::cell::Cell;
use std::time::{Duration, Instant};

use dlbridge_core::for_python::catch_panic;
use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyFunction;

use crate::Obj;
use crate::cpython::{AsException, OrError};
use crate::error::check_postponed;
use crate::runtime::{is_python_thread, with_python};

pub(crate) extern "C" fn check_interrupt() -> Option<Error> {
    /// Taking the GIL can cost a whole switch interval, so it is not done on every check.
    const INTERVAL: Duration = Duration::from_millis(20);
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });

    let now = Instant::now();
    if !is_python_thread() || LAST.get().is_some_and(|last| now - last < INTERVAL) {
        return None;
    }
    LAST.set(Some(now));
    catch_panic(|| with_python(check_signals)).err()
}

#[inline(never)]
fn check_signals(py: Python<'_>) -> Result<()> {
    check_postponed().and_then(|()| py.check_signals().or_error(py))
}

/// Lets Ctrl-C stop a loop of callbacks. A function that is written in Python looks for signals by
/// itself, but one that is written in C may never do so.
#[inline(always)]
pub(super) fn check_before_calling(callable: &Obj<'_>) -> Result<()> {
    if callable.is_exact_instance_of::<PyFunction>() {
        Ok(())
    } else {
        check_signals(callable.py())
    }
}

/// Takes the exception that a foreign function's own check for signals has left pending.
pub(crate) extern "C" fn take_exception() -> Option<Error> {
    let take = |py: Python<'_>| Ok(PyErr::occurred(py).then(|| Error::fetch(py)));
    is_python_thread().then(|| catch_panic(|| with_python(take)).ok()?)?
}
