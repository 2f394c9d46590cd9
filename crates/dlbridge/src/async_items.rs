//! The type for streams.
//!
//! It is defined here because an extension brings its own way to await Python, as for a `Callback`.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use dlbridge_core::for_python::ItemStream;
use futures_core::Stream;

use crate::__private::hint_kinds;
use crate::callback::async_calls;
use crate::{FromValue, Hint, IntoValue, Mismatch, Result, Sink, Source};

/// An asynchronous stream that crosses between Rust and Python.
///
/// As a parameter it takes an async generator or any other iterable, and is a [`Stream`] of
/// `Result<T>`. The iterable runs on the event loop that it came from, in the caller's `contextvars`,
/// so reading never waits for the GIL. Dropping this closes it.
///
/// As a result it becomes an async iterator. An exported function can return any `Stream` that is
/// `Send + 'static`, and needs [`AsyncItems::new`] only for one that is part of another value.
///
/// Once the first item is asked for, the source runs ahead of its reader: by one item if those are
/// slow, and by at most 128.
///
/// ```
/// use dlbridge::{AsyncItems, Result};
///
/// #[dlbridge::export]
/// async fn total(mut numbers: AsyncItems<i64>) -> Result<i64> {
///     let mut total = 0;
///     while let Some(number) = numbers.next().await {
///         total += number?;
///     }
///     Ok(total)
/// }
/// ```
pub struct AsyncItems<T>(ItemStream<T>);

impl<T> AsyncItems<T> {
    /// Wraps a Rust stream. If its items are `Result`s, Python gets an `Err` as an exception.
    pub fn new(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        Self(ItemStream::new(stream))
    }

    /// The next item, or `None` at the end. If this future is dropped, no item is lost.
    pub async fn next(&mut self) -> Option<Result<T>> {
        self.0.next().await
    }
}

impl<T> Stream for AsyncItems<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        Pin::new(&mut self.0).poll_next(context)
    }
}

impl<T> fmt::Debug for AsyncItems<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncItems").finish_non_exhaustive()
    }
}

impl<'a, T: for<'b> FromValue<'b> + Send + 'static> FromValue<'a> for AsyncItems<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Result<Self, Mismatch> {
        ItemStream::over(source, async_calls()).map(Self)
    }

    fn set_subject(&mut self, subject: impl FnOnce() -> String) {
        self.0.set_subject(subject());
    }

    fn input_hint() -> Hint {
        hint_kinds::ASYNC_ITERATOR.of([T::input_hint()])
    }
}

impl<T: IntoValue + Send + 'static> IntoValue for AsyncItems<T> {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output> {
        self.0.into_value(sink)
    }

    fn output_hint() -> Hint {
        ItemStream::<T>::output_hint()
    }
}
