//! The queue of deferred work. It has no lock, so it cannot deadlock with a user's lock, and a fork
//! cannot leave it locked.
#![allow(unsafe_code)]

use std::ptr;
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
    /// Adds `item`. Unless a drain is scheduled already, this calls `schedule`, which arranges a
    /// later call of [`Queue::drain_as_scheduled`] and returns whether it could.
    pub fn push(&self, item: T, schedule: impl FnOnce() -> bool) {
        self.push_unscheduled(item);
        if !self.scheduled.swap(true, Ordering::AcqRel) && !schedule() {
            self.unschedule();
        }
    }

    /// Adds `item`, for a caller that will drain the queue itself.
    #[inline]
    pub fn push_unscheduled(&self, item: T) {
        let node = Box::into_raw(Box::new(Node { item, next: ptr::null_mut() }));
        let _ = self.newest.fetch_update(Ordering::Release, Ordering::Relaxed, |next| {
            // SAFETY: no other thread can reach the node until the update succeeds.
            unsafe { (*node).next = next };
            Some(node)
        });
    }

    /// Clears `scheduled`. This is a swap rather than a store so that it synchronises with each
    /// `push` that found the flag set. Those schedule no drain of their own, so the drain that
    /// follows must see their items.
    pub fn unschedule(&self) {
        self.scheduled.swap(false, Ordering::AcqRel);
    }

    pub fn drain_as_scheduled(&self, run: impl FnMut(T)) {
        self.unschedule();
        self.drain(run);
    }

    pub fn drain(&self, mut run: impl FnMut(T)) {
        let mut next = self.newest.swap(ptr::null_mut(), Ordering::Acquire);
        while !next.is_null() {
            // SAFETY: each node is a box that `push_unscheduled` leaked. The swap took the whole
            // list out of the queue, so no other drain can reach it, and this loop visits each
            // once.
            let node = *unsafe { Box::from_raw(next) };
            next = node.next;
            run(node.item);
        }
    }
}
