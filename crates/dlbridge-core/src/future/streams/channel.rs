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

use crate::error::catch_panic;
use crate::future::RustFuture;
use crate::sys::fork::PerProcess;
use crate::sys::pool::Pool;
use crate::{Error, Result};

/// The most items in a batch. The reader has one batch, and the writer makes the next.
const LARGEST_BATCH: usize = 64;
/// Batches grow while they take less time than this, and shrink otherwise.
const PACE: Duration = Duration::from_millis(10);
/// An item is part of a burst if the reader was woken less than this before.
const BURST: Duration = Duration::from_micros(200);
/// How long the reader may be left asleep during a burst, if the writer's thread is held up.
const LONGEST_HOLD: Duration = Duration::from_millis(2);

struct State<T> {
    items: VecDeque<T>,
    batch_size: usize,
    reader: Option<Waker>,
    writer: Option<Waker>,
    /// When [`Writer::flush`] last woke the reader.
    flushed: Option<Instant>,
    /// A thread is going to flush within [`LONGEST_HOLD`].
    has_backstop: bool,
}

/// What has become of an item. The host's pump knows the numbers.
#[derive(Clone, Copy)]
pub(super) enum Pushed {
    /// The reader is gone.
    Unwanted = 0,
    /// The reader will get it.
    Sent = 1,
    /// The reader is still asleep, and the writer must flush once its source has to wait.
    Held = 2,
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

impl<T: Send + 'static> Writer<T> {
    /// Like [`Writer::push`], for a writer that is slower than its reader. Waking that for each item
    /// of a burst would cost more than the items do.
    pub fn push_or_hold(&self, item: T) -> Pushed {
        let Some(state) = self.0.upgrade() else { return Pushed::Unwanted };
        let mut state = lock(&state);
        state.items.push_back(item);
        if state.reader.is_none() || state.items.len() > 1 {
            return Pushed::Sent;
        }
        let is_burst = state.flushed.is_some_and(|flushed| flushed.elapsed() < BURST);
        let lacks_backstop = is_burst && !mem::replace(&mut state.has_backstop, true);
        drop(state);
        if is_burst && (!lacks_backstop || self.start_backstop()) {
            return Pushed::Held;
        }
        self.flush();
        Pushed::Sent
    }

    /// Wakes the reader if it has items to take.
    pub fn flush(&self) {
        let Some(state) = self.0.upgrade() else { return };
        let mut state = lock(&state);
        if !state.items.is_empty()
            && let Some(reader) = state.reader.take()
        {
            state.flushed = Some(Instant::now());
            drop(state);
            reader.wake();
        }
    }

    /// A source may compute for long without waiting, or block until the reader has had an item.
    #[cold]
    fn start_backstop(&self) -> bool {
        static POOL: PerProcess<Pool> = PerProcess::new();
        let writer = self.clone();
        let started = POOL.get().run(move |starting| {
            drop(starting);
            std::thread::sleep(LONGEST_HOLD);
            // A waker is the user's code, and so are the items' destructors.
            let _ = catch_panic(|| {
                writer.end_backstop();
                writer.flush();
                Ok(())
            });
        });
        started.inspect_err(|_| self.end_backstop()).is_ok()
    }

    fn end_backstop(&self) {
        self.0.upgrade().inspect(|state| lock(state).has_backstop = false);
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
        let state = State {
            items: VecDeque::new(),
            batch_size: 1,
            reader: None,
            writer: None,
            flushed: None,
            has_backstop: false,
        };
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

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::task::Wake;

    use super::*;

    struct Bell(mpsc::Sender<Instant>);

    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(Instant::now());
        }
    }

    #[test]
    fn an_item_that_is_held_reaches_the_reader_even_if_the_writer_never_flushes() -> Result<()> {
        let (mut writer, (bell, rings)) = (None, mpsc::channel());
        let mut reader = Pumped::new(|end| {
            writer = Some(end);
            Ok(RustFuture::new(std::future::pending()))
        })?;
        let (writer, waker) = (writer.expect("it was given"), Waker::from(Arc::new(Bell(bell))));
        let mut poll = || reader.poll_next(&mut Context::from_waker(&waker));

        assert!(poll().is_pending());
        assert!(matches!(writer.push_or_hold(Ok(0)), Pushed::Sent));
        assert!(rings.try_recv().is_ok());
        for item in 0..2 {
            assert!(matches!(poll(), Poll::Ready(Some(Ok(found))) if found == item));
            assert!(poll().is_pending());
            // However slowly this runs, the next item is then part of a burst.
            let state = writer.0.upgrade().expect("the reader has it");
            lock(&state).flushed = Some(Instant::now() + Duration::from_secs(3600));
            let pushed = Instant::now();
            assert!(matches!(writer.push_or_hold(Ok(item + 1)), Pushed::Held));
            let rung = rings.recv_timeout(Duration::from_secs(60)).expect("the backstop rings");
            assert!(rung - pushed >= LONGEST_HOLD);
        }
        Ok(())
    }
}
