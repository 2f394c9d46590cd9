//! The process's gate. Without a GIL it has many doors, so that threads share no cache line.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use super::gate::{Epoch, Gate};

const DOORS: usize = if cfg!(Py_GIL_DISABLED) { 64 } else { 1 };

#[repr(align(128))]
struct Door(Gate);

/// Only those of the copy of dlbridge whose runtime is in use matter.
static ALL: [Door; DOORS] = [const { Door(Gate(AtomicU64::new(0))) }; DOORS];

/// Proof of having entered.
// Packed, so that a `Pass` is one word.
#[repr(C, packed)]
#[derive(Clone, Copy, Default)]
pub(super) struct Ticket {
    epoch: Epoch,
    door: u8,
}

#[inline]
fn own_door() -> u8 {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    thread_local!(static OWN: u8 = NEXT.fetch_add(1, Ordering::Relaxed));
    if DOORS == 1 { 0 } else { OWN.with(|door| *door) }
}

#[inline]
fn gate(door: u8) -> &'static Gate {
    &ALL[usize::from(door) & (DOORS - 1)].0
}

/// Enters, unless the gate is closed. Each entry needs one [`leave`].
#[inline]
pub(super) fn enter() -> Option<Ticket> {
    let door = own_door();
    gate(door).enter().map(|epoch| Ticket { epoch, door })
}

#[inline]
pub(super) fn leave(ticket: Ticket) {
    gate(ticket.door).leave(ticket.epoch);
}

/// Lets nobody else in, and waits for those inside as long as `pause` returns `true`.
pub(super) fn close(mut pause: impl FnMut() -> bool) {
    ALL.iter().for_each(|door| door.0.close(|| false));
    ALL.iter().for_each(|door| door.0.close(&mut pause));
}

/// Forgets the threads in flight, which stayed with the parent.
pub(super) fn reset_after_fork() {
    ALL.iter().for_each(|door| door.0.reset_after_fork());
}
