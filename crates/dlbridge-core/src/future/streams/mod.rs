//! Asynchronous streams, in both directions.
//!
//! Either way a *pump* runs the source where it belongs and fills a [`channel`]: a future for a Rust
//! stream, and a task on the event loop for Python's.

mod channel;
mod erased;
mod incoming;
mod shared;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};

use futures_core::Stream;

pub use self::erased::ErasedStream;
pub use self::shared::SharedStream;
use crate::convert::{hint_kinds as kinds, into_value};
use crate::{IntoValue, Result};

/// A stream from either language. `AsyncItems` is its public form.
pub struct ItemStream<T> {
    /// The mutex is never locked. It makes this `Sync`, as the fields of a class must be.
    origin: Mutex<Origin<T>>,
}

enum Origin<T> {
    Rust(Pin<Box<dyn Stream<Item = T> + Send>>),
    Incoming(incoming::Incoming<T>),
}

impl<T> ItemStream<T> {
    /// Wraps a Rust stream.
    pub fn new(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        Self::of(Origin::Rust(Box::pin(stream)))
    }

    /// The next item.
    pub async fn next(&mut self) -> Option<Result<T>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    fn of(origin: Origin<T>) -> Self {
        Self { origin: Mutex::new(origin) }
    }

    fn origin(&mut self) -> &mut Origin<T> {
        self.origin.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// No item is ever pinned.
impl<T> Unpin for ItemStream<T> {}

impl<T> Stream for ItemStream<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        match self.get_mut().origin() {
            Origin::Rust(items) => items.as_mut().poll_next(context).map(|item| item.map(Ok)),
            Origin::Incoming(items) => items.poll_next(context),
        }
    }
}

into_value! {
    [T: IntoValue + Send + 'static] ItemStream<T> => kinds::ASYNC_ITERATOR.of([T::output_hint()]), |items, sink| sink.async_items(items);
}
