//! Tells what can be awaited, and runs code in a `contextvars` context.
#![allow(unsafe_code)]

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyFunction;
use pyo3::{ffi, intern};

use super::{OrError, class_of, exact_int, owned};
use crate::Obj;

/// Whether `object` has an `__await__`.
#[inline]
pub fn has_await(object: &Obj<'_>) -> bool {
    // SAFETY: the class is alive, and so are its slot tables.
    unsafe { (*object.get_type_ptr()).tp_as_async.as_ref() }.is_some_and(|it| it.am_await.is_some())
}

/// Whether `object` can be awaited, as `inspect.isawaitable` has it.
pub fn is_awaitable(object: &Obj<'_>) -> Result<bool> {
    // SAFETY: the object is alive.
    if unsafe { ffi::PyGen_CheckExact(object.as_ptr()) } == 0 {
        return Ok(has_await(object));
    }
    let code = object.getattr(intern!(object.py(), "gi_code")).or_error(object.py())?;
    has_flag(&code, ffi::CO_ITERABLE_COROUTINE)
}

/// Whether `object` does nothing until it is awaited, unlike a future or a task.
pub fn is_coroutine(object: &Obj<'_>) -> Result<bool> {
    let py = object.py();
    // SAFETY: the object is alive.
    Ok(unsafe { ffi::PyCoro_CheckExact(object.as_ptr()) } != 0
        || has_await(object) && object.hasattr(intern!(py, "throw")).or_error(py)?)
}

/// Whether `callable` is an `async def` or a method of one.
pub fn is_async_def(callable: &Obj<'_>) -> Result<bool> {
    static METHOD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = callable.py();
    if class_of(callable).is(METHOD.import(py, "types", "MethodType").or_error(py)?) {
        return is_async_def(&callable.getattr(intern!(py, "__func__")).or_error(py)?);
    }
    Ok(callable.is_exact_instance_of::<PyFunction>()
        && has_flag(&callable.getattr(intern!(py, "__code__")).or_error(py)?, ffi::CO_COROUTINE)?)
}

fn has_flag(code: &Obj<'_>, flag: i32) -> Result<bool> {
    let flags = code.getattr(intern!(code.py(), "co_flags")).or_error(code.py())?;
    Ok(exact_int(&flags).is_some_and(|flags| flags & i64::from(flag) != 0))
}

/// A copy of the current context.
pub fn current_context(py: Python<'_>) -> Result<Obj<'_>> {
    // SAFETY: the call returns a new reference or raises.
    unsafe { owned(py, ffi::PyContext_CopyCurrent()) }
}

/// A copy of `context`, or else an empty one.
pub fn copy_context<'py>(py: Python<'py>, context: Option<&Obj<'py>>) -> Result<Obj<'py>> {
    // SAFETY: both calls return a new reference or raise, as the first does for any other class.
    unsafe {
        owned(
            py,
            context.map_or_else(|| ffi::PyContext_New(), |it| ffi::PyContext_Copy(it.as_ptr())),
        )
    }
}

/// Runs `body` in `context`, which must not be in use.
pub fn in_context<R>(context: &Obj<'_>, body: impl FnOnce() -> Result<R>) -> Result<R> {
    struct Entered<'a, 'py>(&'a Obj<'py>);
    impl Drop for Entered<'_, '_> {
        fn drop(&mut self) {
            // SAFETY: the context is alive. The call fails only if other code has left it.
            if unsafe { ffi::PyContext_Exit(self.0.as_ptr()) } != 0 {
                PyErr::take(self.0.py());
            }
        }
    }
    // SAFETY: the object is alive, and the call checks its class.
    if unsafe { ffi::PyContext_Enter(context.as_ptr()) } != 0 {
        return Err(PyErr::fetch(context.py())).or_error(context.py());
    }
    let _entered = Entered(context);
    body()
}
