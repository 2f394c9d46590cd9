//! Lets a long native call notice Ctrl-C.

use std::cell::Cell;
use std::time::{Duration, Instant};

use dlbridge_core::Error;
use dlbridge_core::for_python::catch_panic;

use crate::cpython::OrError;
use crate::runtime::{is_python_thread, with_python};

pub(crate) extern "C" fn check_interrupt() -> Option<Error> {
    /// Taking the GIL can cost a whole switch interval, so it is not done on every check.
    const INTERVAL: Duration = Duration::from_millis(20);
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });

    let now = Instant::now();
    if !is_python_thread() || LAST.get().is_some_and(|last| now - last < INTERVAL) {
        return None;
    }
    LAST.set(Some(now));
    catch_panic(|| with_python(|py| py.check_signals().or_error(py))).err()
}
