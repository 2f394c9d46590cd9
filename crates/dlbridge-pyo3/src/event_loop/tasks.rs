//! Has an event loop await something for a thread that does not have the GIL.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dlbridge_core::for_python::catch_panic;
use dlbridge_core::{Result, Status};
use pyo3::intern;
use pyo3::prelude::*;

use super::Mailbox;
use super::embedded::Embedded;
use crate::Obj;
use crate::cpython::thread_exit::guard_attached_thread;
use crate::cpython::{OrError, call, call_method, call_with, in_context, is_coroutine};
use crate::error::{Fallback, is_ordinary};
use crate::runtime::{StrongRef, runtime};

/// What [`Mailbox::spawn`] has a loop do.
pub(crate) trait Awaiter: Send + 'static {
    /// The `contextvars` of the task, which nothing else may be running in.
    fn context<'py>(&mut self, py: Python<'py>) -> Result<Obj<'py>>;

    /// Makes what is to be awaited, on the loop's thread and in that context.
    fn awaitable<'py>(&mut self, py: Python<'py>) -> Result<Obj<'py>>;

    /// Takes the outcome, even if the task never started. An error may come without the GIL.
    fn finish(self: Box<Self>, outcome: Result<Obj<'_>>);
}

/// Cancels its task when it is dropped.
#[must_use]
pub(crate) struct TaskHandle(Ticket);

/// Names one task.
#[derive(Clone)]
struct Ticket {
    mailbox: Mailbox,
    is_over: Arc<AtomicBool>,
}

impl Ticket {
    fn key(&self) -> usize {
        Arc::as_ptr(&self.is_over).addr()
    }
}

/// Sees to it that an awaiter is finished, even if its job is dropped.
struct Waiting(Option<Box<dyn Awaiter>>, Ticket);

impl Waiting {
    fn finish(&mut self, outcome: Result<Obj<'_>>) {
        self.1.is_over.store(true, Ordering::Relaxed);
        if let Some(awaiter) = self.0.take() {
            let _ = catch_panic(|| {
                awaiter.finish(outcome);
                Ok(())
            });
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.finish(Err(self.1.mailbox.why_closed()));
        }
    }
}

/// A loop's unfinished tasks, which the loop itself refers to only weakly.
#[derive(Default)]
pub(super) struct Tasks(Mutex<BTreeMap<usize, (StrongRef, Waiting)>>);

impl Tasks {
    fn lock(&self, _: Python<'_>) -> MutexGuard<'_, BTreeMap<usize, (StrongRef, Waiting)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the tasks of a loop that will run no more.
    pub fn abandon(&self, py: Python<'_>) {
        let all = std::mem::take(&mut *self.lock(py));
        for (task, mut waiting) in all.into_values() {
            if runtime().is_closed() {
                // A daemon thread may still be running the loop, so the task is left as it is.
                std::mem::forget(task);
            } else if let Some(outcome) = end_early(task.bind(py)).ok_for_now(py).flatten() {
                waiting.finish(outcome);
            }
        }
    }
}

/// The outcome of `task` if it has one. Otherwise it is stopped, without asyncio's complaints.
fn end_early<'py>(task: &Obj<'py>) -> Result<Option<Result<Obj<'py>>>> {
    let py = task.py();
    if is_done(task)? {
        return Ok(Some(outcome_of(task)));
    }
    let coroutine = call_method(task, "get_coro")?;
    task.setattr("_log_destroy_pending", false).or_error(py)?;
    call_method(&coroutine, "close").map(|_| None)
}

fn is_done(task: &Obj<'_>) -> Result<bool> {
    let py = task.py();
    task.call_method0(intern!(py, "done")).and_then(|it| it.is_truthy()).or_error(py)
}

fn outcome_of<'py>(task: &Obj<'py>) -> Result<Obj<'py>> {
    let py = task.py();
    task.call_method0(intern!(py, "result")).or_error(py).map_err(|error| {
        let is_cancelled =
            task.call_method0(intern!(py, "cancelled")).and_then(|it| it.is_truthy());
        if is_cancelled.unwrap_or(false) { error.with_status(Status::Cancelled) } else { error }
    })
}

impl Mailbox {
    /// Has the loop run `awaiter` as a task. This never waits, and needs no GIL.
    pub fn spawn(&self, awaiter: impl Awaiter) -> TaskHandle {
        let ticket = Ticket { mailbox: self.clone(), is_over: Arc::default() };
        let waiting = Waiting(Some(Box::new(awaiter)), ticket.clone());
        // A job that is refused is dropped, which finishes the awaiter.
        let _ = self.post(|event_loop| start(event_loop, waiting));
        TaskHandle(ticket)
    }
}

fn start(event_loop: &Obj<'_>, mut waiting: Waiting) -> Result<()> {
    let (py, ticket) = (event_loop.py(), waiting.1.clone());
    let awaiter = waiting.0.as_mut().expect("it has not finished");
    let started = catch_panic(|| {
        in_context(&awaiter.context(py)?, || {
            let task = new_task(event_loop, &awaiter.awaitable(py)?)?;
            let is_done = is_done(&task)?;
            if !is_done {
                let when_done = (WhenDone(ticket.clone()),);
                task.call_method1(intern!(py, "add_done_callback"), when_done).or_error(py)?;
            }
            Ok((task, is_done))
        })
    });
    match started {
        Ok((task, true)) => {
            waiting.finish(outcome_of(&task));
            Ok(())
        }
        Ok((task, false)) => {
            ticket.mailbox.tasks().lock(py).insert(ticket.key(), (StrongRef::new(task), waiting));
            Ok(())
        }
        Err(error) => {
            waiting.finish(Err(error.clone()));
            // Ctrl-C must stop the loop, whatever the caller makes of its error.
            if is_ordinary(py, &error) { Ok(()) } else { Err(error) }
        }
    }
}

fn new_task<'py>(event_loop: &Obj<'py>, awaitable: &Obj<'py>) -> Result<Obj<'py>> {
    static START: Embedded = Embedded::new(include_str!("tasks.py"), "start");
    let py = event_loop.py();
    if is_coroutine(awaitable)? {
        let start = START.get(py).and_then(|start| call(start, &[event_loop, awaitable]));
        return start.inspect_err(|_| discard(awaitable));
    }
    let wrap = py.import("asyncio").and_then(|it| it.getattr("ensure_future")).or_error(py)?;
    call_with(&wrap, &[awaitable], &[("loop", event_loop.clone())])
}

/// Gives up something that was to be awaited, so that Python does not warn of it.
pub(crate) fn discard(awaitable: &Obj<'_>) {
    let close = |is_coroutine: bool| is_coroutine.then(|| call_method(awaitable, "close"));
    is_coroutine(awaitable).and_then(|it| close(it).transpose()).ok_for_now(awaitable.py());
}

/// A task's done-callback.
#[pyclass(frozen, module = "dlbridge")]
struct WhenDone(Ticket);

#[pymethods]
impl WhenDone {
    fn __call__(&self, task: &Obj<'_>) {
        guard_attached_thread();
        // It is read even if nobody wants it, since asyncio logs an exception that is not.
        let outcome = outcome_of(task);
        // The child of a fork must not wake its parent's threads.
        if !self.0.mailbox.is_closed() {
            let entry = self.0.mailbox.tasks().lock(task.py()).remove(&self.0.key());
            if let Some((_, mut waiting)) = entry {
                waiting.finish(outcome);
            }
        }
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        if self.0.is_over.load(Ordering::Relaxed) {
            return;
        }
        let ticket = self.0.clone();
        // Jobs run in order, so the task has been made by then.
        let _ = self.0.mailbox.post(move |event_loop| {
            let (py, tasks) = (event_loop.py(), ticket.mailbox.tasks());
            let task = tasks.lock(py).get(&ticket.key()).map(|(task, _)| task.bind(py).clone());
            task.map_or(Ok(()), |task| call_method(&task, "cancel").map(drop))
        });
    }
}
