//! One mailbox for each event loop, through which any thread has that loop run a job.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dlbridge_core::for_python::{PerProcess, catch_panic, count_forks, fork_generation};
use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{PyTraverseError, PyVisit};

use super::bell::Bell;
use super::inbox::Inbox;
use super::tasks::Tasks;
use super::waiter::Sleeper;
use crate::Obj;
use crate::cpython::thread_exit::guard_attached_thread;
use crate::cpython::{AsException, OrError, sparing_exception};
use crate::error::{Exception, is_ordinary};
use crate::runtime::borrowed::anchor_all;
use crate::runtime::{
    StrongRef, after_exit_handlers, runtime, with_python_even_at_exit, without_gil,
};

type Job = Box<dyn FnOnce(&Obj<'_>) -> Result<()> + Send>;

/// The way to an event loop from any thread. It does not keep the loop alive.
#[derive(Clone)]
pub(crate) struct Mailbox(Arc<Shared>);

struct Shared {
    inbox: Inbox<Job, Bell>,
    /// The tasks that wait for a job. The [`Listener`] owns them. Only attached threads lock it.
    sleepers: Mutex<BTreeMap<usize, Sleeper>>,
    tasks: Tasks,
    /// In the child of a fork, the bell is still the parent's and the inbox may be locked for good.
    fork_generation: u16,
}

/// The mailboxes by their loops' addresses. No Python runs while it is locked.
static MAILBOXES: PerProcess<Mutex<BTreeMap<usize, Mailbox>>> = PerProcess::new();

fn mailboxes() -> MutexGuard<'static, BTreeMap<usize, Mailbox>> {
    MAILBOXES.get().lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn lock_sleepers(&self) -> MutexGuard<'_, BTreeMap<usize, Sleeper>> {
        self.sleepers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Mailbox {
    /// The mailbox of `event_loop`, which need not be running, nor be this thread's.
    pub fn of(event_loop: &Obj<'_>) -> Result<Self> {
        let known = mailboxes().get(&event_loop.as_ptr().addr()).cloned();
        known.map_or_else(|| Self::open(event_loop), Ok)
    }

    /// The mailbox of `event_loop`, if it has one. This needs no GIL.
    pub fn find(event_loop: &StrongRef) -> Option<Self> {
        mailboxes().get(&event_loop.as_ptr().addr()).cloned()
    }

    /// The mailbox of the only open loop that has one.
    pub fn only() -> Option<Self> {
        let all = mailboxes();
        all.values().next().filter(|_| all.len() == 1).cloned()
    }

    pub(super) fn tasks(&self) -> &Tasks {
        &self.0.tasks
    }

    #[cold]
    fn open(event_loop: &Obj<'_>) -> Result<Self> {
        static WATCHING_EXIT: PyOnceLock<()> = PyOnceLock::new();
        let py = event_loop.py();
        WATCHING_EXIT.get_or_try_init(py, || after_exit_handlers(py, close_all))?;
        count_forks();
        let (bell, wiring) = Bell::for_loop(event_loop)?;
        let shared = Shared {
            inbox: Inbox::new(bell.clone()),
            sleepers: Mutex::default(),
            tasks: Tasks::default(),
            fork_generation: fork_generation(),
        };
        let mailbox = Self(Arc::new(shared));
        let listener = Listener {
            event_loop: event_loop.clone().unbind(),
            mailbox: mailbox.clone(),
            _bell: bell,
        };
        let listener = Bound::new(py, listener).or_error(py)?;
        wiring.connect(event_loop, &listener)?;
        // If two threads get here for one loop, each mailbox works, and the later one is kept.
        let replaced = mailboxes().insert(event_loop.as_ptr().addr(), mailbox.clone());
        drop(replaced);
        Ok(mailbox)
    }

    /// Has the loop run `job`, which is given that loop. This never waits, and needs no GIL.
    ///
    /// Jobs run in order, outside any task. One that can never run, since the loop closes or Python
    /// exits first, is dropped instead. If that is known already, this says why.
    pub fn post(&self, job: impl FnOnce(&Obj<'_>) -> Result<()> + Send + 'static) -> Result<()> {
        self.check_process()?;
        self.0.inbox.post(Box::new(job)).map_err(|_| self.why_closed())
    }

    /// Whether [`Mailbox::post`] refuses jobs.
    pub fn is_closed(&self) -> bool {
        self.check_process().is_err() || self.0.inbox.is_closed()
    }

    /// The error for a job that was refused or dropped.
    #[cold]
    pub fn why_closed(&self) -> Error {
        self.check_process()
            .err()
            .unwrap_or_else(|| Error::runtime_error("the event loop is closed"))
    }

    pub(super) fn sleepers(&self, _: Python<'_>) -> MutexGuard<'_, BTreeMap<usize, Sleeper>> {
        self.0.lock_sleepers()
    }

    fn check_process(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::runtime_error(
                "the event loop belongs to the parent of this process",
            ));
        }
        if runtime().is_closed() { Err(Error::shutdown()) } else { Ok(()) }
    }

    fn is_inherited(&self) -> bool {
        self.0.fork_generation != fork_generation()
    }

    fn close(&self, py: Python<'_>) {
        if self.is_inherited() {
            // Dropping the parent's jobs would wake threads that this process does not have.
            return std::mem::forget(self.clone());
        }
        let jobs = self.0.inbox.close();
        sparing_exception(py, || self.0.tasks.abandon(py));
        if !jobs.is_empty() {
            let drop_jobs = || {
                drop(jobs);
                Ok(())
            };
            // A job may own a user's value, whose destructor may wait for a thread that wants the GIL.
            sparing_exception(py, || without_gil(py, || catch_panic(drop_jobs).ok()));
        }
    }
}

fn close_all(py: Python<'_>) {
    let all = std::mem::take(&mut *mailboxes());
    all.values().for_each(|mailbox| mailbox.close(py));
}

/// What the loop calls when the bell has rung. The loop frees it on closing, which closes the mailbox.
#[pyclass(frozen, weakref, module = "dlbridge", name = "Mailbox")]
struct Listener {
    /// This keeps the loop's address from being reused while it is a key of [`MAILBOXES`].
    #[pyo3(get)]
    event_loop: Py<PyAny>,
    mailbox: Mailbox,
    /// The exit closes the mailbox of a loop that a daemon thread may still run. libuv aborts if a
    /// descriptor that it is about to watch has been closed.
    _bell: Bell,
}

#[pymethods]
impl Listener {
    fn __call__(&self, py: Python<'_>) -> Result<(), Exception> {
        guard_attached_thread();
        if self.mailbox.is_inherited() {
            return Ok(());
        }
        anchor_all(py)?;
        // Ctrl-C stops the loop, but only after the other jobs, since the loop may be run again.
        let mut interrupt = Ok(());
        for job in self.mailbox.0.inbox.take() {
            match catch_panic(|| job(self.event_loop.bind(py))) {
                Err(error) if is_ordinary(py, &error) => {
                    error.raise(py);
                    PyErr::fetch(py).write_unraisable(py, Some(self.event_loop.bind(py)));
                }
                outcome => interrupt = interrupt.and(outcome),
            }
        }
        Ok(interrupt?)
    }

    fn close(&self, py: Python<'_>) {
        guard_attached_thread();
        mailboxes().retain(|_, known| !Arc::ptr_eq(&known.0, &self.mailbox.0));
        self.mailbox.close(py);
        let _sleepers = std::mem::take(&mut *self.mailbox.sleepers(py));
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.mailbox.0.lock_sleepers().values().try_for_each(|it| it.traverse(&visit))?;
        visit.call(&self.event_loop)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Python frees objects with the GIL, so this cannot be refused.
        let _ = with_python_even_at_exit(|py| self.close(py));
    }
}
