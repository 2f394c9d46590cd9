//! Errors as exceptions.

use dlbridge_core::for_python::{Reason, memory};
use dlbridge_core::{Error, Result, Status};
use pyo3::exceptions::{self as builtin, PyBaseException};
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{
    Fallback, LOGGED_ATTRIBUTE, REGISTRY, STATUS_ATTRIBUTE, check_postponed, declared,
    exception_in, frames, status_of,
};
use crate::cpython::{
    OrError, PlainException, class_of, new_str, optional_attribute, restore_exception,
    set_exception, set_memory_error,
};
use crate::runtime::{init, runtime};
use crate::{Obj, TensorClass, TypeObj};

/// The class of this name that was given to `dlbridge.register_error`.
fn registered<'py>(py: Python<'py>, kind: &str) -> Result<Option<Obj<'py>>> {
    init(py)?;
    let class = runtime().get(py, REGISTRY)?.call_method1("get", (kind,)).or_error(py)?;
    Ok(Some(class).filter(|class| !class.is_none()))
}

pub(super) fn class_for<'py>(py: Python<'py>, error: &Error) -> Result<Option<TypeObj<'py>>> {
    if let Some(info) = error.declared_class() {
        return declared::nearest_class(py, info).map(Some);
    }
    let found = match error.kind() {
        "PanicError" => {
            let may_be_users = error.explanation().reason == Reason::OTHER;
            let users = registered(py, "PanicError")?.filter(|_| may_be_users);
            Some(users.map_or_else(|| runtime().get(py, "PanicError"), Ok)?)
        }
        // This is a daemon thread that is about to be stopped anyway. `SystemExit` ends it without
        // printing a traceback.
        _ if error.is_shutdown() && runtime().was_closed_by_another_thread() => {
            return Ok(Some(py.get_type::<builtin::PySystemExit>()));
        }
        _ if error.is_shutdown() => None,
        kind => match optional_attribute(py.import("builtins").or_error(py)?.as_any(), kind)? {
            Some(builtin) => Some(builtin),
            None => registered(py, kind)?,
        },
    };
    let class = found.and_then(|found| found.cast_into::<PyType>().ok());
    Ok(class
        .filter(|class| class.is_subclass_of::<PyBaseException>().or_error(py).unwrap_or(false)))
}

/// The exception for `error`: the original if it came from one, else of the class that fits.
pub(crate) fn to_exception<'py>(
    py: Python<'py>,
    error: &Error,
) -> Result<Bound<'py, PyBaseException>> {
    with_causes(py, error, None)
}

fn with_causes<'py>(
    py: Python<'py>,
    error: &Error,
    tensors: TensorClass<'_, 'py>,
) -> Result<Bound<'py, PyBaseException>> {
    let outermost = without_cause(py, error, tensors)?;
    let mut effect = outermost.clone();
    for cause in error.chain().skip(1) {
        let cause = without_cause(py, cause, tensors)?;
        effect.setattr("__cause__", &cause).or_error(py)?;
        effect = cause;
    }
    Ok(outermost)
}

fn new_exception<'py>(py: Python<'py>, error: &Error) -> Result<Bound<'py, PyBaseException>> {
    let make = |class: TypeObj<'py>, text: &str| {
        class.call1((new_str(py, text.as_bytes())?,)).or_error(py)
    };
    let fallback = || {
        memory::make_room_for::<[u8; 2]>(error.message().len())?;
        make(py.get_type::<builtin::PyRuntimeError>(), &error.to_string())
    };
    // Some builtins, such as `UnicodeDecodeError`, cannot be made from a message.
    let fitting = class_for(py, error)?.map(|class| make(class, error.message()).unless_failed(py));
    let exception = fitting.transpose()?.flatten().map_or_else(fallback, Ok)?;
    if !error.traceback().is_empty() {
        frames::attach(&exception, error.traceback()).unless_failed(py)?;
    }
    exception.cast_into().or_error(py)
}

fn without_cause<'py>(
    py: Python<'py>,
    error: &Error,
    tensors: TensorClass<'_, 'py>,
) -> Result<Bound<'py, PyBaseException>> {
    let exception = exception_in(py, error).map_or_else(|| new_exception(py, error), Ok)?;
    declared::set_fields(&exception, error, tensors)?;
    if error.has_been_logged() {
        // An exception that takes no attributes is merely logged twice.
        exception.setattr(LOGGED_ATTRIBUTE, true).or_error(py).unless_failed(py)?;
    }
    // If the error's status is unknown, the exception keeps the status of its class.
    if error.status() != Status::Unknown && status_of(&exception) != error.status() {
        exception.setattr(STATUS_ATTRIBUTE, error.status() as i32).or_error(py)?;
    }
    Ok(exception)
}

/// Raises a `ValueError` or `TypeError` that has nothing but a message. These are the commonest
/// errors, and need no [`to_exception`]. `None` for any other.
#[inline]
fn raise_plain(py: Python<'_>, error: &Error) -> Option<Result<()>> {
    let is_plain = error.payload().is_none()
        && error.stated_cause().is_none()
        && error.declaration().is_none()
        && error.status() == Status::InvalidArgument
        && !error.has_been_logged();
    let (message, "") = is_plain.then(|| error.message_and_traceback())? else { return None };
    let class = match error.kind() {
        "ValueError" => PlainException::Value,
        "TypeError" => PlainException::Type,
        _ => return None,
    };
    Some(new_str(py, message.as_bytes()).and_then(|message| class.raise(message)))
}

/// Raises `error` in Python. The tensors among its fields come out as `tensors`.
#[cold]
pub(super) fn raise<'py>(py: Python<'py>, error: Error, tensors: TensorClass<'_, 'py>) {
    let error = check_postponed().err().unwrap_or(error);
    if let Some(outcome) = raise_plain(py, &error) {
        return outcome.unwrap_or_else(|_| set_memory_error(py));
    }
    // If the exception cannot be made, the reason for that is raised instead.
    let (exception, error) = match with_causes(py, &error, tensors) {
        Ok(exception) => (Some(exception), error),
        Err(failure) => (exception_in(py, &failure), failure),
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
