//! A bounded channel whose reader takes all items at once, so that one wake-up serves many.
//!
//! The writer asks for room, and is granted a number of items once the reader has taken the earlier
//! ones. That number follows the reader's pace: batches pay only for items that come quickly, while
//! slow ones tend to be large.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::future::RustFuture;
use crate::{Error, Result};

/// The most items in a batch. The reader has one batch, and the writer makes the next.
const LARGEST_BATCH: usize = 64;
/// Batches grow while they take less time than this, and shrink otherwise.
const PACE: Duration = Duration::from_millis(10);

struct State<T> {
    items: VecDeque<T>,
    batch_size: usize,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

fn lock<T>(state: &Mutex<State<T>>) -> MutexGuard<'_, State<T>> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The pump's end.
pub(super) struct Writer<T>(Weak<Mutex<State<T>>>);

impl<T> Clone for Writer<T> {
    fn clone(&self) -> Self {
        Self(Weak::clone(&self.0))
    }
}

impl<T> Writer<T> {
    /// How many items may be pushed next, which is 0 once the reader is gone.
    ///
    /// It is always pending at first. So a source that never waits still lets other tasks run, and
    /// sees its cancellation.
    pub async fn room(&self) -> usize {
        let mut has_paused = false;
        poll_fn(|context| {
            let Some(state) = self.0.upgrade() else { return Poll::Ready(0) };
            let (mut state, has_paused) = (lock(&state), mem::replace(&mut has_paused, true));
            if !state.items.is_empty() {
                state.writer = Some(context.waker().clone());
            } else if has_paused {
                return Poll::Ready(state.batch_size);
            } else {
                drop(state);
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    /// Adds `item`, and says whether the reader is still there.
    pub fn push(&self, item: T) -> bool {
        let Some(state) = self.0.upgrade() else { return false };
        let mut state = lock(&state);
        state.items.push_back(item);
        let reader = state.reader.take();
        drop(state);
        reader.into_iter().for_each(Waker::wake);
        true
    }
}

/// The reader's end, which owns the pump. Its items end when that does, with its error if it has one.
pub(super) struct Pumped<T> {
    /// It comes first, so that it is cancelled before its writer finds the reader gone.
    pump: RustFuture<()>,
    failure: Option<Error>,
    state: Arc<Mutex<State<Result<T>>>>,
    batch: VecDeque<Result<T>>,
    batch_taken: Instant,
    /// Whether a poll has been pending since the latest item.
    has_paused: bool,
}

impl<T> Pumped<T> {
    pub fn new(pump: impl FnOnce(Writer<Result<T>>) -> Result<RustFuture<()>>) -> Result<Self> {
        let state = State { items: VecDeque::new(), batch_size: 1, reader: None, writer: None };
        let state = Arc::new(Mutex::new(state));
        let pump = pump(Writer(Arc::downgrade(&state)))?;
        let (batch, batch_taken) = (VecDeque::new(), Instant::now());
        Ok(Self { pump, failure: None, state, batch, batch_taken, has_paused: false })
    }

    /// Whether the next poll only takes an item that is at hand.
    pub fn has_item(&self) -> bool {
        !self.batch.is_empty()
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        if self.batch.is_empty() {
            // The pump comes first, so that one which has ended has left all its items.
            if !self.pump.has_ended()
                && let Poll::Ready(outcome) = Pin::new(&mut self.pump).poll(context)
            {
                self.failure = outcome.err();
            }
            // In the child of a fork, a thread of the parent may have the lock.
            if !self.pump.is_inherited() {
                self.take_batch(context.waker());
            }
            // A reader that never has to wait would keep other tasks, and its own timeout, from running.
            if !mem::replace(&mut self.has_paused, true) && self.has_item() {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        match self.batch.pop_front() {
            None if self.pump.has_ended() => Poll::Ready(self.failure.take().map(Err)),
            None => Poll::Pending,
            item => {
                self.has_paused = false;
                Poll::Ready(item)
            }
        }
    }

    fn take_batch(&mut self, reader: &Waker) {
        let mut state = lock(&self.state);
        if state.items.is_empty() {
            state.reader = Some(reader.clone());
            return;
        }
        mem::swap(&mut state.items, &mut self.batch);
        let earlier = mem::replace(&mut self.batch_taken, Instant::now());
        state.batch_size = match self.batch_taken - earlier < PACE {
            true => (state.batch_size * 2).min(LARGEST_BATCH),
            false => (state.batch_size / 2).max(1),
        };
        let writer = state.writer.take();
        drop(state);
        writer.into_iter().for_each(Waker::wake);
    }

    /// Stops the pump. This is ready once it has been dropped.
    pub fn poll_stop(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.failure = None;
        self.pump.poll_stop(context)
    }
}
