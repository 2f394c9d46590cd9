//! Exceptions as errors, and errors as exceptions.

mod exception;
mod from_python;
mod status;
mod to_python;

use dlbridge_core::Error;
use dlbridge_core::for_python::{Object, Unpacked};
use pyo3::exceptions::{self as builtin, PyBaseException};
use pyo3::prelude::*;

pub use self::exception::Exception;
pub(crate) use self::exception::adopt_error;
pub(crate) use self::status::{STATUS_ATTRIBUTE, status_of};
pub(crate) use self::to_python::to_exception;
use crate::cpython::{AsException, host_object, optional_attribute};

/// Marks an exception that has been logged, so that an outer `py_func` does not log it again.
const LOGGED_ATTRIBUTE: &str = "__dlbridge_logged__";

/// The shared dict of users' exception classes, by name.
pub(crate) const REGISTRY: &str = "errors";

impl AsException for Error {
    #[inline]
    fn fetch(py: Python<'_>) -> Self {
        from_python::fetch(py)
    }

    #[inline]
    fn raise(self, py: Python<'_>) {
        to_python::raise(py, self);
    }
}

/// The exception that `payload` wraps.
fn original<'py>(py: Python<'py>, payload: &Object) -> Option<Bound<'py, PyBaseException>> {
    payload.with_value(|value| match value.unpack() {
        Unpacked::Opaque(object) => host_object(py, object).cast_into().ok(),
        _ => None,
    })
}

/// Whether a fallback may ignore `error`. It must not ignore `KeyboardInterrupt`, or any other
/// exception that does not derive from `Exception`.
pub(crate) fn is_ordinary(py: Python<'_>, error: &Error) -> bool {
    let original = error.payload().and_then(|payload| original(py, payload));
    original.is_none_or(|exception| exception.is_instance_of::<builtin::PyException>())
}

pub(crate) fn was_logged(py: Python<'_>, error: &Error) -> bool {
    let original = error.payload().and_then(|payload| original(py, payload));
    original.is_some_and(|exception| {
        matches!(optional_attribute(&exception, LOGGED_ATTRIBUTE), Ok(Some(_)))
    })
}
