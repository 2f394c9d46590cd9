//! A small cache of allocations to reuse, which the GIL protects.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;

use pyo3::Python;

/// A stack of up to `N` addresses. In a free-threaded build it is always empty, and `push` fails.
pub struct FreeList<T, const N: usize> {
    count: Cell<usize>,
    items: [Cell<Option<NonNull<T>>>; N],
}

// SAFETY: the cells are only used with the GIL, and the addresses are never followed here.
unsafe impl<T, const N: usize> Sync for FreeList<T, N> {}

impl<T, const N: usize> FreeList<T, N> {
    const IS_USABLE: bool = cfg!(not(Py_GIL_DISABLED));

    pub const fn new() -> Self {
        Self { count: Cell::new(0), items: [const { Cell::new(None) }; N] }
    }

    #[inline(always)]
    pub fn has_room(&self, _: Python<'_>) -> bool {
        Self::IS_USABLE && self.count.get() < N
    }

    /// Adds `item` if there is room, and returns whether there was.
    #[inline(always)]
    pub fn push(&self, py: Python<'_>, item: NonNull<T>) -> bool {
        let has_room = self.has_room(py);
        if has_room {
            self.items[self.count.replace(self.count.get() + 1)].set(Some(item));
        }
        has_room
    }

    #[inline(always)]
    pub fn pop(&self, _: Python<'_>) -> Option<NonNull<T>> {
        let top = Self::IS_USABLE.then(|| self.count.get().wrapping_sub(1))?;
        let item = self.items.get(top)?.take();
        self.count.set(top);
        item
    }

    /// Removes the newest item that `is_wanted`, which must not use the list.
    #[inline]
    pub fn take_newest(
        &self,
        _: Python<'_>,
        is_wanted: impl Fn(NonNull<T>) -> bool,
    ) -> Option<NonNull<T>> {
        let items = &self.items[..self.count.get()];
        self.take_at(items.iter().rposition(|item| item.get().is_some_and(&is_wanted))?)
    }

    /// Adds `item`, and returns the oldest one if that had to make room.
    #[inline]
    pub fn push_out(&self, py: Python<'_>, item: NonNull<T>) -> Option<NonNull<T>> {
        let oldest = (!self.has_room(py)).then(|| self.take_at(0)).flatten();
        if self.push(py, item) { oldest } else { Some(item) }
    }

    #[inline]
    fn take_at(&self, index: usize) -> Option<NonNull<T>> {
        let top = self.count.get().checked_sub(1)?;
        self.count.set(top);
        (index..top).for_each(|at| self.items[at].swap(&self.items[at + 1]));
        self.items[top].take()
    }
}
