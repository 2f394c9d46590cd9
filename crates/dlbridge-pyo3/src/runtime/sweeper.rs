//! Short-lived threads that run the deferred work when nobody else does.
//!
//! Python's pending calls would not do: they wait for the main thread, which may be asleep, and
//! they run in the middle of its `with` blocks. A sweeper ends after one sweep, so an idle process
//! has none, and a fork or the exit has nothing to stop.

use std::convert::Infallible;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use pyo3::Python;

use super::release::{self, PENDING};
use super::strong_ref::deferred;
use crate::runtime::{runtime, with_python};

/// How long a sweeper waits first. Meanwhile more work gathers, or its owner drains it.
const DELAY: Duration = Duration::from_millis(10);
/// How long a thread waits for a sweep. A destructor may want a lock that this thread holds.
const PATIENCE: Duration = Duration::from_millis(500);
/// Destructors are Python code, which expects as much stack as Python's own threads have.
const STACK_SIZE: usize = 8 << 20;

/// Sees to it that the queue is drained soon.
#[inline]
pub(super) extern "C" fn schedule() {
    PENDING.schedule_once(|| spawn(sweep_later));
}

/// Has a sweeper drain the queue at once, and waits for it.
#[cold]
pub(super) fn sweep_now(py: Python<'_>) {
    let (running, end) = sweep_channel();
    spawn(move || {
        let _ = with_python(|py| {
            sweep(py);
            Ok(())
        });
        drop(running);
    });
    wait_for(py, end);
}

/// If no thread can be started, the work stays in the queue for a later attempt.
#[cold]
fn spawn(body: impl FnOnce() + Send + 'static) -> bool {
    let builder = thread::Builder::new().name("dlbridge-sweep".into()).stack_size(STACK_SIZE);
    let run = || {
        release::become_sweeper();
        body();
    };
    builder.spawn(run).is_ok()
}

fn sweep_later() {
    thread::sleep(DELAY);
    // While this thread waits for the GIL it stays scheduled, so that no others pile up behind it.
    if !runtime().has_pending_work() {
        PENDING.unschedule();
        if !runtime().has_pending_work() {
            return;
        }
    }
    let _ = with_python(|py| {
        PENDING.unschedule();
        sweep(py);
        Ok(())
    });
}

fn sweep(py: Python<'_>) {
    if !runtime().has_revision_1() {
        // The queue is the first copy's, and this is its only way to be drained.
        return release::drain_if_pending(py, runtime());
    }
    let run_all = release::take_all(py);
    // A call that ends during this sweep must not find the queue empty and return early, since the
    // work may include advancing the version of a tensor that it wrote.
    let (_running, end) = sweep_channel();
    // In the child of a fork, this sweep will never end.
    let process = std::process::id();
    let wait = move |py: Python<'_>| {
        if process == std::process::id() {
            wait_for(py, end);
        }
    };
    deferred(wait).leave_for_next_drain();
    run_all();
}

/// A channel that carries nothing. A sweep holds the sender until it is over.
fn sweep_channel() -> (Sender<Infallible>, Receiver<Infallible>) {
    mpsc::channel()
}

fn wait_for(py: Python<'_>, end: Receiver<Infallible>) {
    if !release::is_sweeper() && end.try_recv() == Err(mpsc::TryRecvError::Empty) {
        let _ = py.detach(move || end.recv_timeout(PATIENCE));
    }
}
