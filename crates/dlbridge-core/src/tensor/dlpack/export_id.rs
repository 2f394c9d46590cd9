//! Numbers for exported tensors, by which one can ask whether a tensor's deleter has run. A number
//! owns nothing, so whoever holds it has nothing to free.
//!
//! A consumer that fails may run the deleter and still leave its capsule looking unused, as
//! TensorFlow and torch 2.9 do. The capsule cannot keep the export alive to find out, since other
//! consumers clear its destructor.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::sys::fork::at_fork;
use crate::sys::lock::SpinLock;

/// The number of one export, which no other of this copy of dlbridge will ever have.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExportId(pub NonZero<usize>);

fn with_open<R>(section: impl FnOnce(&mut BTreeSet<ExportId>) -> R) -> R {
    // The fork handlers must hold the lock across a fork, which they cannot do with a `Mutex`. So
    // the spin lock does the locking, and the `Mutex`, taken only under it, gives safe access.
    static LOCK: SpinLock = SpinLock::new();
    static OPEN: Mutex<BTreeSet<ExportId>> = Mutex::new(BTreeSet::new());
    static FORK_HANDLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn acquire() {
        LOCK.acquire();
    }
    extern "C" fn release() {
        LOCK.release();
    }
    if !FORK_HANDLED.load(Ordering::Relaxed) && !FORK_HANDLED.swap(true, Ordering::Relaxed) {
        at_fork(Some(acquire), Some(release), Some(release));
    }
    LOCK.with(|| section(&mut OPEN.lock().unwrap_or_else(PoisonError::into_inner)))
}

impl ExportId {
    pub(in crate::tensor) fn open() -> Self {
        static ISSUED: AtomicUsize = AtomicUsize::new(0);
        let new =
            Self(NonZero::<usize>::MIN.saturating_add(ISSUED.fetch_add(1, Ordering::Relaxed)));
        with_open(|open| open.insert(new));
        new
    }

    #[inline(never)]
    pub(in crate::tensor) fn close(self) {
        with_open(|open| open.remove(&self));
    }

    /// Whether the export's deleter has yet to run.
    pub fn is_open(self) -> bool {
        with_open(|open| open.contains(&self))
    }
}
