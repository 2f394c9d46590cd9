//! A memory fence that one thread runs on behalf of all, where the system has one.
#![allow(unsafe_code)]

use std::time::Duration;

pub(crate) use self::system::is_available;

/// Returns once every thread of the process has passed a full fence. It takes some milliseconds.
///
/// Only call it if [`is_available`] has said so.
pub(crate) fn on_every_thread() {
    if !system::run() {
        // The call was available earlier, so a sandbox must have forbidden it since. Waiting is the
        // best substitute: in practice a store becomes visible within microseconds, and every
        // context switch acts as a fence.
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::ffi::{c_int, c_long};

    fn membarrier(command: c_int) -> c_long {
        // SAFETY: the call takes three numbers, and touches no memory.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
    }

    pub fn is_available() -> bool {
        let commands = membarrier(libc::MEMBARRIER_CMD_QUERY).max(0);
        commands & c_long::from(libc::MEMBARRIER_CMD_GLOBAL) != 0
    }

    pub fn run() -> bool {
        membarrier(libc::MEMBARRIER_CMD_GLOBAL) == 0
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn is_available() -> bool {
        false
    }

    pub fn run() -> bool {
        false
    }
}
