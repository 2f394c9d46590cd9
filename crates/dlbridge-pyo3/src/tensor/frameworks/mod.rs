//! One module per framework. Nothing outside it knows that framework's quirks.

pub(crate) mod arrow;
pub(crate) mod columns;
pub(crate) mod cupy;
pub(crate) mod dtypes;
pub(crate) mod jax;
mod masks;
pub(crate) mod mlx;
pub(super) mod nulls;
pub(crate) mod numpy;
pub(crate) mod tensorflow;
pub(crate) mod torch;
pub(crate) mod tvm_ffi;

use std::ffi::CString;

use dlbridge_abi::dlpack::FLAG_READ_ONLY;
use dlbridge_core::for_python::RawDescriptor;
use dlbridge_core::{Error, Result};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::Obj;
use crate::cpython::{OrError, call, call_method};

/// The object at a dotted `path` in `module`, which is imported if need be.
pub(super) fn lookup<'py>(py: Python<'py>, module: &str, path: &str) -> Result<Obj<'py>> {
    let module = py.import(module).or_error(py)?.into_any();
    path.split('.').try_fold(module, |object, name| object.getattr(name)).or_error(py)
}

/// Runs `body` inside a context manager that never swallows an exception.
pub(super) fn within<R, E: From<Error>>(
    manager: &Obj<'_>,
    body: impl FnOnce() -> Result<R, E>,
) -> Result<R, E> {
    let py = manager.py();
    let (exit, none) = (manager.getattr("__exit__").or_error(py)?, py.None().into_bound(py));
    call_method(manager, "__enter__")?;
    let outcome = body();
    call(&exit, &[&none; 3])?;
    outcome
}

/// Warns that `watcher`, a tape or a tracer, loses sight of a tensor. It is no error, since the
/// program may not need what is lost.
#[cold]
fn warn_watched(py: Python<'_>, watcher: &str) -> Result<()> {
    let message = CString::new(format!(
        "{watcher} is watching a tensor that is passed to native code, and will take what that \
         code computes for a constant; make the function an op with dlbridge.op"
    ));
    PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &message.or_error(py)?, 1).or_error(py)
}

/// For frameworks whose tensors are immutable, whatever their capsules say.
fn force_read_only(raw: &mut RawDescriptor) {
    raw.flags |= FLAG_READ_ONLY;
}

/// The contents of `cell`, which `load` fills at first use. `load` runs outside the cell's lock,
/// since it runs Python code that may call dlbridge again.
#[inline(always)]
fn get_or_load<T>(
    py: Python<'_>,
    cell: &'static PyOnceLock<T>,
    load: fn(Python<'_>) -> Result<T>,
) -> Result<&'static T> {
    #[cold]
    #[inline(never)]
    fn fill<T>(
        py: Python<'_>,
        cell: &'static PyOnceLock<T>,
        load: fn(Python<'_>) -> Result<T>,
    ) -> Result<&'static T> {
        load(py).map(|loaded| cell.get_or_init(py, || loaded))
    }
    match cell.get(py) {
        Some(loaded) => Ok(loaded),
        None => fill(py, cell, load),
    }
}
