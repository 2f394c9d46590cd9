//! The gate that threads pass on their way to the GIL. It closes when Python exits.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// How long the exit waits for callbacks in flight. One may be blocked for good.
const PATIENCE: Duration = Duration::from_secs(3);

const IN_FLIGHT: u64 = u32::MAX as u64;
const CLOSED: u64 = 1 << 32;
const ONE_EPOCH: u64 = 1 << 33;

/// One word: how many threads are in flight, whether the gate is closed, and the fork epoch.
pub(crate) struct Gate(AtomicU64);

/// Proof of having entered, which a fork makes stale.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Epoch(u32);

fn epoch_of(state: u64) -> u32 {
    (state / ONE_EPOCH) as u32
}

/// The process's gate, in the copy of dlbridge whose runtime is in use.
pub(crate) static GATE: Gate = Gate::new();

impl Gate {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Enters, unless the gate is closed. Each entry needs one [`Gate::leave`].
    #[inline]
    pub fn enter(&self) -> Option<Epoch> {
        let enter = |state| (state & CLOSED == 0).then_some(state + 1);
        self.0
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, enter)
            .ok()
            .map(|state| Epoch(epoch_of(state)))
    }

    #[inline]
    pub fn leave(&self, entered: Epoch) {
        if epoch_of(self.0.load(Ordering::Relaxed)) == entered.0 {
            self.0.fetch_sub(1, Ordering::Release);
        }
    }

    /// Lets nobody else in, and waits for those inside.
    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Ordering::AcqRel);
        let deadline = Instant::now() + PATIENCE;
        while self.0.load(Ordering::Acquire) & IN_FLIGHT != 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Forgets the threads in flight, which stayed with the parent.
    pub fn reset_after_fork(&self) {
        let state = self.0.load(Ordering::Relaxed);
        self.0.store((state & !IN_FLIGHT).wrapping_add(ONE_EPOCH), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn closing_waits_for_those_inside_and_refuses_the_rest() {
        let (gate, finished) = (Gate::new(), AtomicBool::new(false));
        let entered = gate.enter().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while let Some(again) = gate.enter() {
                    gate.leave(again);
                }
                finished.store(true, Ordering::Relaxed);
                gate.leave(entered);
            });
            gate.close();
            assert!(finished.load(Ordering::Relaxed));
        });
    }

    #[test]
    fn leaving_after_a_fork_does_not_count() {
        let gate = Gate::new();
        let before_fork = gate.enter().unwrap();
        gate.reset_after_fork();
        gate.leave(before_fork);
        assert_eq!(gate.0.load(Ordering::Relaxed) & (IN_FLIGHT | CLOSED), 0);
    }
}
