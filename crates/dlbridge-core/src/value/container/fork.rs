//! Makes a `fork` wait until no thread is in the middle of using a container.
//!
//! The child has only the forking thread, so it would find such a container locked for good, and
//! perhaps half changed. A fork cannot take the lock of every container. It takes a few gates
//! instead, one of which a thread holds around any container's own lock.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::process::registry;
use crate::sys::fork::at_fork;
use crate::sys::lock::SpinLock;

/// Each has a cache line to itself, so that threads on different containers rarely meet.
#[repr(align(64))]
struct Gate(SpinLock);

static GATES: [Gate; 61] = [const { Gate(SpinLock::new()) }; 61];
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

/// Runs `section` under a container's `lock`. It must not take the lock of another container.
#[inline]
pub(super) fn with_lock<R>(lock: &SpinLock, section: impl FnOnce() -> R) -> R {
    if !IS_WATCHING.load(Ordering::Relaxed) {
        watch_forks();
    }
    GATES[std::ptr::from_ref(lock).addr() % GATES.len()].0.with(|| lock.with(section))
}

#[cold]
fn watch_forks() {
    extern "C" fn close() {
        GATES.iter().for_each(|gate| gate.0.acquire());
    }
    extern "C" fn open() {
        GATES.iter().for_each(|gate| gate.0.release());
    }
    if !IS_WATCHING.swap(true, Ordering::Relaxed) {
        // A fork also takes the lock of the registry, which is a dict, and must take the gates
        // first as everyone does. The handler that is registered last runs first.
        registry::local_globals();
        at_fork(Some(close), Some(open), Some(open));
    }
}
