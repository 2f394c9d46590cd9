//! Exceptions as errors, and errors as exceptions.

mod declared;
mod exception;
mod fallback;
mod frames;
mod from_python;
mod inspect;
mod status;
mod to_python;

use dlbridge_core::Error;
use dlbridge_core::for_python::{Object, Unpacked};
use pyo3::PyTypeInfo;
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;

pub(crate) use self::declared::{declared_classes, key_of, python_base, with_fields_in};
pub(crate) use self::exception::adopt_error;
pub use self::exception::{Exception, OrRaise};
pub(crate) use self::fallback::{Fallback, check_postponed, is_ordinary, is_refusal};
pub(crate) use self::from_python::error_of;
pub(crate) use self::inspect::EXCEPTION_HOOKS;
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
        to_python::raise(py, self, None);
    }
}

/// The exception that `payload` wraps.
fn original<'py>(py: Python<'py>, payload: &Object) -> Option<Bound<'py, PyBaseException>> {
    payload.with_value(|value| match value.unpack() {
        Unpacked::Opaque(object) => host_object(py, object).cast_into().ok(),
        _ => None,
    })
}

/// The exception that `error` came from.
fn exception_in<'py>(py: Python<'py>, error: &Error) -> Option<Bound<'py, PyBaseException>> {
    original(py, error.payload()?)
}

/// Whether `error` is exactly Python's builtin exception `T`, whose name is `kind`. The kind alone
/// does not tell, since a user's class may have any name.
pub(crate) fn is_builtin<T: PyTypeInfo>(py: Python<'_>, error: &Error, kind: &str) -> bool {
    error.kind() == kind
        && error.declaration().is_none()
        && exception_in(py, error).is_none_or(|it| it.is_exact_instance_of::<T>())
}

pub(crate) fn was_logged(py: Python<'_>, error: &Error) -> bool {
    let mark = |exception: Bound<'_, _>| {
        optional_attribute(exception.as_any(), LOGGED_ATTRIBUTE).ok_for_now(py).flatten().is_some()
    };
    exception_in(py, error).is_some_and(mark)
}
