//! Releases the GIL while Rust code runs.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;

use dlbridge_core::for_python::{Object, Task, Work, set_detach};
use dlbridge_core::{Error, Value};
use pyo3::Python;

use super::borrowed::anchor_all;
use super::release::draining_after;
use super::{is_attached, run_when_attached, runtime};
use crate::cpython::entry::attached;
use crate::cpython::sparing_exception;

/// Runs `body` without the GIL, and then runs the releases that were deferred meanwhile.
#[inline(always)]
pub(crate) fn without_gil<R: Send>(py: Python<'_>, body: impl FnOnce() -> R + Send) -> R {
    // Nothing unwinds before `body` runs. To provide for that, the compiler would copy all its views.
    let body = ManuallyDrop::new(body);
    draining_after(
        py,
        #[inline(always)]
        || {
            py.detach(
                #[inline(always)]
                || ManuallyDrop::into_inner(body)(),
            )
        },
    )
}

/// Lets other copies of dlbridge release the GIL through this one; see [`without_gil_for`].
pub(crate) fn lend_detach() {
    unsafe extern "C" fn detach(work: Work, argument: *mut c_void) {
        let argument = argument.expose_provenance();
        // SAFETY: `without_gil_for` calls this with the GIL, and with an `argument` that fits
        // `work`. `py.detach` runs it on the same thread, so it need not be `Send`.
        unsafe {
            attached(|py| py.detach(|| work(std::ptr::with_exposed_provenance_mut(argument))))
        }
    }
    set_detach(detach);
}

/// Like [`without_gil`], for a `body` that runs code of the extension that made `object`.
///
/// That extension releases the GIL itself, so that its PyO3 knows. One of revision 0 has no other
/// way to learn of it; see [`pyo3_record`](super::pyo3_record). `body` must not panic.
pub(crate) fn without_gil_for<R: Send>(
    py: Python<'_>,
    object: Object,
    body: impl FnOnce(Object) -> R + Send,
) -> R {
    unsafe extern "C" fn run(body: *mut c_void) {
        // SAFETY: the argument is the closure below, which outlives this call.
        unsafe { (*body.cast::<&mut dyn FnMut()>())() }
    }
    let Some(detach) = object.makers_detach() else { return without_gil(py, || body(object)) };
    let (mut pending, mut result) = (Some((body, object)), None);
    let mut once: &mut dyn FnMut() =
        &mut || result = pending.take().map(|(body, object)| body(object));
    // SAFETY: the thread is attached, and `run` matches its argument.
    draining_after(py, || unsafe { detach(run, (&raw mut once).cast()) });
    result.expect("the work has run")
}

/// Runs a task of the core that is about to wait, without the GIL.
pub(crate) extern "C" fn run_detached(task: Task<'_>) -> Option<Error> {
    struct Sendable<'a>(Task<'a>);
    // SAFETY: the core passes this hook only closures that are `Send`.
    unsafe impl Send for Sendable<'_> {}
    let task = Sendable(task);
    let run = move || { task }.0.run();
    if !is_attached() {
        run();
        return None;
    }
    // SAFETY: the thread is attached. Others are about to run Python in the middle of its call.
    unsafe { attached(|py| anchor_all(py).map(|()| without_gil(py, run))) }.err()
}

/// Drops a value that Python has let go of.
///
/// A user's destructor runs without the GIL, since it may join a thread that is waiting for it.
#[inline]
pub(crate) fn release_value(py: Python<'_>, value: Value) {
    if let Ok(object) = value.into_object()
        && object.drop_may_block()
        && let Some(last) = object.drop_unless_last()
    {
        sparing_exception(py, || without_gil_for(py, last, Object::drop_here));
    }
}

/// Like [`release_value`], on a thread that may or may not have the GIL.
pub(crate) extern "C" fn release_unlocked(object: Object) {
    if is_attached() {
        run_when_attached(move |py| release_value(py, object.into()));
    }
}

/// Drops another library's object. It may hold a Python object, and its deleter may then wait for
/// the GIL or crash after the exit, so a thread without the GIL leaves it in the queue.
pub(crate) extern "C" fn release_foreign(object: Object) {
    if is_attached() {
        return object.drop_here();
    }
    // A loop that calls a C++ function may drop any number of large results before its call ends.
    if runtime().has_pending_work() {
        runtime().schedule_sweep();
    }
    run_when_attached(move |py| release_value(py, object.into()));
}
