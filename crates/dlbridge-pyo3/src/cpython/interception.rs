//! Lets native code answer calls of a Python class's instances before their `__call__` does.
//!
//! That method stays in the class, where tools that read Python code, such as Dynamo, look for it.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::OnceLock;

use dlbridge_core::for_python::catch_panic;
use dlbridge_core::{Error, Result};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::AsException;
use super::entry::{argument, attached};
use crate::{Obj, TypeObj};

pub trait Interceptor {
    /// `None` leaves the call to `__call__`.
    fn call<'a>(
        this: &'a Obj<'a>,
        arguments: &'a Bound<'a, PyTuple>,
        keywords: Option<&'a Bound<'a, PyDict>>,
    ) -> Result<Option<Obj<'a>>>;
}

/// The one function through which CPython calls the `__call__` of any Python class.
static CALL_METHOD: OnceLock<ffi::ternaryfunc> = OnceLock::new();

/// `class` must be written in Python, have a `__call__`, and not be in use yet.
pub fn intercept_calls<I: Interceptor>(class: &TypeObj<'_>) -> Result<()> {
    let has_method =
        class.getattr("__call__").is_ok_and(|method| method.hasattr("__code__").is_ok_and(|it| it));
    // SAFETY: the class is alive. It has no vectorcall, since its `__call__` is Python's, so its
    // instances are called through this slot.
    unsafe {
        let slot = &raw mut (*class.as_type_ptr()).tp_call;
        let Some(call) = (*slot).filter(|_| has_method) else {
            return Err(Error::type_error("expected a class with a Python `__call__`"));
        };
        CALL_METHOD.get_or_init(|| call);
        *slot = Some(intercept::<I>);
    }
    Ok(())
}

unsafe extern "C" fn intercept<I: Interceptor>(
    this: *mut PyObject,
    arguments: *mut PyObject,
    keywords: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: Python calls this slot with the GIL, a tuple, and a dict or null.
    unsafe {
        let answer = attached(|py| {
            let named = (!keywords.is_null()).then(|| argument(py, &keywords));
            let call = || I::call(argument(py, &this), argument(py, &arguments), named);
            catch_panic(call).map(|answer| answer.map(Obj::into_ptr)).unwrap_or_else(|error| {
                error.raise(py);
                Some(ptr::null_mut())
            })
        });
        answer.unwrap_or_else(|| CALL_METHOD.wait()(this, arguments, keywords))
    }
}
