//! Work that needs the GIL but must not wait for it.
//!
//! A thread without the GIL leaves the work in a queue. The queue is drained at the next callback,
//! at the end of a call that released the GIL, or in a pending call (`Py_AddPendingCall`) on the
//! main thread, whichever comes first.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

use dlbridge_core::for_python::Work;
use pyo3::{Python, ffi};

use super::queue::Queue;
use super::{gate_shards, is_attached};
use crate::runtime::{Runtime, runtime, this_thread};

/// A function to run with the GIL, its argument, and a reference to release afterwards, or null.
#[repr(C)]
pub(crate) struct Deferred(Work, *mut c_void, *mut ffi::PyObject);

impl Deferred {
    /// # Safety
    /// The thread must be attached.
    #[inline]
    unsafe fn run(self) {
        // SAFETY: only `when_attached_and_release` makes a `Deferred`. Its caller promised that the
        // work may run once on any attached thread, and handed over the reference. This consumes
        // `self`, so it runs once, and our caller promises that the thread is attached.
        unsafe {
            (self.0)(self.1);
            ffi::Py_XDECREF(self.2);
        }
    }
}

// SAFETY: whoever defers work promises that any attached thread may run it.
unsafe impl Send for Deferred {}

pub(crate) type Node = super::queue::Node<Deferred>;

pub(crate) static PENDING: Queue<Deferred> =
    Queue { newest: AtomicPtr::new(ptr::null_mut()), scheduled: AtomicBool::new(false) };

/// The thread that runs pending calls, once one has run.
static MAIN_THREAD: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The thread is in a call that drains the queue when it has the GIL back.
    static WILL_DRAIN: Cell<bool> = const { Cell::new(false) };
}

pub(crate) extern "C" fn will_drain() -> *const Cell<bool> {
    WILL_DRAIN.with(ptr::from_ref)
}

/// Runs `body`, which lets the GIL go, and then the work that was deferred meanwhile.
#[inline(always)]
pub(super) fn draining_after<R>(py: Python<'_>, body: impl FnOnce() -> R) -> R {
    struct Drain<'a>(Python<'a>, &'a Cell<bool>, bool);
    impl Drop for Drain<'_> {
        #[inline(always)]
        fn drop(&mut self) {
            self.1.set(self.2);
            drain_if_pending(self.0, runtime());
        }
    }
    // SAFETY: the cell is a thread-local without a destructor, so it lasts as long as this thread.
    // The guard keeps its address, to save a second thread-local lookup.
    let will_drain = unsafe { &*(runtime().will_drain)() };
    let _drain = Drain(py, will_drain, will_drain.replace(true));
    body()
}

pub(super) fn reset_after_fork() {
    MAIN_THREAD.store(0, Ordering::Relaxed);
    // A thread of the parent may have set the flag without having scheduled the drain yet. It does
    // not exist in the child, where no drain would ever be scheduled again.
    PENDING.unschedule();
}

/// Runs `work` with the GIL: now if the thread has it, else soon, and after Python's exit never.
///
/// # Safety
/// `work(argument)` must be sound to run once, on any attached thread.
#[inline]
pub(crate) unsafe fn when_attached(work: Work, argument: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { when_attached_and_release(work, argument, ptr::null_mut()) }
}

/// Like [`when_attached`], and then releases `reference`. Both share one entry in the queue.
///
/// # Safety
/// As for [`when_attached`], and the caller must own `reference` unless that is null.
#[inline]
pub(super) unsafe fn when_attached_and_release(
    work: Work,
    argument: *mut c_void,
    reference: *mut ffi::PyObject,
) {
    let deferred = Deferred(work, argument, reference);
    // SAFETY: the caller's promise.
    unsafe { if is_attached() { deferred.run() } else { (runtime().defer)(deferred) } }
}

/// # Safety
/// As for [`when_attached`].
pub(super) unsafe extern "C" fn defer(deferred: Deferred) {
    // A scheduled drain runs on the main thread. If this is that thread, and it will drain the
    // queue as soon as it has the GIL back, there is no need to schedule one.
    if WILL_DRAIN.get() && MAIN_THREAD.load(Ordering::Relaxed) == this_thread() {
        return PENDING.push_unscheduled(deferred);
    }
    let Some(entered) = gate_shards::enter() else { return };
    // SAFETY: `Py_AddPendingCall` needs no GIL, but Python must not be finalizing. This thread is
    // inside the gate, so the exit waits for it. `Py_IsInitialized` covers an exit that skipped
    // `atexit` and so never closed the gate.
    let schedule = || unsafe {
        ffi::Py_IsInitialized() != 0
            && ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) == 0
    };
    PENDING.push(deferred, schedule);
    gate_shards::leave(entered);
}

extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
    MAIN_THREAD.store(this_thread(), Ordering::Relaxed);
    // SAFETY: Python runs pending calls with the GIL.
    PENDING.drain_as_scheduled(|deferred| unsafe { deferred.run() });
    0
}

/// # Safety
/// The thread must be attached.
pub(super) unsafe extern "C" fn drain() {
    // SAFETY: the caller's promise.
    PENDING.drain(|deferred| unsafe { deferred.run() });
}

#[inline]
pub(super) fn drain_if_pending(_: Python<'_>, runtime: &Runtime) {
    if !runtime.pending.load(Ordering::Relaxed).is_null() {
        // SAFETY: the `Python` parameter proves that the thread is attached.
        unsafe { (runtime.drain)() }
    }
}
