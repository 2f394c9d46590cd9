//! Fails before the stack overflows, which Python's own limit does not prevent on small stacks.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use dlbridge_core::for_python::is_initial_thread;
use dlbridge_core::{Error, Result};

const RESERVE: usize = 48 << 10;

thread_local! {
    /// The start and length of a part of this thread's stack that is known to leave enough room.
    static SAFE_RANGE: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// The top of the initial thread's range, since a shared library reaches a thread-local only by a
/// call. That stack is never freed, so no other thread's addresses come to lie there.
static INITIAL_RANGE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

#[inline(always)]
pub(crate) fn check_stack() -> Result<()> {
    let local = MaybeUninit::<u8>::uninit();
    let is_safe = |(start, length)| (&raw const local).addr().wrapping_sub(start) < length;
    let [start, length] = &INITIAL_RANGE;
    if is_safe((start.load(Relaxed), length.load(Relaxed))) || is_safe(SAFE_RANGE.get()) {
        return Ok(());
    }
    measure()
}

#[cold]
#[inline(never)]
fn measure() -> Result<()> {
    /// The caller's local lies above this frame, so the safe range extends this far upwards to
    /// include it. A caller with a larger frame than this is merely measured again.
    const FRAMES: usize = 16 << 10;
    // Nothing is known of a stack that is not the thread's own, such as a coroutine's; it reads 0.
    match stacker::remaining_stack() {
        Some(1..RESERVE) => {
            return Err(Error::new("RecursionError", "the stack is too deep for another call"));
        }
        Some(remaining @ RESERVE..) => {
            let (here, room) = (psm::stack_pointer().addr(), remaining - RESERVE);
            SAFE_RANGE.set((here.saturating_sub(room), room + FRAMES));
            if is_initial_thread() {
                // A stack without a limit is said to reach down over memory that others may get.
                let room = room.min(1 << 20);
                INITIAL_RANGE[0].store(here.saturating_sub(room), Relaxed);
                INITIAL_RANGE[1].store(room + FRAMES, Relaxed);
            }
        }
        _ => {}
    }
    Ok(())
}
