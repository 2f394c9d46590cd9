//! Work that needs the GIL but must not wait for it.
//!
//! A thread without the GIL leaves the work in a queue. That drains at the next callback, at the
//! end of a call that let the GIL go, or on the main thread, whichever comes first.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use pyo3::{Python, ffi};

use super::gate::GATE;
use super::is_attached;
use crate::runtime::runtime;

pub(crate) type Work = unsafe extern "C" fn(*mut c_void);

pub(crate) struct Node {
    work: Work,
    argument: *mut c_void,
    next: *mut Node,
}

/// A lock-free stack, so that neither a user's lock nor a fork can meet a lock of ours.
pub(crate) static PENDING: AtomicPtr<Node> = AtomicPtr::new(ptr::null_mut());
static SCHEDULED: AtomicBool = AtomicBool::new(false);

/// Runs `work` with the GIL: now if the thread has it, else soon, and after Python's exit never.
///
/// # Safety
/// `work(argument)` must be sound to run once, on any attached thread.
#[inline]
pub(crate) unsafe fn when_attached(work: Work, argument: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { if is_attached() { work(argument) } else { (runtime().defer)(work, argument) } }
}

/// # Safety
/// As for [`when_attached`].
pub(crate) unsafe extern "C" fn defer(work: Work, argument: *mut c_void) {
    let Some(entered) = GATE.enter() else { return };
    let node = Box::into_raw(Box::new(Node { work, argument, next: ptr::null_mut() }));
    let _ = PENDING.fetch_update(Ordering::SeqCst, Ordering::Relaxed, |next| {
        // SAFETY: the node is ours until the update succeeds.
        unsafe { (*node).next = next };
        Some(node)
    });
    // SAFETY: scheduling needs no GIL, only a Python that is not finalizing, which the gate ensures.
    let schedule = || unsafe {
        ffi::Py_IsInitialized() != 0
            && ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) == 0
    };
    if !SCHEDULED.swap(true, Ordering::SeqCst) && !schedule() {
        SCHEDULED.store(false, Ordering::SeqCst);
    }
    GATE.leave(entered);
}

extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
    SCHEDULED.store(false, Ordering::SeqCst);
    // SAFETY: Python runs pending calls with the GIL.
    unsafe { drain() };
    0
}

/// # Safety
/// The thread must be attached.
pub(crate) unsafe extern "C" fn drain() {
    let mut next = PENDING.swap(ptr::null_mut(), Ordering::SeqCst);
    while !next.is_null() {
        // SAFETY: the swap gave us these nodes, whose work is sound on any attached thread.
        unsafe {
            let node = *Box::from_raw(next);
            (node.work)(node.argument);
            next = node.next;
        }
    }
}

#[inline]
pub(crate) fn drain_if_pending(_: Python<'_>) {
    if !runtime().pending.load(Ordering::Relaxed).is_null() {
        // SAFETY: the token says that the thread is attached.
        unsafe { (runtime().drain)() }
    }
}

/// A thread may have been about to schedule when the process forked.
pub(crate) fn reset_after_fork() {
    SCHEDULED.store(false, Ordering::SeqCst);
}
