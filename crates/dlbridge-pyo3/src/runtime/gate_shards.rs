//! The process's gate. A free-threaded build splits it into shards, each a [`Gate`] on its own
//! cache line, so that threads do not all write to one word.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use super::gate::{Epoch, Gate};

const SHARDS: usize = if cfg!(Py_GIL_DISABLED) { 64 } else { 1 };

#[repr(align(128))]
struct GateShard(Gate);

/// Every copy of dlbridge has these, but only the copy that owns the runtime table uses its own.
static ALL: [GateShard; SHARDS] = [const { GateShard(Gate(AtomicU64::new(0))) }; SHARDS];

/// Says which shard a thread entered, and in which epoch, for [`leave`].
// Packed, so that an `Attachment` fits in eight bytes.
#[repr(C, packed)]
#[derive(Clone, Copy, Default)]
pub(super) struct GateToken {
    epoch: Epoch,
    shard: u8,
}

#[inline]
fn own_shard() -> u8 {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    thread_local!(static OWN: u8 = NEXT.fetch_add(1, Ordering::Relaxed));
    if SHARDS == 1 { 0 } else { OWN.with(|shard| *shard) }
}

#[inline]
fn gate(shard: u8) -> &'static Gate {
    &ALL[usize::from(shard) & (SHARDS - 1)].0
}

/// Enters, unless the gate is closed. Each entry needs one [`leave`].
#[inline]
pub(super) fn enter() -> Option<GateToken> {
    let shard = own_shard();
    gate(shard).enter().map(|epoch| GateToken { epoch, shard })
}

#[inline]
pub(super) fn leave(token: GateToken) {
    gate(token.shard).leave(token.epoch);
}

/// Lets nobody else in, and waits for those inside as long as `pause` returns `true`.
pub(super) fn close(mut pause: impl FnMut() -> bool) {
    ALL.iter().for_each(|shard| shard.0.close(|| false));
    ALL.iter().for_each(|shard| shard.0.close(&mut pause));
}

/// Resets the counts in the child of a fork, where the parent's other threads do not exist.
pub(super) fn reset_after_fork() {
    ALL.iter().for_each(|shard| shard.0.reset_after_fork());
}
