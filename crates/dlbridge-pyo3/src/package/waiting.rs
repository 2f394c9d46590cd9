//! Has an event loop run a coroutine for a thread that waits.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use dlbridge_core::{Error, Result, Status, check_interrupt};
use pyo3::prelude::*;

use crate::Obj;
use crate::cpython::thread_exit::guard_attached_thread;
use crate::error::Exception;
use crate::event_loop::{Awaiter, Mailbox};
use crate::runtime::{StrongRef, without_gil};

/// How often the wait looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(25);
/// A loop that takes longer to begin is most likely in a call that waits for this very thread.
const PATIENCE: Duration = Duration::from_secs(10);

enum News {
    Begun,
    Ended(Result<StrongRef>),
}

struct Call {
    coroutine: StrongRef,
    context: StrongRef,
    news: Sender<News>,
}

impl Awaiter for Call {
    fn context<'py>(&mut self, py: Python<'py>) -> Result<Obj<'py>> {
        Ok(self.context.bind(py).clone())
    }

    fn awaitable<'py>(&mut self, py: Python<'py>) -> Result<Obj<'py>> {
        self.news.send(News::Begun).map_err(|_| Error::runtime_error("the caller has given up"))?;
        Ok(self.coroutine.bind(py).clone())
    }

    fn finish(self: Box<Self>, outcome: Result<Obj<'_>>) {
        let _ = self.news.send(News::Ended(outcome.map(StrongRef::new)));
    }
}

/// Runs coroutine on the loop of another thread, in context, and returns its result.
#[pyfunction]
pub(super) fn _wait_on<'py>(
    event_loop: &Obj<'py>,
    context: Obj<'py>,
    coroutine: Obj<'py>,
) -> Result<Obj<'py>, Exception> {
    guard_attached_thread();
    let (py, (sender, news)) = (event_loop.py(), mpsc::channel());
    let (coroutine, context) = (StrongRef::new(coroutine), StrongRef::new(context));
    let _cancels_on_drop =
        Mailbox::of(event_loop)?.spawn(Call { coroutine, context, news: sender });
    let mut deadline = Some(Instant::now() + PATIENCE);
    let result = without_gil(py, move || {
        loop {
            match news.recv_timeout(POLL) {
                Ok(News::Begun) => deadline = None,
                Ok(News::Ended(outcome)) => return outcome,
                Err(RecvTimeoutError::Disconnected) => return Err(Error::shutdown()),
                Err(_) if deadline.is_some_and(|it| it < Instant::now()) => return Err(stuck()),
                Err(_) => check_interrupt()?,
            }
        }
    })?;
    Ok(result.bind(py).clone())
}

fn stuck() -> Error {
    let message = "the event loop of an async py_func has been blocked for 10 seconds, perhaps by the \
                   call that waits for it; make that call async, or move it to another thread";
    Error::runtime_error(message).with_status(Status::DeadlineExceeded)
}
