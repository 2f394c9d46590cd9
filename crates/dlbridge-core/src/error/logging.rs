//! Logs a `py_func`'s error once.
//!
//! The `py_func` only marks the error as one to log. The first Rust caller that receives the error
//! logs it, because each extension has a `tracing` subscriber of its own.

use std::sync::atomic::Ordering::Relaxed;

use super::{Error, Status};

const NOT_ASKED: u8 = 0;
const ASKED: u8 = 1;
const LOGGED: u8 = 2;

impl Error {
    /// Whether this is a real failure. The end of a sequence (`StopIteration`) and Python's exit
    /// are not.
    pub fn is_worth_logging(&self) -> bool {
        self.status() != Status::OutOfRange && !self.is_shutdown()
    }

    #[doc(hidden)]
    pub fn request_logging(&self) {
        let _ = self.logging().compare_exchange(NOT_ASKED, ASKED, Relaxed, Relaxed);
    }

    #[doc(hidden)]
    #[inline]
    pub fn has_been_logged(&self) -> bool {
        self.logging().load(Relaxed) == LOGGED
    }

    #[cold]
    #[doc(hidden)]
    pub fn log_if_requested(&self) {
        let claim = |state| (state == ASKED).then_some(LOGGED);
        if self.logging().fetch_update(Relaxed, Relaxed, claim).is_ok() {
            tracing::warn!(target: "dlbridge", status = %self.status(), "py_func failed: {self:?}");
        }
    }
}
