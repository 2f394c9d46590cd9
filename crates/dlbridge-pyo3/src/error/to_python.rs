//! Errors as exceptions.

use dlbridge_core::{Error, Result, Status};
use pyo3::exceptions::{self as builtin, PyBaseException};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use super::{LOGGED_ATTRIBUTE, REGISTRY, STATUS_ATTRIBUTE, original, status_of};
use crate::TypeObj;
use crate::cpython::{
    OrError, class_of, optional_attribute, restore_exception, set_exception, set_memory_error,
};
use crate::runtime::{init, runtime};

fn class_for<'py>(py: Python<'py>, error: &Error) -> Result<Option<TypeObj<'py>>> {
    let found = match error.kind() {
        "PanicError" => Some(init(py).and_then(|()| runtime().get(py, "PanicError"))?),
        // This is a daemon thread that is about to be stopped anyway. `SystemExit` ends it without
        // printing a traceback.
        _ if error.is_shutdown() && runtime().was_closed_by_another_thread() => {
            return Ok(Some(py.get_type::<builtin::PySystemExit>()));
        }
        _ if error.is_shutdown() => None,
        kind => match optional_attribute(py.import("builtins").or_error(py)?.as_any(), kind)? {
            Some(builtin) => Some(builtin),
            None => Some(
                init(py)
                    .and_then(|()| runtime().get(py, REGISTRY))?
                    .call_method1("get", (kind,))
                    .or_error(py)?,
            ),
        },
    };
    let class = found.and_then(|found| found.cast_into::<PyType>().ok());
    Ok(class
        .filter(|class| class.is_subclass_of::<PyBaseException>().or_error(py).unwrap_or(false)))
}

/// The exception for `error`: the original if it came from one, else the builtin that fits.
pub(crate) fn to_exception<'py>(
    py: Python<'py>,
    error: &Error,
) -> Result<Bound<'py, PyBaseException>> {
    let exception = match error.payload().and_then(|payload| original(py, payload)) {
        Some(original) => original,
        None => {
            let make = |class: TypeObj<'py>, text: &str| {
                class.call1((PyString::new(py, text),)).or_error(py)
            };
            // Some builtins, such as `UnicodeDecodeError`, cannot be made from a message.
            let fitting = class_for(py, error)?.and_then(|class| make(class, error.message()).ok());
            let fallback = || make(py.get_type::<builtin::PyRuntimeError>(), &error.to_string());
            fitting.map_or_else(fallback, Ok)?.cast_into().or_error(py)?
        }
    };
    if let Some(cause) = error.cause() {
        exception.setattr("__cause__", to_exception(py, cause)?).or_error(py)?;
    }
    if error.has_been_logged() {
        // An exception that takes no attributes is merely logged twice.
        let _ = exception.setattr(LOGGED_ATTRIBUTE, true).or_error(py);
    }
    // If the error's status is unknown, the exception keeps the status of its class.
    if error.status() != Status::Unknown && status_of(&exception) != error.status() {
        exception.setattr(STATUS_ATTRIBUTE, error.status() as i32).or_error(py)?;
    }
    Ok(exception)
}

/// The class for a `ValueError` or `TypeError` that has nothing but a message. These are the
/// commonest errors, and can be raised without [`to_exception`].
#[inline]
fn plain_class<'py>(py: Python<'py>, error: &Error) -> Option<TypeObj<'py>> {
    let is_plain = error.payload().is_none()
        && error.cause().is_none()
        && error.status() == Status::InvalidArgument
        && !error.has_been_logged();
    match error.kind() {
        "ValueError" if is_plain => Some(py.get_type::<builtin::PyValueError>()),
        "TypeError" if is_plain => Some(py.get_type::<builtin::PyTypeError>()),
        _ => None,
    }
}

/// Raises `error` in Python.
#[cold]
pub(super) fn raise(py: Python<'_>, error: Error) {
    if let Some(class) = plain_class(py, &error) {
        return set_exception(&class, &PyString::new(py, error.message()));
    }
    // If the exception cannot be made, the reason for that is raised instead.
    let (exception, error) = match to_exception(py, &error) {
        Ok(exception) => (Some(exception), error),
        Err(failure) => (failure.payload().and_then(|payload| original(py, payload)), failure),
    };
    let is_original = error.payload().is_some();
    // Releasing the error can run Python, which must not find an exception pending.
    drop(error);
    match exception {
        Some(exception) if is_original => restore_exception(exception),
        Some(exception) => set_exception(&class_of(&exception), &exception),
        None => set_memory_error(py),
    }
}
