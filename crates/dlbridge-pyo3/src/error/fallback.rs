//! How to go on after an error without losing a Ctrl-C.
//!
//! Python runs signal handlers wherever it runs bytecode, and also in `str`, `repr` and arithmetic
//! on long ints. So almost any error may be a `KeyboardInterrupt`, and code that ignores or rewords
//! one must do so through [`Fallback`].

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};

use dlbridge_core::{Error, Mismatch, Result};
use pyo3::exceptions::{PyException, PyKeyboardInterrupt, PySystemExit};
use pyo3::prelude::*;

use super::exception_in;
use crate::cpython::{AsException, call_soon};
use crate::runtime::with_python_even_at_exit;

/// Whether a fallback may ignore `error`. It must not ignore `KeyboardInterrupt`, or any other
/// exception that does not derive from `Exception`.
pub(crate) fn is_ordinary(py: Python<'_>, error: &Error) -> bool {
    match exception_in(py, error) {
        Some(exception) => exception.is_instance_of::<PyException>(),
        None => error.kind() != "KeyboardInterrupt",
    }
}

/// Like [`is_ordinary`], for a failed conversion.
pub(crate) fn is_refusal(py: Python<'_>, mismatch: &Mismatch) -> bool {
    mismatch.error().is_none_or(|error| is_ordinary(py, error))
}

/// Ways to handle only the [ordinary](is_ordinary) errors of a result.
pub(crate) trait Fallback<T> {
    /// Like `ok`, but any other error is passed on.
    fn unless_failed(self, py: Python<'_>) -> Result<Option<T>>;

    /// Like `map_err`, but any other error is left as it is.
    fn reworded(self, py: Python<'_>, reword: impl FnOnce(Error) -> Error) -> Result<T>;

    /// Like `ok`, for code that cannot fail. What a signal handler raises to stop the program is
    /// raised again as soon as possible.
    fn ok_for_now(self, py: Python<'_>) -> Option<T>;
}

impl<T> Fallback<T> for Result<T> {
    fn unless_failed(self, py: Python<'_>) -> Result<Option<T>> {
        match self {
            Err(error) if is_ordinary(py, &error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn reworded(self, py: Python<'_>, reword: impl FnOnce(Error) -> Error) -> Self {
        self.map_err(|error| if is_ordinary(py, &error) { reword(error) } else { error })
    }

    fn ok_for_now(self, py: Python<'_>) -> Option<T> {
        self.map_err(|error| postpone(py, error)).ok()
    }
}

/// The interrupt that [`Fallback::ok_for_now`] met, and the thread that met it.
static POSTPONED: Mutex<Option<(ThreadId, Error)>> = Mutex::new(None);
static IS_POSTPONED: AtomicBool = AtomicBool::new(false);

#[cold]
fn postpone(py: Python<'_>, error: Error) {
    extern "C" fn raise(_: *mut c_void) -> c_int {
        let raise = |py: Python<'_>| check_postponed().map_err(|error| error.raise(py));
        if matches!(with_python_even_at_exit(raise), Ok(Err(()))) { -1 } else { 0 }
    }
    let stops_program = exception_in(py, &error).is_some_and(|exception| {
        exception.is_instance_of::<PyKeyboardInterrupt>()
            || exception.is_instance_of::<PySystemExit>()
    });
    if stops_program {
        swap_postponed(Some((thread::current().id(), error)));
        call_soon(py, raise);
    }
}

fn swap_postponed(new: Option<(ThreadId, Error)>) -> Option<(ThreadId, Error)> {
    let mut postponed = POSTPONED.lock().unwrap_or_else(PoisonError::into_inner);
    IS_POSTPONED.store(new.is_some(), Ordering::Relaxed);
    std::mem::replace(&mut postponed, new)
}

/// Fails with the interrupt that this thread has postponed, if there is one.
#[inline]
pub(crate) fn check_postponed() -> Result<()> {
    if IS_POSTPONED.load(Ordering::Relaxed) { take_postponed() } else { Ok(()) }
}

#[cold]
fn take_postponed() -> Result<()> {
    match swap_postponed(None) {
        Some((thread, error)) if thread == thread::current().id() => Err(error),
        others => {
            swap_postponed(others);
            Ok(())
        }
    }
}
