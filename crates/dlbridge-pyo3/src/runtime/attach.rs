//! Takes the GIL on any thread. A native thread keeps its Python thread state until it ends.
//!
//! This asks CPython whether the thread is attached. PyO3 keeps its own record of that, but each
//! extension has a separate one, which is wrong once another extension has released the GIL.
#![allow(unsafe_code)]

use std::cell::Cell;

use dlbridge_core::{Error, Result};
use pyo3::{Python, ffi};

use super::gate_shards::{self, GateToken};
use super::{borrowed, release, tracers};
use crate::cpython::entry::attached;
use crate::runtime::{Runtime, runtime};

#[inline]
pub(crate) fn is_attached() -> bool {
    // SAFETY: both calls work on any thread at any time.
    unsafe {
        let current = ffi::compat::PyThreadState_GetUnchecked();
        // Before 3.12 that is the state of whichever thread has the GIL.
        !current.is_null() && (cfg!(Py_3_12) || current == ffi::PyGILState_GetThisThreadState())
    }
}

/// What [`detach`] needs to undo [`attach`].
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Attachment {
    token: GateToken,
    granted: bool,
    /// [`detach`] must also destroy the thread state. This is set when the thread is already
    /// running its thread-local destructors, so that [`ThreadStateOwner`] cannot do it later.
    temporary: bool,
}

/// Ends the thread state that [`attach`] made, when the thread ends.
struct ThreadStateOwner(Cell<bool>);

thread_local! {
    static STATE_OWNER: ThreadStateOwner = const { ThreadStateOwner(Cell::new(false)) };
}

/// Whether this thread has a Python thread state that [`attach`] did not make.
pub(crate) fn is_python_thread() -> bool {
    // SAFETY: the call works on any thread at any time.
    let has_state = !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null();
    has_state && STATE_OWNER.try_with(|owner| !owner.0.get()).unwrap_or(false)
}

/// Whether this is a native thread, and [`attach`] has made its thread state.
pub(crate) extern "C" fn is_callback_thread() -> bool {
    STATE_OWNER.try_with(|owner| owner.0.get()).unwrap_or(false)
}

impl Drop for ThreadStateOwner {
    fn drop(&mut self) {
        // SAFETY: `attach` is called only if the thread is not attached, and its result goes
        // to `detach`. The thread's first `attach` made the thread state with a
        // `PyGILState_Ensure` that was never matched. `temporary` makes `detach` call the matching
        // `PyGILState_Release`, which destroys the state.
        unsafe {
            if self.0.get() && !is_attached() && !ffi::PyGILState_GetThisThreadState().is_null() {
                let attachment = attach();
                if attachment.granted {
                    // This is the last chance to release here what this thread has dropped.
                    release::drain_if_pending(Python::assume_attached(), runtime());
                }
                detach(Attachment { temporary: true, ..attachment });
            }
        }
    }
}

/// # Safety
/// The thread must not be attached, and must pass the result to [`detach`].
pub(crate) unsafe extern "C" fn attach() -> Attachment {
    let Some(token) = gate_shards::enter() else { return Attachment::default() };
    // SAFETY: Python closes the gate before it finalizes, and waits for the threads inside, so the
    // thread state is valid here. That wait has a time limit; see `close_gate`. The caller promises
    // that the thread is not attached already.
    unsafe {
        let state = ffi::PyGILState_GetThisThreadState();
        if state.is_null() {
            return attach_for_the_first_time(token);
        }
        ffi::PyEval_RestoreThread(state);
        tracers::keep_up(Python::assume_attached());
    }
    Attachment { token, granted: true, temporary: false }
}

/// # Safety
/// The thread must be inside the gate, and have no thread state.
#[cold]
unsafe fn attach_for_the_first_time(token: GateToken) -> Attachment {
    // SAFETY: the caller's promise. An exit that skips `atexit` never closes the gate, so
    // `Py_IsInitialized` is checked as well.
    unsafe {
        if ffi::Py_IsInitialized() == 0 {
            gate_shards::leave(token);
            return Attachment::default();
        }
        ffi::PyGILState_Ensure();
    }
    let temporary = STATE_OWNER.try_with(|owner| owner.0.set(true)).is_err();
    // SAFETY: the thread is attached now.
    unsafe { attached(tracers::welcome_thread) };
    Attachment { token, granted: true, temporary }
}

/// # Safety
/// `attachment` must be this thread's latest from [`attach`].
pub(crate) unsafe extern "C" fn detach(attachment: Attachment) {
    if !attachment.granted {
        return;
    }
    // SAFETY: the attachment says that the thread is attached, and how.
    unsafe {
        if attachment.temporary {
            ffi::PyGILState_Release(ffi::PyGILState_STATE::PyGILState_UNLOCKED);
        } else {
            ffi::PyEval_SaveThread();
        }
    }
    gate_shards::leave(attachment.token);
}

/// Copies of revision 0 call this around conversions that run Python.
pub(crate) extern "C" fn enter_gate() -> Attachment {
    gate_shards::enter().map_or_else(Attachment::default, |token| Attachment {
        token,
        granted: true,
        temporary: false,
    })
}

pub(crate) extern "C" fn leave_gate(attachment: Attachment) {
    if attachment.granted {
        gate_shards::leave(attachment.token);
    }
}

/// Runs `body` with the GIL, unless Python is shutting down.
#[inline(always)]
pub(crate) fn with_python<R>(body: impl for<'py> FnOnce(Python<'py>) -> Result<R>) -> Result<R> {
    visit_python(
        #[inline(always)]
        |py, _| body(py),
    )
}

/// Like [`with_python`]. `body` is also told whether the thread had the GIL before.
#[inline(always)]
pub(crate) fn visit_python<R>(
    body: impl for<'py> FnOnce(Python<'py>, bool) -> Result<R>,
) -> Result<R> {
    /// Remembers the table that attached the thread, since this copy may switch to another copy's
    /// table before the guard is dropped.
    struct Attached(Attachment, &'static Runtime);
    impl Drop for Attached {
        #[inline]
        fn drop(&mut self) {
            if self.0.granted {
                // SAFETY: guards nest, so this is the thread's latest attachment.
                unsafe { (self.1.detach)(self.0) }
            }
        }
    }

    let (was_attached, runtime) = (is_attached(), runtime());
    // SAFETY: the thread is not attached, and the guard detaches.
    let attach = || unsafe { (runtime.attach)() };
    let guard = Attached(if was_attached { Attachment::default() } else { attach() }, runtime);
    if !guard.0.granted && (!was_attached || runtime.is_closed()) {
        return Err(Error::shutdown());
    }
    // SAFETY: the thread is attached until the guard is dropped.
    let py = unsafe { attached(|py| py) };
    borrowed::anchor_all(py)?;
    release::drain_if_pending(py, runtime);
    body(py, was_attached)
}

/// Like [`with_python`], but a thread that has the GIL is not refused during the exit.
pub(crate) fn with_python_even_at_exit<R>(body: impl FnOnce(Python<'_>) -> R) -> Result<R> {
    if is_attached() {
        // SAFETY: the thread is attached.
        return Ok(unsafe { attached(body) });
    }
    with_python(|py| Ok(body(py)))
}
