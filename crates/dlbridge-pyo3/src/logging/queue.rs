//! The events that wait for the GIL. One thread at a time delivers them, so they keep their order.

use std::collections::VecDeque;
use std::sync::MutexGuard;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use super::record::Record;
use super::{State, state};
use crate::runtime::{is_attached, is_exiting, run_soon};

/// With this many events waiting, a thread that logs is slowed to the handlers' pace.
const BACKLOG: usize = 1024;
/// Nobody waits for a delivery that has stood still for this long. It may be waiting for them.
const PATIENCE: Duration = Duration::from_millis(250);
/// The same at the exit and before a fork, where giving up loses records or leaves a stream locked.
const LONG_PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Queue {
    records: VecDeque<Record>,
    /// How many records have ever been taken out.
    taken: usize,
    /// How many threads are about to fork.
    pauses: usize,
    /// A call of [`deliver`] is still to come.
    is_scheduled: bool,
    deliverer: Option<ThreadId>,
    /// When a record was last taken out, or put into the empty queue.
    last_moved: Option<Instant>,
}

impl Queue {
    pub const EMPTY: Self = Self {
        records: VecDeque::new(),
        taken: 0,
        pauses: 0,
        is_scheduled: false,
        deliverer: None,
        last_moved: None,
    };

    /// What `taken` will be once the records that are waiting now have been taken.
    fn end(&self) -> usize {
        self.taken + self.records.len()
    }

    /// Whether waiting for the delivery can be expected to help this thread.
    fn is_moving(&self, patience: Duration) -> bool {
        self.last_moved.is_some_and(|moved| moved.elapsed() < patience)
            && self.deliverer != Some(thread::current().id())
    }
}

/// Locks the state, once the queue is no longer busy or has stopped moving.
fn wait_while(patience: Duration, is_busy: impl Fn(&Queue) -> bool) -> MutexGuard<'static, State> {
    loop {
        let state = state();
        if !(is_busy(&state.queue) && state.queue.is_moving(patience)) {
            return state;
        }
        drop(state);
        thread::sleep(Duration::from_millis(1));
    }
}

pub(super) fn push(record: Record) {
    if is_exiting() {
        return;
    }
    let mut state = wait_while(PATIENCE, |queue| queue.records.len() >= BACKLOG && !is_attached());
    if state.queue.records.is_empty() && state.queue.deliverer.is_none() {
        state.queue.last_moved = Some(Instant::now());
    }
    state.queue.records.push_back(record);
    schedule(state);
}

fn schedule(mut state: MutexGuard<'_, State>) {
    let queue = &mut state.queue;
    if !queue.records.is_empty() && !std::mem::replace(&mut queue.is_scheduled, true) {
        drop(state);
        run_soon(|py| deliver(py, PATIENCE));
    }
}

/// Delivers the records that are waiting now, or waits for another thread to do so. Later ones get
/// a later call, so that a thread that logs without end cannot keep this one here.
fn deliver(py: Python<'_>, patience: Duration) {
    let end = state().queue.end();
    // The last record that another thread has taken may still be in a handler.
    let is_needed = |queue: &Queue| queue.taken <= end;
    let turn = loop {
        wait_for_deliverer(py, patience, is_needed);
        if let Some(turn) = Turn::take() {
            break turn;
        }
        // A third thread may have begun a turn while this one waited for the GIL.
        let queue = &state().queue;
        if !(is_needed(queue) && queue.is_moving(patience)) {
            return;
        }
    };
    while let Some(record) = next_before(turn.end) {
        record.emit(py);
    }
}

#[pyfunction]
pub(super) fn deliver_at_exit(py: Python<'_>) {
    deliver(py, LONG_PATIENCE);
}

fn wait_for_deliverer(
    py: Python<'_>,
    patience: Duration,
    is_needed: impl Fn(&Queue) -> bool + Sync,
) {
    let is_busy = |queue: &Queue| queue.deliverer.is_some() && is_needed(queue);
    if is_busy(&state().queue) {
        py.detach(|| drop(wait_while(patience, is_busy)));
    }
}

fn next_before(end: usize) -> Option<Record> {
    let queue = &mut state().queue;
    let is_due = queue.taken < end && queue.pauses == 0;
    let record = is_due.then(|| queue.records.pop_front())??;
    queue.taken += 1;
    queue.last_moved = Some(Instant::now());
    Some(record)
}

/// This thread is the one that delivers. When that ends, it schedules what has come meanwhile.
struct Turn {
    end: usize,
}

impl Turn {
    fn take() -> Option<Self> {
        let queue = &mut state().queue;
        // It stayed set during the wait, so that no other sweepers piled up behind this thread.
        queue.is_scheduled = false;
        queue.deliverer.is_none().then(|| {
            queue.deliverer = Some(thread::current().id());
            Self { end: queue.end() }
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = state();
        state.queue.deliverer = None;
        schedule(state);
    }
}

/// Keeps other threads out of the handlers until [`resume`]. One that was writing to a stream at a
/// fork would leave it locked in the child.
#[pyfunction]
pub(super) fn pause(py: Python<'_>) {
    state().queue.pauses += 1;
    wait_for_deliverer(py, LONG_PATIENCE, |_| true);
}

#[pyfunction]
pub(super) fn resume() {
    let pauses = &mut state().queue.pauses;
    *pauses = pauses.saturating_sub(1);
}
