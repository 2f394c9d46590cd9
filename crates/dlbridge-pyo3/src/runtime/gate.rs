//! The gate that threads pass on their way to the GIL. It closes when Python exits.

use std::sync::atomic::Ordering;

use super::atomic::AtomicU64;

const IN_FLIGHT: u64 = u32::MAX as u64;
const CLOSED: u64 = 1 << 32;
const ONE_EPOCH: u64 = 1 << 33;

/// One word, which starts as 0. Bits 0 to 31 count the threads inside, and bit 32 says that the
/// gate is closed. The rest is the epoch, which goes up by one whenever the count is reset.
///
/// Entering and closing change the same word, so a thread is either refused or seen by `close`.
pub(crate) struct Gate(pub AtomicU64);

/// The epoch in which a thread entered. [`Gate::leave`] must not subtract an entry that a reset has
/// already forgotten.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Epoch(u32);

fn epoch_of(state: u64) -> u32 {
    (state / ONE_EPOCH) as u32
}

impl Gate {
    /// Enters, unless the gate is closed. Each entry needs one [`Gate::leave`].
    #[inline]
    pub fn enter(&self) -> Option<Epoch> {
        let enter = |state| (state & CLOSED == 0).then_some(state + 1);
        let before = self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, enter).ok()?;
        Some(Epoch(epoch_of(before)))
    }

    #[inline]
    pub fn leave(&self, entered: Epoch) {
        if epoch_of(self.0.load(Ordering::Relaxed)) == entered.0 {
            self.0.fetch_sub(1, Ordering::Release);
        }
    }

    /// Lets nobody else in, and waits for those inside as long as `pause` returns `true`.
    pub fn close(&self, mut pause: impl FnMut() -> bool) {
        self.0.fetch_or(CLOSED, Ordering::AcqRel);
        while self.0.load(Ordering::Acquire) & IN_FLIGHT != 0 && pause() {}
    }

    /// Forgets those inside, who will never leave. No other thread may be entering or leaving.
    pub fn reset(&self) {
        let reset = |state: u64| Some((state & !IN_FLIGHT).wrapping_add(ONE_EPOCH));
        let _ = self.0.fetch_update(Ordering::Release, Ordering::Relaxed, reset);
    }
}
