//! The queue of deferred work. It has no lock, so it cannot deadlock with a user's lock, and a fork
//! cannot leave it locked.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering;

use super::atomic::{AtomicBool, AtomicPtr};

pub(crate) struct Node<T> {
    item: T,
    next: *mut Node<T>,
}

pub(crate) struct Queue<T: Send> {
    /// Null when the queue is empty.
    pub newest: AtomicPtr<Node<T>>,
    /// Someone has been asked to drain the queue, and has not begun.
    pub scheduled: AtomicBool,
}

impl<T: Send> Queue<T> {
    /// Unless a drain is scheduled already, this calls `schedule`, which arranges a later call of
    /// [`Queue::unschedule`] and then [`Queue::drain`], and returns whether it could.
    #[inline]
    pub fn schedule_once(&self, schedule: impl FnOnce() -> bool) {
        if !self.scheduled.swap(true, Ordering::AcqRel) && !schedule() {
            self.unschedule();
        }
    }

    /// Adds `item`. The caller then either schedules a drain, or drains the queue itself.
    #[inline]
    pub fn push(&self, item: T) {
        let node = Box::into_raw(Box::new(Node { item, next: ptr::null_mut() }));
        let _ = self.newest.fetch_update(Ordering::Release, Ordering::Relaxed, |next| {
            // SAFETY: no other thread can reach the node until the update succeeds.
            unsafe { (*node).next = next };
            Some(node)
        });
    }

    /// Clears `scheduled`. This is a swap rather than a store so that it synchronises with each
    /// `schedule_once` that found the flag set. Those schedule no drain of their own, so the drain
    /// that follows must see their items.
    pub fn unschedule(&self) {
        self.scheduled.swap(false, Ordering::AcqRel);
    }

    /// Takes all items out, and returns them oldest first. Those that are not visited leak.
    #[inline]
    pub fn drain(&self) -> impl Iterator<Item = T> + use<T> {
        let mut rest = self.newest.swap(ptr::null_mut(), Ordering::Acquire);
        let mut oldest = ptr::null_mut::<Node<T>>();
        while !rest.is_null() {
            // SAFETY: each node is a box that `push` leaked. The swap took the whole list out of
            // the queue, so no other drain can reach it.
            let older = unsafe { std::mem::replace(&mut (*rest).next, oldest) };
            (oldest, rest) = (rest, older);
        }
        std::iter::from_fn(move || {
            // SAFETY: as above, and each node is visited once.
            let node = unsafe { Box::from_raw(NonNull::new(oldest)?.as_ptr()) };
            oldest = node.next;
            Some(node.item)
        })
    }
}
