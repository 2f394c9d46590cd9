//! Python's event loops, how other threads reach them, and how they await Rust.

mod alarm;
mod bell;
mod coroutine;
mod embedded;
mod home;
mod inbox;
mod mailbox;
mod running;
mod streams;
mod tasks;
mod trio;
mod waiter;

// `inbox` takes its lock from here, so that a test can give it loom's.
use std::sync::Mutex;

use dlbridge_core::Result;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

pub(crate) use self::coroutine::Coroutine;
pub(crate) use self::home::Home;
pub use self::home::start_event_loop;
pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::running::{Delivery, Running, delivery};
pub(crate) use self::streams::{RustAsyncIterator, pump_of};
pub(crate) use self::tasks::{Awaiter, TaskHandle, discard};
use crate::Obj;
use crate::cpython::{OrError, call};
use crate::runtime::runtime;

/// The asyncio loop that is running on this thread, if any. It does not import asyncio.
#[inline]
pub(crate) fn running_loop(py: Python<'_>) -> Result<Option<Obj<'_>>> {
    // Every callable that Rust is given comes here, so both lookups are made only once.
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    static GETTER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if GETTER.get(py).is_none() {
        let modules = match MODULES.import(py, "sys", "modules") {
            // Late in the exit nothing can be imported, but destructors still pass callables.
            Err(_) if runtime().is_closed() => return Ok(None),
            modules => modules.or_error(py)?,
        };
        // Unlike `asyncio`, this module has its functions as soon as it is listed.
        let module = modules.get_item(intern!(py, "_asyncio")).or_error(py)?;
        let Some(module) = module.filter(|module| !module.is_none()) else { return Ok(None) };
        let _ = GETTER.set(py, module.getattr("_get_running_loop").or_error(py)?.unbind());
    }
    let event_loop = GETTER.get(py).map(|getter| call(getter.bind(py), &[])).transpose()?;
    Ok(event_loop.filter(|event_loop| !event_loop.is_none()))
}
