//! The process's gate, which is split into shards: a [`Gate`] for each thread.
//!
//! Threads then do not all write to one word. It also tells whose entries are whose. A greenlet can
//! stay parked inside the gate for good, and the exit must not wait for one whose thread has ended
//! or is the very thread that exits.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::gate::{Epoch, Gate};

#[repr(align(128))]
struct Shard {
    gate: Gate,
    is_taken: AtomicBool,
}

/// Every copy of dlbridge has these, but only the copy that owns the runtime table uses its own.
static ALL: [Shard; 256] =
    [const { Shard { gate: Gate(AtomicU64::new(0)), is_taken: AtomicBool::new(false) } }; 256];

/// The shard for threads that find all the others taken, or that are ending.
const COMMON: u8 = 0;

/// Says which shard a thread entered, and in which epoch, for [`leave`].
// Packed, so that an `Attachment` fits in eight bytes.
#[repr(C, packed)]
#[derive(Clone, Copy, Default)]
pub(super) struct GateToken {
    epoch: Epoch,
    shard: u8,
}

/// Gives a thread's shard back when the thread ends.
struct Lease(u8);

thread_local! {
    /// Repeats what `LEASE` holds. Having no destructor, it is faster to read.
    static OWN: Cell<Option<u8>> = const { Cell::new(None) };
    static LEASE: Lease = Lease::take();
}

impl Lease {
    fn take() -> Self {
        let take = |&index: &u8| !shard(index).is_taken.swap(true, Ordering::Acquire);
        Self((COMMON + 1..=u8::MAX).find(take).unwrap_or(COMMON))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        OWN.set(Some(COMMON));
        if self.0 != COMMON {
            shard(self.0).gate.reset();
            shard(self.0).is_taken.store(false, Ordering::Release);
        }
    }
}

#[inline]
fn own_shard() -> u8 {
    #[cold]
    fn lease() -> u8 {
        let index = LEASE.try_with(|lease| lease.0).unwrap_or(COMMON);
        OWN.set(Some(index));
        index
    }
    OWN.get().unwrap_or_else(lease)
}

#[inline]
fn shard(index: u8) -> &'static Shard {
    &ALL[usize::from(index)]
}

/// Enters, unless the gate is closed. Each entry needs one [`leave`].
#[inline]
pub(super) fn enter() -> Option<GateToken> {
    let index = own_shard();
    shard(index).gate.enter().map(|epoch| GateToken { epoch, shard: index })
}

#[inline]
pub(super) fn leave(token: GateToken) {
    shard(token.shard).gate.leave(token.epoch);
}

/// Lets nobody else in, and waits for the other threads inside as long as `pause` returns `true`.
pub(super) fn close(mut pause: impl FnMut() -> bool) {
    ALL.iter().for_each(|shard| shard.gate.close(|| false));
    if let Some(own) = OWN.get().filter(|&own| own != COMMON) {
        shard(own).gate.reset();
    }
    ALL.iter().for_each(|shard| shard.gate.close(&mut pause));
}

/// Resets the shards in the child of a fork, where the parent's other threads do not exist.
pub(super) fn reset_after_fork() {
    for index in 0..=u8::MAX {
        shard(index).gate.reset();
        shard(index).is_taken.store(OWN.get() == Some(index), Ordering::Relaxed);
    }
}
