//! What a coroutine yields to an asyncio task, to sleep until its alarm rings.
//!
//! It has those methods of `asyncio.Future` that a task uses. A real one would resume the task only
//! in the loop's next round, which costs about as much as the rest of the await.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use super::Mailbox;
use super::alarm::Alarm;
use crate::Obj;
use crate::cpython::{OrError, call, call_with, has_attribute};
use crate::error::Exception;
use crate::runtime::runtime;

#[pyclass(frozen, module = "dlbridge")]
pub(super) struct Waiter {
    event_loop: Py<PyAny>,
    mailbox: Mailbox,
    alarm: Arc<Alarm>,
}

/// How to resume a task. The mailbox keeps it, so that a task which waits for Rust lives exactly as
/// long as its loop does, and no worker owns a Python object.
pub(super) struct Sleeper {
    waiter: Py<Waiter>,
    callback: Py<PyAny>,
    context: Py<PyAny>,
}

impl Waiter {
    pub fn create<'py>(event_loop: Obj<'py>, alarm: &Arc<Alarm>) -> Result<Obj<'py>> {
        // Nothing would wake the task. That suits a daemon thread, but not the one that is exiting.
        if runtime().was_closed_by_this_thread() {
            return Err(Error::shutdown());
        }
        let (py, mailbox) = (event_loop.py(), Mailbox::of(&event_loop)?);
        let this = Self { event_loop: event_loop.unbind(), mailbox, alarm: Arc::clone(alarm) };
        Bound::new(py, this).map(Bound::into_any).or_error(py)
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.alarm).addr()
    }
}

#[pymethods]
impl Waiter {
    #[getter]
    fn _asyncio_future_blocking(&self) -> bool {
        true
    }

    #[setter(_asyncio_future_blocking)]
    fn ignore_blocking(&self, _value: &Obj<'_>) {}

    fn get_loop(&self) -> &Py<PyAny> {
        &self.event_loop
    }

    #[pyo3(signature = (callback, *, context))]
    fn add_done_callback(this: Bound<'_, Self>, callback: Py<PyAny>, context: Py<PyAny>) {
        let (py, waiter) = (this.py(), this.get());
        let (key, mailbox) = (waiter.key(), waiter.mailbox.clone());
        waiter.alarm.has_sleeper.store(true, Relaxed);
        let sleeper = Sleeper { waiter: this.clone().unbind(), callback, context };
        let _replaced = mailbox.sleepers(py).insert(key, sleeper);
        waiter.alarm.set(move || {
            let keeper = mailbox.clone();
            // A loop that is closed has let go of the task.
            let _ = mailbox.post(move |event_loop| {
                let sleeper = Sleeper::take(event_loop.py(), &keeper, key);
                sleeper.map_or(Ok(()), |sleeper| sleeper.resume(event_loop))
            });
        });
    }

    /// Wakes the task, but declines, so that the task itself throws `CancelledError` into the coroutine.
    #[pyo3(signature = (msg = None))]
    fn cancel(&self, py: Python<'_>, msg: Option<&Obj<'_>>) -> Result<bool, Exception> {
        let _ = msg;
        if let Some(sleeper) = Sleeper::take(py, &self.mailbox, self.key()) {
            sleeper.resume_soon(self.event_loop.bind(py))?;
        }
        Ok(false)
    }

    fn done(&self) -> bool {
        !self.alarm.has_sleeper.load(Relaxed)
    }

    fn result(&self) {}

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.event_loop)
    }
}

impl Sleeper {
    fn take(py: Python<'_>, mailbox: &Mailbox, key: usize) -> Option<Self> {
        let sleeper = mailbox.sleepers(py).remove(&key)?;
        sleeper.waiter.get().alarm.has_sleeper.store(false, Relaxed);
        Some(sleeper)
    }

    fn resume(self, event_loop: &Obj<'_>) -> Result<()> {
        let py = event_loop.py();
        // With `nest_asyncio` the task may run the loop again, which cannot enter the mailbox twice.
        if has_attribute(event_loop, intern!(py, "_nest_patched")) {
            return self.resume_soon(event_loop);
        }
        let run = self.context.bind(py).getattr(intern!(py, "run")).or_error(py)?;
        call(&run, &[self.callback.bind(py), self.waiter.bind(py)]).map(drop)
    }

    fn resume_soon(self, event_loop: &Obj<'_>) -> Result<()> {
        let py = event_loop.py();
        let call_soon = event_loop.getattr(intern!(py, "call_soon")).or_error(py)?;
        let context = [("context", self.context.into_bound(py))];
        call_with(&call_soon, &[self.callback.bind(py), self.waiter.bind(py)], &context).map(drop)
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.waiter)?;
        visit.call(&self.callback)?;
        visit.call(&self.context)
    }
}
