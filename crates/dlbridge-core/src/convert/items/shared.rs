//! An iterator that several threads can advance.

use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use super::Items;
use crate::sys::fork::{count_forks, generation};
use crate::{Error, Result};

/// Runs one step at a time, and drops the iterator as soon as that ends. A panic ends it too.
pub struct SharedItems<T> {
    items: Mutex<Option<Items<T>>>,
    /// The thread that has the lock, or 0.
    runner: AtomicUsize,
    /// The [`generation`] of the process whose threads may take the lock.
    generation: AtomicU16,
    /// Keeps the threads of a forked child from taking each other for a thread of the parent.
    adoption: Mutex<()>,
    holds_gil: bool,
}

/// A number that is not 0, and that no other live thread has.
pub(super) fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

struct Turn<'a, T> {
    items: MutexGuard<'a, Option<Items<T>>>,
    runner: &'a AtomicUsize,
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        self.runner.store(0, Ordering::Relaxed);
    }
}

impl<T> Turn<'_, T> {
    #[inline]
    fn step(mut self) -> Result<Option<T>> {
        let item = self.items.as_mut().and_then(Items::next);
        if item.is_none() {
            *self.items = None;
        }
        item.transpose()
    }
}

impl<T> SharedItems<T> {
    /// Takes over `items`.
    pub fn new(items: Items<T>) -> Self {
        count_forks();
        Self {
            holds_gil: items.holds_gil,
            items: Mutex::new(Some(items)),
            runner: 0.into(),
            generation: generation().into(),
            adoption: Mutex::default(),
        }
    }

    /// The next item. This waits for another thread's step, so the caller must not have the GIL.
    pub fn next(&self) -> Result<Option<T>> {
        self.wait_for_turn()?.step()
    }

    /// Like [`SharedItems::next`], if the step may keep the GIL and need not wait.
    pub fn next_with_gil(&self) -> Option<Result<Option<T>>> {
        let items = (self.holds_gil && self.is_adopted()).then(|| self.items.try_lock())?.ok()?;
        Some(self.turn(items).step())
    }

    /// Drops the iterator. This waits as [`SharedItems::next`] does.
    pub fn close(&self) -> Result<()> {
        let items = self.wait_for_turn()?.items.take();
        drop(items);
        Ok(())
    }

    /// Whether the iterator is known to have been dropped.
    pub fn has_ended(&self) -> bool {
        self.is_adopted() && self.items.try_lock().is_ok_and(|items| items.is_none())
    }

    fn is_adopted(&self) -> bool {
        self.generation.load(Ordering::Acquire) == generation()
    }

    /// Precedes the first step in a forked child, where a parent's thread would never end its own.
    #[cold]
    fn adopt(&self) -> Result<()> {
        let _alone = self.adoption.lock();
        if !self.is_adopted() && matches!(self.items.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Error::runtime_error(
                "the iterator was running on another thread when this process was forked",
            ));
        }
        self.generation.store(generation(), Ordering::Release);
        Ok(())
    }

    fn wait_for_turn(&self) -> Result<Turn<'_, T>> {
        // Only this thread ever stores its own number, so it needs no ordering to find that.
        if self.runner.load(Ordering::Relaxed) == this_thread() {
            return Err(Error::value_error("the iterator is already running on this thread"));
        }
        if !self.is_adopted() {
            self.adopt()?;
        }
        let locked = self.items.lock();
        let has_panicked = locked.is_err();
        let mut turn = self.turn(locked.unwrap_or_else(PoisonError::into_inner));
        if has_panicked {
            *turn.items = None;
        }
        Ok(turn)
    }

    fn turn<'a>(&'a self, items: MutexGuard<'a, Option<Items<T>>>) -> Turn<'a, T> {
        self.runner.store(this_thread(), Ordering::Relaxed);
        Turn { items, runner: &self.runner }
    }
}
