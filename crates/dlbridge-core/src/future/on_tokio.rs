//! Runs a future on tokio, for a caller that polls from anywhere.
//!
//! The caller makes the first poll itself, and a task is spawned only when the future is first
//! woken. So one that is ready at once, or that is cancelled while it waits, wakes no worker.
//! The future lies between the two, where either can take it: `JoinHandle::abort` would drop it
//! only some time later, while its borrows are already in the caller's way.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use tokio::runtime::Handle;

use super::{BoxFuture, Steps, drop_quietly, poll_safely, tokio_runtime};
use crate::sys::fork::generation;
use crate::{Error, Result};

/// The caller's end.
pub(super) struct OnTokio<T> {
    shared: Arc<Shared<T>>,
    has_started: bool,
}

struct Shared<T> {
    runtime: &'static Handle,
    generation: u16,
    state: Mutex<State<T>>,
}

struct State<T> {
    phase: Phase<T>,
    worker: Worker,
    caller: Option<Waker>,
    is_stopping: bool,
}

enum Phase<T> {
    Waiting(BoxFuture<'static, T>),
    /// A thread has taken the future out to poll it.
    Polling,
    Finished(Result<T>),
    Over,
}

/// The task on the runtime.
enum Worker {
    NotDue,
    /// The future was woken during its first poll.
    Due,
    Spawned(Option<Waker>),
    /// The runtime has dropped the task.
    Gone,
}

impl<T: Send + 'static> OnTokio<T> {
    pub fn new(future: BoxFuture<'static, T>) -> Result<Self> {
        let (phase, runtime) = (Phase::Waiting(future), tokio_runtime::handle()?);
        let state = State { phase, worker: Worker::NotDue, caller: None, is_stopping: false };
        let shared = Shared { runtime, generation: generation(), state: Mutex::new(state) };
        Ok(Self { shared: Arc::new(shared), has_started: false })
    }
}

impl<T: Send + 'static> Steps<T> for OnTokio<T> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<T>> {
        let shared = &self.shared;
        if !mem::replace(&mut self.has_started, true) {
            let _entered = shared.runtime.enter();
            if shared.step(&Waker::from(Arc::clone(shared))).is_pending() {
                shared.spawn_if_due(shared.lock());
            }
        }
        let mut state = shared.lock();
        match mem::replace(&mut state.phase, Phase::Over) {
            Phase::Finished(outcome) => return Poll::Ready(outcome),
            phase => state.phase = phase,
        }
        if matches!(state.worker, Worker::Gone) {
            return Poll::Ready(Err(Error::runtime_error("the tokio runtime has shut down")));
        }
        state.caller = Some(context.waker().clone());
        Poll::Pending
    }

    fn poll_stop(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.shared.stop(Some(context.waker().clone()))
    }

    fn runs_elsewhere(&self) -> bool {
        self.has_started && matches!(self.shared.lock().phase, Phase::Polling | Phase::Finished(_))
    }
}

impl<T> Drop for OnTokio<T> {
    fn drop(&mut self) {
        let _ = self.shared.stop(None);
    }
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Polls the future, unless it has ended.
    fn step(&self, waker: &Waker) -> Poll<()> {
        let mut state = self.lock();
        let mut future = match mem::replace(&mut state.phase, Phase::Polling) {
            Phase::Waiting(future) => future,
            phase => {
                state.phase = phase;
                return Poll::Ready(());
            }
        };
        if let Worker::Spawned(known @ None) = &mut state.worker {
            *known = Some(waker.clone());
        }
        drop(state);
        match poll_safely(|| future.as_mut().poll(&mut Context::from_waker(waker))) {
            Poll::Pending => self.put_back(Phase::Waiting(future)),
            Poll::Ready(outcome) => {
                drop_quietly(future);
                self.put_back(Phase::Finished(outcome))
            }
        }
    }

    /// Ends a poll. It is pending if the future needs more of them.
    fn put_back(&self, phase: Phase<T>) -> Poll<()> {
        let mut state = self.lock();
        if state.is_stopping {
            drop(state);
            drop_quietly(phase);
            state = self.lock();
            state.phase = Phase::Over;
        } else {
            state.phase = phase;
        }
        if matches!(state.phase, Phase::Waiting(_)) {
            return Poll::Pending;
        }
        wake_caller(state);
        Poll::Ready(())
    }

    /// Drops the future or its result, or else leaves that to the thread that is polling it.
    fn stop(&self, caller: Option<Waker>) -> Poll<()> {
        let mut state = self.lock();
        state.is_stopping = true;
        let _earlier = mem::replace(&mut state.caller, caller);
        if matches!(state.phase, Phase::Polling) {
            drop(state);
            return Poll::Pending;
        }
        let phase = mem::replace(&mut state.phase, Phase::Over);
        let worker = mem::replace(&mut state.worker, Worker::Gone);
        drop(state);
        if matches!(phase, Phase::Waiting(_)) {
            if let Worker::Spawned(Some(worker)) = worker {
                worker.wake();
            }
            // A destructor may spawn its clean-up.
            let _entered = self.runtime.enter();
            drop_quietly(phase);
        }
        Poll::Ready(())
    }
}

impl<T: Send + 'static> Shared<T> {
    fn spawn_if_due(self: &Arc<Self>, mut state: MutexGuard<'_, State<T>>) {
        if matches!((&state.worker, &state.phase), (Worker::Due, Phase::Waiting(_))) {
            state.worker = Worker::Spawned(None);
            drop(state);
            self.runtime.spawn(Task(Arc::clone(self)));
        }
    }
}

/// The waker of the first poll.
impl<T: Send + 'static> Wake for Shared<T> {
    fn wake(self: Arc<Self>) {
        if self.generation != generation() {
            return;
        }
        let mut state = self.lock();
        if matches!(state.worker, Worker::NotDue) {
            state.worker = Worker::Due;
            self.spawn_if_due(state);
        }
    }
}

fn wake_caller<T>(mut state: MutexGuard<'_, State<T>>) {
    let caller = state.caller.take();
    drop(state);
    caller.into_iter().for_each(Waker::wake);
}

struct Task<T>(Arc<Shared<T>>);

impl<T> Future for Task<T> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.step(context.waker())
    }
}

/// This may run inside a waker, under any lock, so it leaves the future for the caller to drop.
impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        let _waker = mem::replace(&mut state.worker, Worker::Gone);
        wake_caller(state);
    }
}
