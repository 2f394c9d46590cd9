//! The exception that Python is raising: how to take it, and how to set it.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;

use dlbridge_core::{Error, Result};
use pyo3::ffi;
use pyo3::prelude::*;

use super::{new_dict, new_tuple, owned};
use crate::{Obj, TypeObj};

/// Converts between errors and the exception that Python is raising.
///
/// Every layer needs this, but the conversion uses `runtime`, which is a higher layer. So it is
/// declared here and implemented in `error`.
pub trait AsException {
    /// Takes the exception that is being raised.
    fn fetch(py: Python<'_>) -> Self;
    /// Raises the error in Python.
    fn raise(self, py: Python<'_>);
}

/// Turns PyO3's results into ours.
pub trait OrError<T> {
    fn or_error(self, py: Python<'_>) -> Result<T>;
}

impl<T, E: Into<PyErr>> OrError<T> for Result<T, E> {
    #[inline]
    fn or_error(self, py: Python<'_>) -> Result<T> {
        #[cold]
        #[inline(never)]
        fn convert(py: Python<'_>, error: impl Into<PyErr>) -> Error {
            from_pyerr(py, || error.into())
        }
        self.map_err(|error| convert(py, error))
    }
}

/// The error for the `PyErr` that `error` makes.
#[cold]
pub fn from_pyerr(py: Python<'_>, error: impl FnOnce() -> PyErr) -> Error {
    // Our trampolines do not tell PyO3 that the thread is attached. Unless it is told here, PyO3
    // puts off releasing the objects that the error holds.
    // SAFETY: `py` proves that the thread is attached.
    unsafe { Python::attach_unchecked(|py| error().restore(py)) };
    Error::fetch(py)
}

/// The exception that is being raised, if any, which this clears.
#[inline]
pub fn take_exception(py: Python<'_>) -> Option<Obj<'_>> {
    #[cfg(Py_3_12)]
    // SAFETY: the call returns a new reference or null.
    return unsafe { Bound::from_owned_ptr_or_opt(py, ffi::PyErr_GetRaisedException()) };
    #[cfg(not(Py_3_12))]
    // SAFETY: the calls leave three new references or nulls.
    unsafe {
        let (mut class, mut value, mut traceback) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        ffi::PyErr_Fetch(&raw mut class, &raw mut value, &raw mut traceback);
        ffi::PyErr_NormalizeException(&raw mut class, &raw mut value, &raw mut traceback);
        if !value.is_null() && !traceback.is_null() {
            ffi::PyException_SetTraceback(value, traceback);
        }
        ffi::Py_XDECREF(class);
        ffi::Py_XDECREF(traceback);
        Bound::from_owned_ptr_or_opt(py, value)
    }
}

/// Raises `exception` again as it is, without chaining it to the one being handled.
pub fn restore_exception(exception: Bound<'_, pyo3::exceptions::PyBaseException>) {
    #[cfg(Py_3_12)]
    // SAFETY: the call takes over a reference to an exception.
    unsafe {
        ffi::PyErr_SetRaisedException(exception.into_ptr());
    }
    #[cfg(not(Py_3_12))]
    // SAFETY: the call takes over references to an exception, its class and its traceback.
    unsafe {
        let traceback = ffi::PyException_GetTraceback(exception.as_ptr());
        ffi::PyErr_Restore(exception.get_type().into_ptr(), exception.into_ptr(), traceback);
    }
}

/// Runs `body` with no exception pending, and then puts back the one that was, if any.
#[inline]
pub fn sparing_exception<R>(py: Python<'_>, body: impl FnOnce() -> R) -> R {
    let pending = take_exception(py);
    let result = body();
    drop(take_exception(py));
    if let Some(pending) = pending {
        // SAFETY: only exceptions are ever raised.
        restore_exception(unsafe { pending.cast_into_unchecked() });
    }
    result
}

/// Raises `value`, or `class(value)` if it is no instance, chained to the exception being handled.
#[inline]
pub fn set_exception(class: &TypeObj<'_>, value: &Obj<'_>) {
    // SAFETY: both are alive, and Python itself checks that `class` is an exception class.
    unsafe { ffi::PyErr_SetObject(class.as_ptr(), value.as_ptr()) }
}

/// The commonest exceptions. Neither has a field beyond those of `BaseException`.
pub enum PlainException {
    Value,
    Type,
}

impl PlainException {
    /// Raises it. This skips `__init__`, which would only repeat what `__new__` does.
    #[inline]
    pub fn raise(self, message: Obj<'_>) -> Result<()> {
        let (py, arguments) = (message.py(), new_tuple(message.py(), &[message])?);
        // SAFETY: both classes are alive, and have a `tp_new` that takes a tuple and no keywords.
        unsafe {
            let class = match self {
                Self::Value => ffi::PyExc_ValueError,
                Self::Type => ffi::PyExc_TypeError,
            };
            let new = (*class.cast::<ffi::PyTypeObject>()).tp_new.unwrap_unchecked();
            let exception = owned(py, new(class.cast(), arguments.as_ptr(), ptr::null_mut()))?;
            ffi::PyErr_SetObject(class, exception.as_ptr());
        }
        Ok(())
    }
}

/// A frame that runs nothing, and stands for a place in native code.
pub fn placeholder_frame<'py>(
    py: Python<'py>,
    file: &CStr,
    line: i32,
    function: &CStr,
) -> Result<Obj<'py>> {
    let globals = new_dict(py)?;
    // SAFETY: the thread is attached, the arguments are alive, and both calls return a new
    // reference or raise.
    unsafe {
        let code = owned(py, ffi::PyCode_NewEmpty(file.as_ptr(), function.as_ptr(), line).cast())?;
        let (thread, locals) = (ffi::PyThreadState_Get(), ptr::null_mut());
        owned(py, ffi::PyFrame_New(thread, code.as_ptr().cast(), globals.as_ptr(), locals).cast())
    }
}

/// Has the main thread run `work` between two bytecodes, unless too much is waiting already. Like a
/// signal handler, `work` may raise, and then returns -1.
pub fn call_soon(_: Python<'_>, work: extern "C" fn(*mut std::ffi::c_void) -> std::ffi::c_int) {
    // SAFETY: Python is running, and `work` is safe to call with any argument.
    unsafe { ffi::Py_AddPendingCall(Some(work), ptr::null_mut()) };
}

/// Raises a `MemoryError` without allocating.
pub fn set_memory_error(_: Python<'_>) {
    // SAFETY: the thread is attached.
    unsafe { ffi::PyErr_NoMemory() };
}

/// Whether `exception` or its class may have attributes that a builtin exception does not.
#[inline(always)]
pub fn can_have_attribute(exception: &Obj<'_>) -> bool {
    // SAFETY: the object is read as an exception only after the check that it is one.
    unsafe {
        ffi::PyExceptionInstance_Check(exception.as_ptr()) != 0
            && (!(*exception.as_ptr().cast::<ffi::PyBaseExceptionObject>()).dict.is_null()
                || ffi::PyType_HasFeature(exception.get_type_ptr(), ffi::Py_TPFLAGS_HEAPTYPE) != 0)
    }
}
