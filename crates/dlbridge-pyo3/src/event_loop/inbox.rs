//! The queue of a mailbox. Its bell rings only for an item that finds it empty.

use std::mem;
use std::sync::PoisonError;

use super::Mutex;

/// A signal that stays raised until it is cleared.
pub(crate) trait Signal: Clone {
    fn raise(&self);
    fn clear(&self);
}

/// Any thread posts to it, and one takes from it whenever the signal is raised.
pub(crate) struct Inbox<T, S>(Mutex<Option<Open<T, S>>>);

struct Open<T, S> {
    items: Vec<T>,
    signal: S,
}

impl<T, S: Signal> Inbox<T, S> {
    pub fn new(signal: S) -> Self {
        Self(Mutex::new(Some(Open { items: Vec::new(), signal })))
    }

    /// No system call is made and no item is dropped in here, so the lock is held only briefly.
    fn with<R>(&self, section: impl FnOnce(&mut Option<Open<T, S>>) -> R) -> R {
        section(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Adds `item`, or hands it back if the inbox is closed.
    pub fn post(&self, item: T) -> Result<(), T> {
        let to_raise = self.with(|open| {
            let Some(Open { items, signal }) = open else { return Err(item) };
            items.push(item);
            Ok((items.len() == 1).then(|| signal.clone()))
        })?;
        to_raise.inspect(S::raise);
        Ok(())
    }

    /// Takes all items out, oldest first.
    pub fn take(&self) -> Vec<T> {
        // The other order could clear the signal of an item that arrives in between.
        self.with(|open| Some(open.as_ref()?.signal.clone())).inspect(S::clear);
        self.with(|open| Some(mem::take(&mut open.as_mut()?.items))).unwrap_or_default()
    }

    /// Refuses all later items, lets go of the signal, and returns the items that were waiting.
    pub fn close(&self) -> Vec<T> {
        self.with(Option::take).map(|open| open.items).unwrap_or_default()
    }

    pub fn is_closed(&self) -> bool {
        self.with(|open| open.is_none())
    }
}
