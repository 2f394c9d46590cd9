//! Lazy iterators, in both directions.

mod erased;
mod incoming;
mod shared;

use std::fmt;
use std::sync::{Mutex, PoisonError};

pub use self::erased::not_the_end;
pub(crate) use self::incoming::blame_item;
pub use self::shared::SharedItems;
use super::{hint_kinds as kinds, into_value};
use crate::{IntoValue, Result};

/// A lazy iterator that crosses between Rust and Python.
///
/// As a parameter it takes any iterable, and gives a `Result<T>` for each item when that is asked
/// for. It can be stored, and used on any thread. Dropping it closes a generator.
///
/// As a result it becomes a Python iterator. An exported function can return any `Iterator` that
/// is `Send + 'static`, and needs [`Items::new`] only for one that is part of another value.
///
/// ```
/// use dlbridge::{Items, Result};
///
/// #[dlbridge::export]
/// fn doubled(numbers: Items<i64>) -> impl Iterator<Item = Result<i64>> {
///     numbers.map(|number| Ok(2 * number?))
/// }
///
/// let doubled: Items<i64> = dlbridge::function!(doubled).call((Items::new(1..),))?;
/// assert_eq!(doubled.take(3).collect::<Result<Vec<_>>>()?, [2, 4, 6]);
/// # Result::<()>::Ok(())
/// ```
pub struct Items<T> {
    /// The mutex is never locked. It makes this `Sync`, as the fields of a class must be.
    origin: Mutex<Origin<T>>,
    holds_gil: bool,
}

enum Origin<T> {
    Rust(Box<dyn Iterator<Item = T> + Send>),
    Incoming(incoming::Incoming<T>),
}

impl<T> Items<T> {
    /// Wraps a Rust iterator. If its items are `Result`s, Python gets an `Err` as an exception.
    pub fn new(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Self {
        Self::of(Origin::Rust(Box::new(items.into_iter())))
    }

    fn of(origin: Origin<T>) -> Self {
        Self { origin: Mutex::new(origin), holds_gil: false }
    }

    /// Has Python keep the GIL during each step, as `#[export(hold_gil)]` does for its result.
    pub(crate) fn holding_gil(self, holds_gil: bool) -> Self {
        Self { holds_gil, ..self }
    }

    fn origin(&mut self) -> &mut Origin<T> {
        self.origin.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Iterator for Items<T> {
    type Item = Result<T>;

    #[inline]
    fn next(&mut self) -> Option<Result<T>> {
        match self.origin() {
            Origin::Rust(items) => items.next().map(Ok),
            Origin::Incoming(items) => items.next(),
        }
    }
}

impl<T> fmt::Debug for Items<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Items").finish_non_exhaustive()
    }
}

into_value! {
    [T: IntoValue + Send + 'static] Items<T> => kinds::ITERATOR.of([T::output_hint()]), |items, sink| sink.items(items);
}
