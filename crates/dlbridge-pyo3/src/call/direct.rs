//! Calls a member of a Rust class as its builtin would be called, so it converts as a function does.
#![allow(unsafe_code)]

use std::mem::transmute;
use std::ptr;

use dlbridge_core::internal::Export;
use dlbridge_core::{Function, Result};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::Obj;
use crate::call::exported::trampoline;
use crate::cpython::arguments::Arguments;
use crate::cpython::owned;
use crate::error::{OrError, raise};
use crate::runtime::init;

/// A summary's `direct`, whose real type the core cannot name.
type UntypedEntry = unsafe extern "C" fn();
type Entry = ffi::PyCFunctionFastWithKeywords;

/// What `#[class]` puts into the summary of the member `E`.
pub const fn direct_entry<E: Export>() -> Option<UntypedEntry> {
    unsafe extern "C" fn enter<E: Export>(
        receiver: *mut ffi::PyObject,
        args: *const *mut ffi::PyObject,
        positional: ffi::Py_ssize_t,
        names: *mut ffi::PyObject,
    ) -> *mut ffi::PyObject {
        // SAFETY: this is called as a builtin is.
        unsafe {
            let py = Python::assume_attached();
            // An extension that was loaded as a plain library has not started.
            match init(py) {
                Ok(()) => return trampoline::<E>(receiver, args, positional, names),
                Err(error) => raise(py, error),
            }
            ptr::null_mut()
        }
    }
    // SAFETY: only `call` uses the pointer, with its own type again.
    Some(unsafe { transmute::<Entry, UntypedEntry>(enter::<E>) })
}

/// Calls `function`, if it has a direct entry.
#[inline]
pub(crate) fn call<'py>(
    py: Python<'py>,
    function: &Function,
    arguments: Arguments<'_>,
) -> Option<Result<Obj<'py>>> {
    let entry = function.summary()?.direct?;
    let call = || {
        crate::runtime::check_stack()?;
        let has_names = !arguments.names.is_empty();
        let names =
            has_names.then(|| PyTuple::new(py, arguments.names)).transpose().or_error(py)?;
        let names = names.as_ref().map_or(ptr::null_mut(), Bound::as_ptr);
        let (args, positional) = (arguments.values.as_ptr().cast(), arguments.positional());
        // SAFETY: every copy of dlbridge fills the field from `direct_entry`, whose entry ignores
        // the receiver, takes a vectorcall's arguments, and returns a new reference or raises.
        unsafe {
            owned(
                py,
                transmute::<UntypedEntry, Entry>(entry)(
                    ptr::null_mut(),
                    args,
                    positional as _,
                    names,
                ),
            )
        }
    };
    Some(call())
}
