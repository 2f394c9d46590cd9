//! Exceptions as errors, and errors as exceptions.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::error::Error as StdError;
use std::ffi::CStr;
use std::fmt;

use dlbridge_core::internal::{Object, Unpacked};
use dlbridge_core::{Error, Result, Status};
use pyo3::exceptions::{self as builtin, PyBaseException};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};
use pyo3::{Borrowed, PyTypeInfo, ffi};

use crate::convert::opaque;
use crate::cpython::{self, optional_attribute, restore_exception};
use crate::runtime::{init, runtime};
use crate::runtime::{is_attached, with_python};
use crate::{Obj, TypeObj};

/// The attribute of an exception or its class that holds a status code other than the usual one.
pub(crate) const STATUS_ATTRIBUTE: &str = "__dlbridge_status__";

/// Marks an exception that has been logged, so that an outer `py_func` does not log it again.
const LOGGED_ATTRIBUTE: &str = "__dlbridge_logged__";

/// The shared dict of users' exception classes, by name.
pub(crate) const REGISTRY: &str = "errors";

/// An error of dlbridge or of PyO3, for `?` in a plain `#[pyfunction]`.
///
/// ```
/// # use dlbridge_core::Tensor;
/// # use dlbridge_pyo3::{Exception, PyTensor};
/// #[pyo3::pyfunction]
/// fn zeros(size: usize) -> Result<PyTensor, Exception> {
///     Ok(Tensor::zeros::<f32>([size])?.into())
/// }
/// ```
#[derive(Debug)]
pub struct Exception(Error);

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(even_at_exit(|py| from_pyerr(py, || error)).unwrap_or_else(|error| error))
    }
}

impl From<Exception> for Error {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        let convert = |py: Python<'_>| {
            raise(py, exception.0);
            Self::fetch(py)
        };
        even_at_exit(convert)
            .unwrap_or_else(|error| builtin::PyRuntimeError::new_err(error.to_string()))
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Exception {}

/// Like `with_python`, but a thread that has the GIL is not refused during the exit.
fn even_at_exit<R>(body: impl FnOnce(Python<'_>) -> R) -> Result<R> {
    if is_attached() {
        // SAFETY: the thread is attached.
        return Ok(body(unsafe { Python::assume_attached() }));
    }
    with_python(|py| Ok(body(py)))
}

/// Turns PyO3's results into ours.
pub(crate) trait OrError<T> {
    fn or_error(self, py: Python<'_>) -> Result<T>;
}

impl<T, E: Into<PyErr>> OrError<T> for Result<T, E> {
    #[inline]
    fn or_error(self, py: Python<'_>) -> Result<T> {
        self.map_err(|error| from_pyerr(py, || error.into()))
    }
}

#[cold]
fn from_pyerr(py: Python<'_>, error: impl FnOnce() -> PyErr) -> Error {
    // Our entries skip PyO3's bookkeeping, without which it would not release what the error holds.
    // SAFETY: the thread is attached.
    unsafe { Python::attach_unchecked(|py| error().restore(py)) };
    fetch(py)
}

/// Recognises PyO3's error and our own in a chain of Rust errors.
pub(crate) fn adopt(error: &(dyn StdError + 'static)) -> Option<Error> {
    if let Some(exception) = error.downcast_ref::<Exception>() {
        return Some(exception.0.clone());
    }
    let error = error.downcast_ref::<PyErr>()?;
    Some(even_at_exit(|py| from_pyerr(py, || error.clone_ref(py))).unwrap_or_else(|error| error))
}

/// Takes the exception that is being raised. Its text is formatted only if someone asks.
#[cold]
pub(crate) fn fetch(py: Python<'_>) -> Error {
    let Some(exception) = cpython::take_exception(py) else {
        return Error::new("SystemError", "Python failed without raising an exception")
            .with_status(Status::Internal);
    };
    let (kind, status) = match well_known(&exception) {
        Some((kind, status)) => (Cow::Borrowed(kind), status),
        None => (Cow::Owned(kind_of(&exception)), status_of(&exception)),
    };
    let payload = opaque(exception).into_object().expect("an opaque value is an object");
    Error::lazy(&kind, status, payload, render)
}

/// The builtin classes that have a status, with their names.
#[inline(always)]
fn classes_with_status(py: Python<'_>) -> [(*mut ffi::PyTypeObject, &'static str); 6] {
    [
        (builtin::PyValueError::type_object_raw(py), "ValueError"),
        (builtin::PyTypeError::type_object_raw(py), "TypeError"),
        (builtin::PyStopIteration::type_object_raw(py), "StopIteration"),
        (builtin::PyMemoryError::type_object_raw(py), "MemoryError"),
        (builtin::PyNotImplementedError::type_object_raw(py), "NotImplementedError"),
        (builtin::PyKeyboardInterrupt::type_object_raw(py), "KeyboardInterrupt"),
    ]
}

/// The kind and status of a plain instance of one of those classes.
#[inline(always)]
fn well_known(exception: &Obj<'_>) -> Option<(&'static str, Status)> {
    let mut known = classes_with_status(exception.py()).into_iter();
    let (_, kind) = known.find(|(class, _)| *class == exception.get_type_ptr())?;
    (!can_have_attribute(exception)).then(|| (kind, Status::of_kind(kind)))
}

fn kind_of(exception: &Obj<'_>) -> String {
    // SAFETY: the class is alive, and no Python runs before the name has been copied.
    let name = unsafe { CStr::from_ptr((*exception.get_type_ptr()).tp_name) }.to_string_lossy();
    name.rsplit('.').next().unwrap_or_default().to_owned()
}

#[inline(always)]
fn can_have_attribute(exception: &Obj<'_>) -> bool {
    // SAFETY: every exception has these fields. Others cannot be raised, but are checked for.
    unsafe {
        ffi::PyExceptionInstance_Check(exception.as_ptr()) != 0
            && (!(*exception.as_ptr().cast::<ffi::PyBaseExceptionObject>()).dict.is_null()
                || ffi::PyType_HasFeature(exception.get_type_ptr(), ffi::Py_TPFLAGS_HEAPTYPE) != 0)
    }
}

pub(crate) fn status_of(exception: &Obj<'_>) -> Status {
    if can_have_attribute(exception)
        && let Some(status) = declared_status(exception)
    {
        return status;
    }
    classes_with_status(exception.py())
        .into_iter()
        // SAFETY: both are live classes.
        .find(|&(class, _)| unsafe { ffi::PyType_IsSubtype(exception.get_type_ptr(), class) } != 0)
        .map_or(Status::Unknown, |(_, kind)| Status::of_kind(kind))
}

fn declared_status(exception: &Obj<'_>) -> Option<Status> {
    let py = exception.py();
    let name = pyo3::intern!(py, STATUS_ATTRIBUTE);
    // The generic lookup skips a user's `__getattr__`, which could raise this very exception.
    // SAFETY: both objects are alive, and the call returns a new reference or raises.
    let code = unsafe {
        Bound::from_owned_ptr_or_opt(
            py,
            ffi::PyObject_GenericGetAttr(exception.as_ptr(), name.as_ptr()),
        )
    };
    drop(cpython::take_exception(py));
    Status::from_code(cpython::exact_int(&code?)?.try_into().ok()?)
        .filter(|&status| status != Status::Ok)
}

/// The exception that `payload` wraps.
fn original<'py>(py: Python<'py>, payload: &Object) -> Option<Bound<'py, PyBaseException>> {
    let object = payload.with_value(|value| {
        if let Unpacked::Opaque(object) = value.unpack() { Some(object) } else { None }
    })?;
    // SAFETY: an opaque value keeps its Python object alive.
    unsafe { Borrowed::from_ptr(py, object.cast()) }.to_owned().cast_into().ok()
}

/// Whether a fallback may swallow `error`, which it must not do to `KeyboardInterrupt` and its kind.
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

fn render(payload: &Object) -> (String, String) {
    let render = |py: Python<'_>| {
        let Some(exception) = original(py, payload) else { return Default::default() };
        cpython::sparing_exception(py, || {
            let message = exception.str().or_error(py).and_then(|text| lossy(&text));
            let message = message.unwrap_or_else(|_| "<the exception's str() failed>".into());
            (message, backtrace(&exception).unwrap_or_default())
        })
    };
    even_at_exit(render)
        .unwrap_or_else(|_| ("<lost, because Python has shut down>".into(), String::new()))
}

fn lossy(text: &Obj<'_>) -> Result<String> {
    let bytes = text.call_method1("encode", ("utf-8", "backslashreplace")).or_error(text.py())?;
    Ok(String::from_utf8_lossy(bytes.extract().or_error(text.py())?).into_owned())
}

/// The frames in the ABI's form, innermost first.
fn backtrace(exception: &Obj<'_>) -> Result<String> {
    let py = exception.py();
    let get = |object: &Obj<'_>, path: &[&str]| {
        let found = path.iter().try_fold(object.clone(), |object, name| object.getattr(name));
        lossy(found.and_then(|found| found.str()).or_error(py)?.as_any())
    };
    let mut lines = Vec::new();
    let mut entry = exception.getattr("__traceback__").or_error(py)?;
    while !entry.is_none() {
        let file = get(&entry, &["tb_frame", "f_code", "co_filename"])?;
        let function = get(&entry, &["tb_frame", "f_code", "co_name"])?;
        lines.push(format!(
            "  File \"{file}\", line {}, in {function}\n",
            get(&entry, &["tb_lineno"])?
        ));
        entry = entry.getattr("tb_next").or_error(py)?;
    }
    Ok(lines.into_iter().rev().collect())
}

fn class_for<'py>(py: Python<'py>, error: &Error) -> Result<Option<TypeObj<'py>>> {
    let found = match error.kind() {
        "PanicError" => Some(init(py).and_then(|()| runtime().get(py, "PanicError"))?),
        // A daemon thread is about to be stopped anyway, and this ends it without a word.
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
    // An unknown status leaves a registered class its own.
    if error.status() != Status::Unknown && status_of(&exception) != error.status() {
        exception.setattr(STATUS_ATTRIBUTE, error.status() as i32).or_error(py)?;
    }
    Ok(exception)
}

/// The class of one of the commonest errors, if that and its message say all about it.
#[inline]
fn plain_class(py: Python<'_>, error: &Error) -> Option<*mut ffi::PyTypeObject> {
    let is_plain = error.payload().is_none()
        && error.cause().is_none()
        && error.status() == Status::InvalidArgument
        && !error.has_been_logged();
    match error.kind() {
        "ValueError" if is_plain => Some(builtin::PyValueError::type_object_raw(py)),
        "TypeError" if is_plain => Some(builtin::PyTypeError::type_object_raw(py)),
        _ => None,
    }
}

/// Raises `error` in Python.
#[cold]
pub(crate) fn raise(py: Python<'_>, error: Error) {
    if let Some(class) = plain_class(py, &error) {
        let message = PyString::new(py, error.message());
        // SAFETY: it is an exception class, which takes a message.
        return unsafe { ffi::PyErr_SetObject(class.cast(), message.as_ptr()) };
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
        // SAFETY: the object is an instance of the class. This call also chains the context.
        Some(exception) => unsafe {
            ffi::PyErr_SetObject(exception.get_type_ptr().cast(), exception.as_ptr())
        },
        // SAFETY: the thread is attached.
        None => _ = unsafe { ffi::PyErr_NoMemory() },
    }
}

/// Runs `body` for a C entry that returns a new reference or raises.
#[inline(always)]
pub(crate) fn entry<'py>(
    py: Python<'py>,
    body: impl FnOnce() -> Result<Obj<'py>>,
) -> *mut ffi::PyObject {
    match dlbridge_core::internal::catch_panic(body) {
        Ok(object) => object.into_ptr(),
        Err(error) => {
            raise(py, error);
            std::ptr::null_mut()
        }
    }
}
