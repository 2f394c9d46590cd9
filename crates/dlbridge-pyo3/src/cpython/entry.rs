//! The trampolines. Every C function through which Python enters dlbridge goes through one of them.
//!
//! A trampoline provides the `Python` token, guards the thread against Python's exit, stops panics,
//! and turns a `Result` into what the C signature wants. The code behind it is safe Rust.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::transmute;
use std::ptr;

use dlbridge_core::for_macros::DirectEntry;
use dlbridge_core::for_python::catch_panic;
use dlbridge_core::{Error, Result};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyNone;

use super::thread_exit::guard_attached_thread;
use super::{Arguments, AsException, owned};
use crate::Obj;

/// # Safety
/// The thread must be attached for `'py`.
#[inline(always)]
unsafe fn enter_from_python<'py>() -> Python<'py> {
    guard_attached_thread();
    // SAFETY: the caller's promise.
    unsafe { Python::assume_attached() }
}

/// Runs `body`, which must not panic, for a C entry that has no way to fail.
///
/// # Safety
/// The thread must be attached for `'py`.
#[inline(always)]
pub unsafe fn attached<'py, R>(body: impl FnOnce(Python<'py>) -> R) -> R {
    // SAFETY: the caller's promise.
    body(unsafe { enter_from_python() })
}

/// Runs `body` for a C entry that returns a new reference, or raises and returns null.
///
/// # Safety
/// As for [`attached`].
#[inline(always)]
pub unsafe fn returning_object<'py>(
    body: impl FnOnce(Python<'py>) -> Result<Obj<'py>>,
) -> *mut PyObject {
    // SAFETY: the caller's promise.
    let py = unsafe { enter_from_python() };
    match catch_panic(|| body(py)) {
        Ok(object) => object.into_ptr(),
        Err(error) => {
            error.raise(py);
            ptr::null_mut()
        }
    }
}

/// Runs `body` for a C entry that writes to `out` and returns 0, or raises and returns -1.
///
/// # Safety
/// As for [`attached`], and `out` must be writable.
pub unsafe fn returning_status<'py, T>(
    out: *mut T,
    body: impl FnOnce(Python<'py>) -> Result<T>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let py = enter_from_python();
        catch_panic(|| body(py))
            .map(|result| out.write(result))
            .map_err(|error| error.raise(py))
            .map_or(-1, |()| 0)
    }
}

/// Runs `body` for a C entry between copies of dlbridge, which fills `out` or returns an error.
#[inline(always)]
pub fn returning_error<T>(out: &mut T, body: impl FnOnce() -> Result<T>) -> Option<Error> {
    catch_panic(body).map(|result| *out = result).err()
}

/// An argument of a C entry as an object, without changing its reference count.
///
/// # Safety
/// `object` must point at a `T` that stays alive for `'a`.
#[inline(always)]
pub unsafe fn argument<'a, T>(_: Python<'a>, object: &'a *mut PyObject) -> &'a Bound<'a, T> {
    // SAFETY: the caller's promise; a `Bound` is transparent over the pointer.
    unsafe { &*ptr::from_ref(object).cast() }
}

/// The Rust code behind a builtin function, a method or a callable object.
pub trait Handler {
    /// The class of the object that Python passes as `self`.
    type Receiver;

    /// Handles one call.
    fn call<'a>(
        receiver: &'a Bound<'a, Self::Receiver>,
        arguments: Arguments<'a>,
    ) -> Result<Obj<'a>>;
}

/// The entry of a builtin function or method.
///
/// # Safety
/// Python must call it with a vectorcall's arguments and a receiver of the handler's class.
pub(super) unsafe extern "C" fn fastcall<H: Handler>(
    receiver: *mut PyObject,
    args: *const *mut PyObject,
    positional: ffi::Py_ssize_t,
    names: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: the caller's promise. Python holds the GIL and the arguments until this returns.
    unsafe {
        returning_object(
            #[inline(always)]
            |py| {
                H::call(
                    argument(py, &receiver),
                    Arguments::new(py, args, positional as usize, names),
                )
            },
        )
    }
}

/// The entry of a callable object.
///
/// # Safety
/// Python must call it as the vectorcall of `this`.
pub unsafe extern "C" fn vectorcall<H: Handler<Receiver = PyAny>>(
    this: *mut PyObject,
    args: *const *mut PyObject,
    count_and_flag: usize,
    names: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: the caller's promise.
    unsafe { fastcall::<H>(this, args, ffi::PyVectorcall_NARGS(count_and_flag), names) }
}

/// An entry that any copy of dlbridge can call with [`call_directly`]. Its receiver is `None`.
pub const fn direct<H: Handler<Receiver = PyAny>>() -> DirectEntry {
    unsafe extern "C" fn enter<H: Handler<Receiver = PyAny>>(
        _: *mut PyObject,
        args: *const *mut PyObject,
        positional: ffi::Py_ssize_t,
        names: *mut PyObject,
    ) -> *mut PyObject {
        // SAFETY: `call_directly` calls this as Python calls a builtin.
        unsafe { attached(|py| fastcall::<H>(PyNone::get(py).as_ptr(), args, positional, names)) }
    }
    // SAFETY: that is the entry's type, and it ignores its receiver.
    unsafe {
        DirectEntry::new(transmute::<ffi::PyCFunctionFastWithKeywords, unsafe extern "C" fn()>(
            enter::<H>,
        ))
    }
}

/// Calls an entry that any copy of dlbridge has made with [`direct`].
#[inline]
pub fn call_directly<'a>(entry: DirectEntry, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    let (args, positional, names) = arguments.into_raw();
    // SAFETY: `DirectEntry::new` asks for an entry of this type that ignores its receiver. It gets
    // a vectorcall's arguments, and returns a new reference or raises.
    unsafe {
        let entry =
            transmute::<unsafe extern "C" fn(), ffi::PyCFunctionFastWithKeywords>(entry.get());
        owned(arguments.py, entry(ptr::null_mut(), args, positional as _, names))
    }
}
