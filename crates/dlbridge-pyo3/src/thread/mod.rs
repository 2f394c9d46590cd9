//! Reaching Python from any thread, up to and past its exit.

mod attach;
pub(crate) mod gate;
mod held;
pub(crate) mod release;

pub(crate) use self::attach::{Pass, attach, detach, is_attached, with_python};
pub(crate) use self::held::{DropAttached, Held};

use dlbridge_core::{Error, Result};
use pyo3::Python;

/// Runs `body` without the GIL, and then releases what was dropped meanwhile.
#[inline]
pub(crate) fn without_gil<R: Send>(py: Python<'_>, body: impl FnOnce() -> R + Send) -> R {
    let result = py.detach(body);
    release::drain_if_pending(py);
    result
}

/// Fails before the stack overflows, which Python's own limit does not prevent on small stacks.
#[inline]
pub(crate) fn check_stack() -> Result<()> {
    const RESERVE: usize = 48 << 10;
    // Nothing is known of a stack that is not the thread's own, such as a coroutine's; it reads 0.
    match stacker::remaining_stack() {
        Some(1..RESERVE) => {
            Err(Error::new("RecursionError", "the stack is too deep for another call"))
        }
        _ => Ok(()),
    }
}
