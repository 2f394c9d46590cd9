//! A lock with a C layout.

use std::sync::atomic::{AtomicBool, Ordering};

/// A one-byte lock for short sections that neither wait nor drop values.
///
/// The standard library's `Mutex` will not do: separately built copies of dlbridge take this
/// lock on each other's objects, and `fork` handlers hold it without a guard.
#[repr(transparent)]
#[derive(Default)]
pub struct SpinLock(AtomicBool);

impl SpinLock {
    /// An unlocked lock.
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// Runs `section` under the lock.
    #[inline]
    pub fn with<R>(&self, section: impl FnOnce() -> R) -> R {
        struct Held<'a>(&'a SpinLock);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                self.0.release();
            }
        }
        self.acquire();
        let _held = Held(self);
        section()
    }

    #[inline]
    pub(crate) fn acquire(&self) {
        if self.0.swap(true, Ordering::Acquire) {
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        // A holder that is running lets go within this many tries. Yielding at once would cost a
        // whole time slice on a busy machine.
        let mut spins = 0..100;
        while self.0.load(Ordering::Relaxed) || self.0.swap(true, Ordering::Acquire) {
            spins.next().map_or_else(std::thread::yield_now, |_| std::hint::spin_loop());
        }
    }

    #[inline]
    pub(crate) fn release(&self) {
        self.0.store(false, Ordering::Release);
    }
}
