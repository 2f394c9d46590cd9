//! Turns a function's result into a type that converts, where it is not one itself.
//!
//! No blanket `impl` can make every `Iterator` an `IntoValue`. So the generated code calls a method
//! on an [`Inferred`] of the result's own type, and the compiler picks the first that applies: an
//! inherent one, and then that of the trait for the receiver by value, by `&` and by `&mut`.

use futures_core::Stream;

use super::hint::Inferred;
use crate::future::ItemStream;
use crate::{Error, IntoValue, Items, Result};

impl<T> Inferred<T> {
    /// The type of `value`.
    #[inline(always)]
    pub fn of(_value: &T) -> Self {
        Self::NEW
    }
}

impl<T: IntoValue> Inferred<T> {
    /// A result that converts stays as it is.
    #[inline(always)]
    pub fn adapt(self, result: T, _holds_gil: bool) -> T {
        result
    }
}

/// Wraps a result that is an iterator or a stream, or a `Result` or `Option` of one.
///
/// `Rule` keeps apart implementations that the compiler cannot tell are for different types.
pub trait Adapt<T, Rule = ()> {
    /// What the result becomes.
    type Adapted;

    /// The steps of an iterator keep the GIL if the function `holds_gil`.
    fn adapt(self, result: T, holds_gil: bool) -> Self::Adapted;
}

impl<I: Iterator + Send + 'static> Adapt<I> for Inferred<I> {
    type Adapted = Items<I::Item>;

    fn adapt(self, items: I, holds_gil: bool) -> Self::Adapted {
        Items::new(items).holding_gil(holds_gil)
    }
}

impl<I: Iterator + Send + 'static, E> Adapt<Result<I, E>> for &Inferred<Result<I, E>> {
    type Adapted = Result<Items<I::Item>, E>;

    fn adapt(self, items: Result<I, E>, holds_gil: bool) -> Self::Adapted {
        items.map(|items| Items::new(items).holding_gil(holds_gil))
    }
}

impl<I: Iterator + Send + 'static> Adapt<Option<I>> for &Inferred<Option<I>> {
    type Adapted = Option<Items<I::Item>>;

    fn adapt(self, items: Option<I>, holds_gil: bool) -> Self::Adapted {
        items.map(|items| Items::new(items).holding_gil(holds_gil))
    }
}

pub enum BareStream {}
pub enum WrappedStream {}

impl<S: Stream + Send + 'static> Adapt<S, BareStream> for &Inferred<S> {
    type Adapted = ItemStream<S::Item>;

    fn adapt(self, stream: S, _: bool) -> Self::Adapted {
        ItemStream::new(stream)
    }
}

impl<S: Stream + Send + 'static, E> Adapt<Result<S, E>, WrappedStream> for &Inferred<Result<S, E>> {
    type Adapted = Result<ItemStream<S::Item>, E>;

    fn adapt(self, stream: Result<S, E>, _: bool) -> Self::Adapted {
        stream.map(ItemStream::new)
    }
}

impl<S: Stream + Send + 'static> Adapt<Option<S>, WrappedStream> for &Inferred<Option<S>> {
    type Adapted = Option<ItemStream<S::Item>>;

    fn adapt(self, stream: Option<S>, _: bool) -> Self::Adapted {
        stream.map(ItemStream::new)
    }
}

/// Any other result stays as it is, so that the compiler reports its missing conversion.
impl<T> Adapt<T> for &mut Inferred<T> {
    type Adapted = T;

    fn adapt(self, result: T, _: bool) -> T {
        result
    }
}

impl<T> Inferred<Option<T>> {
    /// Has the `None` of a `__next__` or `__anext__` end the iteration, by the exception `stop`.
    pub fn stop_at_none(self, item: Option<T>, stop: &str) -> Result<T> {
        item.ok_or_else(|| Error::new(stop, ""))
    }
}

impl<T, E> Inferred<Result<Option<T>, E>> {
    /// Has the `Ok(None)` of one end the iteration.
    pub fn stop_at_none(self, item: Result<Option<T>, E>, stop: &str) -> Result<Result<T>, E> {
        item.map(|item| item.ok_or_else(|| Error::new(stop, "")))
    }
}

/// A `__next__` that returns no `Option` ends the iteration by failing with `StopIteration`.
pub trait StopsByError<T> {
    /// Leaves the result as it is.
    fn stop_at_none(self, item: T, _stop: &str) -> T;
}

impl<T> StopsByError<T> for Inferred<T> {
    fn stop_at_none(self, item: T, _stop: &str) -> T {
        item
    }
}
