//! The queue of deferred work. It is lock-free, so neither a user's lock nor a fork can meet ours.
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
    /// Adds `item`. `schedule` is asked to arrange for [`Queue::drain_as_scheduled`], unless that
    /// is due already, and says whether it could.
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
            // SAFETY: the node is ours until the update succeeds.
            unsafe { (*node).next = next };
            Some(node)
        });
    }

    /// A swap, so that the drain that follows sees every push that found one scheduled.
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
            // SAFETY: the swap made these nodes ours, and each is visited once.
            let node = *unsafe { Box::from_raw(next) };
            next = node.next;
            run(node.item);
        }
    }
}
