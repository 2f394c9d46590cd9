//! The event loop and the `contextvars` that a Python object came from.

use std::sync::OnceLock;

use dlbridge_core::for_python::PerProcess;
use dlbridge_core::{Error, Result, Status};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{ffi, intern};

use super::embedded::Embedded;
use super::{Mailbox, running_loop};
use crate::Obj;
use crate::cpython::{OrError, call, call_method, current_context};
use crate::error::Exception;
use crate::runtime::{StrongRef, init, runtime};

/// Where a coroutine is to run. Every copy of dlbridge reads that of a callback.
#[repr(C)]
pub(crate) struct Home {
    event_loop: Option<StrongRef>,
    context: StrongRef,
    /// The process in which that loop runs.
    process: u32,
}

/// Saves a system call for each callback.
fn this_process() -> u32 {
    static ID: PerProcess<OnceLock<u32>> = PerProcess::new();
    *ID.get().get_or_init(std::process::id)
}

fn cannot_run(why: &'static str) -> Error {
    Error::runtime_error(why).with_status(Status::FailedPrecondition)
}

impl Home {
    /// The current context, and the running loop if there is one.
    pub fn here(py: Python<'_>) -> Result<Self> {
        Self::on(py, running_loop(py)?)
    }

    /// The current context, and `event_loop`.
    pub fn on(py: Python<'_>, event_loop: Option<Obj<'_>>) -> Result<Self> {
        let context = StrongRef::new(current_context(py)?);
        Ok(Self { event_loop: event_loop.map(StrongRef::new), context, process: this_process() })
    }

    pub fn clone(&self, py: Python<'_>) -> Self {
        let clone = |it: &StrongRef| StrongRef::new(it.bind(py).clone());
        Self {
            event_loop: self.event_loop.as_ref().map(clone),
            context: clone(&self.context),
            ..*self
        }
    }

    /// The objects that this owns a reference to, or null.
    pub fn references(&self) -> [*mut ffi::PyObject; 2] {
        let event_loop = self.event_loop.as_ref().map_or(std::ptr::null_mut(), StrongRef::as_ptr);
        [event_loop, self.context.as_ptr()]
    }

    /// The loop, if there is one and it is this process's.
    pub fn event_loop<'py>(&self, py: Python<'py>) -> Option<&Obj<'py>> {
        self.event_loop.as_ref().filter(|_| self.process == this_process()).map(|it| it.bind(py))
    }

    /// Code must run in a copy of it.
    pub fn context<'py>(&self, py: Python<'py>) -> &Obj<'py> {
        self.context.bind(py)
    }

    /// The loop's mailbox, if it can be found without the GIL.
    pub fn known_mailbox(&self) -> Option<Mailbox> {
        Mailbox::find(self.event_loop.as_ref()?)
    }

    pub fn mailbox(&self, py: Python<'_>) -> Result<Mailbox> {
        match &self.event_loop {
            Some(_) if self.process != this_process() => {
                Err(cannot_run("the event loop belongs to the parent of this process"))
            }
            Some(event_loop) => Mailbox::of(event_loop.bind(py)),
            None => Self::mailbox_of_no_loop(py),
        }
    }

    /// For what came from no loop, that of [`start_event_loop`] will do, or else the only one in use.
    pub fn mailbox_of_no_loop(py: Python<'_>) -> Result<Mailbox> {
        if let Some(event_loop) = own_loop(py)? {
            return Mailbox::of(&event_loop);
        }
        Mailbox::only().ok_or_else(|| {
            cannot_run(
                "there is no telling which event loop the coroutine is to run on; pass its function \
                 to Rust from a running loop, or call dlbridge::python::start_event_loop",
            )
        })
    }
}

/// The key of the loop of [`start_event_loop`] in the shared namespace. A fork's child has another.
fn key_of_own_loop(py: Python<'_>) -> Result<Bound<'_, PyTuple>> {
    (intern!(py, "event_loop"), this_process()).into_pyobject(py).or_error(py)
}

fn own_loop(py: Python<'_>) -> Result<Option<Obj<'_>>> {
    runtime().namespace(py)?.get_item(key_of_own_loop(py)?).or_error(py)
}

/// Starts an asyncio loop on a thread of its own, for a program that embeds Python and has none.
///
/// `Callback::call_async` runs on it the coroutines of functions that came from no loop. It lasts
/// until Python exits, and calling this again does nothing.
pub fn start_event_loop(py: Python<'_>) -> PyResult<()> {
    static RUN_ON_THREAD: Embedded = Embedded::new(include_str!("tasks.py"), "run_on_thread");
    let start = || {
        init(py)?;
        if own_loop(py)?.is_some() {
            return Ok(());
        }
        let new = call_method(py.import("asyncio").or_error(py)?.as_any(), "new_event_loop")?;
        let entry = (key_of_own_loop(py)?, &new);
        if !runtime().namespace(py)?.call_method1("setdefault", entry).or_error(py)?.is(&new) {
            return call_method(&new, "close").map(drop);
        }
        let started = RUN_ON_THREAD.get(py).and_then(|run| call(run, &[&new])).map(drop);
        if started.is_err() {
            runtime().namespace(py)?.del_item(key_of_own_loop(py)?).or_error(py)?;
            call_method(&new, "close")?;
        }
        started
    };
    Ok(start().map_err(|error: Error| Exception::from(error))?)
}
