//! Work that needs the GIL but must not wait for it.
//!
//! A thread without the GIL leaves the work in a queue. The queue is drained at the next callback,
//! at the end of a call that released the GIL, or by a [sweeper](super::sweeper), whichever comes
//! first.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

use dlbridge_core::for_python::Work;
use pyo3::{Python, ffi};

use super::queue::Queue;
use super::{borrowed, check_stack, is_attached, is_python_thread, sweeper};
use crate::cpython::entry::attached;
use crate::runtime::{Runtime, runtime};

/// A function to run with the GIL, its argument, and a reference to release afterwards, or null.
#[repr(C)]
pub(crate) struct Deferred(Work, *mut c_void, *mut ffi::PyObject);

impl Deferred {
    /// # Safety
    /// `work(argument)` must be sound to run once, on any attached thread. The caller must own
    /// `reference` unless that is null.
    #[inline]
    pub(super) unsafe fn new(
        work: Work,
        argument: *mut c_void,
        reference: *mut ffi::PyObject,
    ) -> Self {
        Self(work, argument, reference)
    }

    /// Does the work with the GIL: now if the thread has it, else soon, and after the exit never.
    ///
    /// One release can lead to the next, so a long chain of them is cut before it ends the stack.
    #[inline]
    pub(super) fn run_when_attached(self) {
        if is_attached() && check_stack().is_ok() {
            // SAFETY: the thread is attached.
            return self.run(unsafe { Python::assume_attached() });
        }
        let runtime = runtime();
        (runtime.defer)(self);
        if !runtime.has_revision_1() {
            schedule_unless_draining(runtime);
        }
    }

    /// Leaves the work for the next drain, without scheduling one.
    pub(super) fn leave_for_next_drain(self) {
        PENDING.push(Queued { deferred: self, thread: THREAD.with(Thread::number) });
    }

    #[inline]
    fn run(self, py: Python<'_>) {
        // SAFETY: `new` was promised that the work may run once on any attached thread, and was
        // handed the reference. This consumes `self`, so it runs once.
        unsafe {
            if self.2.is_null() || ffi::Py_REFCNT(self.2) == 1 {
                borrowed::anchor_before_destructor(py);
            }
            (self.0)(self.1);
            ffi::Py_XDECREF(self.2);
        }
    }

    /// Whether this only releases an object, which will then let go of other objects.
    #[inline]
    fn frees_a_container(&self, _: Python<'_>) -> bool {
        let Self(_, argument, object) = *self;
        // SAFETY: the reference keeps the object alive, and the thread is attached.
        unsafe {
            argument.is_null()
                && !object.is_null()
                && ffi::PyType_IS_GC(ffi::Py_TYPE(object)) != 0
                && ffi::Py_REFCNT(object) == 1
        }
    }
}

// SAFETY: whoever defers work promises that any attached thread may run it.
unsafe impl Send for Deferred {}

pub(crate) struct Queued {
    deferred: Deferred,
    /// The number of the thread that deferred the work.
    thread: u64,
}

pub(crate) type Node = super::queue::Node<Queued>;

pub(crate) static PENDING: Queue<Queued> =
    Queue { newest: AtomicPtr::new(ptr::null_mut()), scheduled: AtomicBool::new(false) };

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Main,
    Sweeper,
    Other,
}

struct Thread {
    /// The thread is in a call that drains the queue when it has the GIL back.
    will_drain: Cell<bool>,
    role: Cell<Role>,
    /// 0 until it is first needed.
    number: Cell<u64>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread { will_drain: Cell::new(false), role: Cell::new(Role::Other), number: Cell::new(0) }
    };
}

impl Thread {
    /// A number that no other thread has had.
    #[inline]
    fn number(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        if self.number.get() == 0 {
            self.number.set(NEXT.fetch_add(1, Ordering::Relaxed));
        }
        self.number.get()
    }
}

#[inline]
fn role() -> Role {
    THREAD.with(|thread| thread.role.get())
}

pub(crate) extern "C" fn will_drain() -> *const Cell<bool> {
    THREAD.with(|thread| &raw const thread.will_drain)
}

/// Whether Python has called Rust on this thread, and is waiting for it to return.
pub(crate) fn is_in_call_from_python() -> bool {
    // SAFETY: as in `draining_after`.
    is_attached() || unsafe { &*(runtime().will_drain)() }.get()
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

/// Has Python tell which thread is its main one, the only one that runs pending calls.
pub(crate) fn find_main_thread(_: Python<'_>) {
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        THREAD.with(|thread| thread.role.set(Role::Main));
        0
    }
    // SAFETY: the thread is attached. A failure only costs some needless sweeps.
    unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) };
}

pub(super) fn reset_after_fork() {
    THREAD.with(|thread| thread.role.set(Role::Main));
    // The parent's sweeper does not exist in the child, where none would ever be scheduled again.
    PENDING.unschedule();
}

/// Runs `work` with the GIL: now if the thread has it, else soon, and after Python's exit never.
///
/// # Safety
/// `work(argument)` must be sound to run once, on any attached thread.
#[inline]
pub(crate) unsafe fn when_attached(work: Work, argument: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { Deferred::new(work, argument, ptr::null_mut()) }.run_when_attached();
}

/// Runs `work` with the GIL soon, even if this thread's call takes long, but never right here.
#[cfg(feature = "logging")]
pub(crate) fn run_soon(work: impl FnOnce(Python<'_>) + Send + 'static) {
    extern "C" fn drain_now(_: *mut c_void) -> c_int {
        let _ = super::with_python_even_at_exit(|py| drain_if_pending(py, runtime()));
        0
    }
    (runtime().defer)(super::strong_ref::deferred(work));
    runtime().schedule_sweep();
    // A call that keeps the GIL does not drain when it ends, but this runs right after it.
    if role() == Role::Main && is_attached() {
        let _ = super::with_python_even_at_exit(|py| crate::cpython::call_soon(py, drain_now));
    }
}

pub(super) extern "C" fn defer(deferred: Deferred) {
    let runtime = runtime();
    if !runtime.is_closed() {
        deferred.leave_for_next_drain();
        schedule_unless_draining(runtime);
    }
}

/// Schedules a sweep, unless this is the main thread and it will drain the queue when its call
/// ends. A program without threads of its own therefore gets none from us.
#[inline]
fn schedule_unless_draining(runtime: &Runtime) {
    // SAFETY: as in `draining_after`.
    if !(role() == Role::Main && unsafe { &*(runtime.will_drain)() }.get()) {
        sweeper::schedule();
    }
}

/// Runs the deferred work, apart from what must not run on this thread.
///
/// Freeing an object can close a generator, which then leaves its `with` blocks. Blocks such as
/// `torch.inference_mode()` change the state of whichever thread leaves them. So what another
/// thread has dropped is freed by a sweeper, which has no state to spoil.
///
/// # Safety
/// The thread must be attached.
pub(super) unsafe extern "C" fn drain() {
    // SAFETY: the caller's promise.
    let py = unsafe { attached(|py| py) };
    let (role, this_thread) = THREAD.with(|thread| (thread.role.get(), thread.number()));
    if role == Role::Sweeper {
        return;
    }
    let mut is_any_left = false;
    for queued in PENDING.drain() {
        let is_others = queued.thread != this_thread;
        if is_others && queued.deferred.frees_a_container(py) && !runtime().is_closed() {
            PENDING.push(queued);
            is_any_left = true;
        } else {
            queued.deferred.run(py);
        }
    }
    if is_any_left {
        // Python code expects a call's values to be gone when it returns. A native thread goes on.
        if is_python_thread() { sweeper::sweep_now(py) } else { sweeper::schedule() }
    }
}

/// Makes this thread a sweeper, which runs the deferred work only by [`take_all`].
pub(super) fn become_sweeper() {
    THREAD.with(|thread| thread.role.set(Role::Sweeper));
}

pub(super) fn is_sweeper() -> bool {
    role() == Role::Sweeper
}

/// Takes everything out of the queue, and returns a closure that runs it.
pub(super) fn take_all(py: Python<'_>) -> impl FnOnce() {
    let all = PENDING.drain();
    move || all.for_each(|queued| queued.deferred.run(py))
}

/// Runs the work that other threads have deferred.
#[inline]
pub(crate) fn drain_releases(py: Python<'_>) {
    drain_if_pending(py, runtime());
}

#[inline]
pub(super) fn drain_if_pending(_: Python<'_>, runtime: &Runtime) {
    if runtime.has_pending_work() {
        // SAFETY: the `Python` parameter proves that the thread is attached.
        unsafe { (runtime.drain)() }
    }
}
