//! A Rust stream that Python reads, perhaps from several tasks.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::task::{Context, Poll, Wake, Waker};

use super::ItemStream;
use super::channel::{Pumped, Writer};
use crate::future::{Lasting, RustFuture, Steps, drop_quietly};
use crate::sys::fork::{count_forks, generation};
use crate::{Error, Function, IntoValue, Result, Sink};

pub(super) const STOP: &str = "StopAsyncIteration";

/// Hands out a stream's items, each by a future of its own.
///
/// Such a future takes its item only in the poll that returns it, so cancelling it loses none.
pub struct SharedStream<T>(Arc<Shared<T>>);

struct Shared<T> {
    /// Nobody waits for this lock, since its holder may run a user's code that wants the GIL.
    phase: Mutex<Phase<T>>,
    readers: Arc<Readers>,
    /// The [`generation`] of the process that began to read.
    generation: OnceLock<u16>,
}

enum Phase<T> {
    Unread(ItemStream<T>, Option<Function>),
    Reading(Pumped<T>),
    Closing(Pumped<T>),
    Over,
}

/// The wakers of the pending futures, by their addresses. As a waker, it wakes them all.
#[derive(Default)]
struct Readers(Mutex<Vec<(usize, Waker)>>);

impl Readers {
    fn lock(&self) -> MutexGuard<'_, Vec<(usize, Waker)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Readers {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let all = mem::take(&mut *self.lock());
        all.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

impl<T: Send + 'static> SharedStream<T> {
    /// Takes over `items`, which is not polled until an item is awaited.
    pub fn new(items: ItemStream<T>) -> Self {
        count_forks();
        let phase = Mutex::new(Phase::Unread(items, None));
        Self(Arc::new(Shared { phase, readers: Arc::default(), generation: OnceLock::new() }))
    }

    /// The future of the next item. The stream runs on behalf of the first `task` that asks.
    pub fn next(
        &self,
        task: impl FnOnce() -> Result<Option<Function>>,
    ) -> Result<RustFuture<NextItem<T>>> {
        if let Ok(Phase::Unread(_, first @ None)) = self.0.phase.try_lock().as_deref_mut() {
            *first = task()?;
        }
        Ok(self.request(Phase::poll_next))
    }

    /// A future that is ready once the stream has been dropped. Pending readers then find its end.
    pub fn close(&self) -> RustFuture<()> {
        self.request(Phase::poll_close)
    }

    fn request<R: Send + 'static>(&self, poll: PollPhase<T, R>) -> RustFuture<R> {
        RustFuture::of(Request { stream: Arc::clone(&self.0), poll, is_listed: false })
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        let phase = self.phase.get_mut().unwrap_or_else(PoisonError::into_inner);
        drop_quietly(mem::replace(phase, Phase::Over));
    }
}

async fn pump<T>(mut items: ItemStream<T>, writer: Writer<Result<T>>) -> Result<()> {
    while let room @ 1.. = writer.room().await {
        for _ in 0..room {
            if !items.next().await.is_some_and(|item| writer.push(item)) {
                return Ok(());
            }
        }
    }
    Ok(())
}

impl<T: Send + 'static> Phase<T> {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<NextItem<T>>> {
        if let Self::Unread(..) = self
            && let Self::Unread(items, task) = mem::replace(self, Self::Over)
        {
            *self = Self::Reading(Pumped::new(|writer| {
                let pump = Lasting::new(Box::pin(pump(items, writer)), (), Vec::new(), task);
                RustFuture::on_runtime(async { pump.await.map(drop) })
            })?);
        }
        match self {
            Self::Reading(items) => items.poll_next(context).map(NextItem).map(Ok),
            _ => Poll::Ready(Ok(NextItem(None))),
        }
    }

    fn poll_close(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Self::Reading(mut items) | Self::Closing(mut items) = mem::replace(self, Self::Over)
        {
            if items.poll_stop(context).is_pending() {
                *self = Self::Closing(items);
                return Poll::Pending;
            }
            context.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }
}

type PollPhase<T, R> = fn(&mut Phase<T>, &mut Context<'_>) -> Poll<Result<R>>;

/// A future of a [`SharedStream`]. It is on the heap, so its address tells it from others.
struct Request<T, R> {
    stream: Arc<Shared<T>>,
    poll: PollPhase<T, R>,
    /// Its waker may be among the readers.
    is_listed: bool,
}

impl<T, R> Request<T, R> {
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn unlist(&mut self) {
        if mem::take(&mut self.is_listed) {
            self.stream.readers.lock().retain(|(key, _)| *key != self.key());
        }
    }
}

impl<T: Send, R> Steps<R> for Request<T, R> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<R>> {
        if *self.stream.generation.get_or_init(generation) != generation() {
            let message = "the stream was started before this process was forked";
            return Poll::Ready(Err(Error::runtime_error(message)));
        }
        self.unlist();
        self.is_listed = true;
        self.stream.readers.lock().push((self.key(), context.waker().clone()));
        let mut phase = match self.stream.phase.try_lock() {
            Ok(phase) => phase,
            Err(TryLockError::Poisoned(phase)) => phase.into_inner(),
            Err(TryLockError::WouldBlock) => {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
        };
        let readers = Waker::from(Arc::clone(&self.stream.readers));
        (self.poll)(&mut phase, &mut Context::from_waker(&readers))
    }

    fn runs_elsewhere(&self) -> bool {
        let has_item =
            |phase: &Phase<T>| matches!(phase, Phase::Reading(items) if items.has_item());
        // The end of the stream's last owner would run a user's destructor.
        Arc::strong_count(&self.stream) > 1
            && self.stream.phase.try_lock().is_ok_and(|phase| has_item(&phase))
    }
}

impl<T, R> Drop for Request<T, R> {
    fn drop(&mut self) {
        self.unlist();
    }
}

/// An item of a stream, or its end, which converts to a `StopAsyncIteration`.
pub struct NextItem<T>(Option<Result<T>>);

impl<T: IntoValue> IntoValue for NextItem<T> {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output>
    where
        Self: 'a,
    {
        self.0.ok_or_else(|| Error::new(STOP, ""))?.into_value(sink).map_err(not_the_end)
    }
}

/// An item's error, which is wrapped if it would pass for the end.
#[cold]
fn not_the_end(error: Error) -> Error {
    if !error.is_instance_of(STOP) {
        return error;
    }
    Error::runtime_error("an item of a Rust stream failed with StopAsyncIteration")
        .with_cause(error)
}
