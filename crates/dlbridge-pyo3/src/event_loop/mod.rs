//! Python's event loops, how other threads reach them, and how they await Rust.
#![allow(dead_code)]

mod alarm;
mod bell;
mod coroutine;
mod inbox;
mod mailbox;
mod running;
mod trio;
mod waiter;

// `inbox` takes its lock from here, so that a test can give it loom's.
use std::sync::Mutex;

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub(crate) use self::coroutine::Coroutine;
pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::running::{Delivery, Running, delivery};
use crate::Obj;
use crate::cpython::{OrError, call, loaded_module};

/// The asyncio loop that is running on this thread, if any. It does not import asyncio.
pub(crate) fn running_loop(py: Python<'_>) -> Result<Option<Obj<'_>>> {
    static GETTER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if GETTER.get(py).is_none() && loaded_module(py, "asyncio")?.is_none() {
        return Ok(None);
    }
    let getter = GETTER.import(py, "asyncio", "_get_running_loop").or_error(py)?;
    Ok(Some(call(getter, &[])?).filter(|event_loop| !event_loop.is_none()))
}
