//! Waits for an instance's lock: in the order of arrival, without the GIL, and never for ever.
//!
//! Each thread lists the locks that it holds, and publishes that list only while it waits. That is
//! enough to find a deadlock, since every thread in one waits.

use std::cell::RefCell;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::word::{Access, Word};
use crate::convert::Read;
use crate::error::Reason;
use crate::process::host;
use crate::sys::clock::process_time;
use crate::sys::fork::generation;
use crate::{Error, Mismatch, Result, check_interrupt, is_exiting};

/// How often a wait looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(25);
/// A lock that is not released for this long may be waiting for the waiter itself.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same, for a process that is busy meanwhile.
const PATIENCE_WHILE_BUSY: Duration = Duration::from_secs(60);

/// The address of a lock's word, and what a thread has or wants of it.
pub(super) type Claim = (usize, Access);

fn conflicts(held: &[Claim], (lock, access): Claim) -> bool {
    held.iter().any(|&(other, other_access)| other == lock && access.excludes(other_access))
}

thread_local! {
    static HELD: RefCell<Vec<Claim>> = const { RefCell::new(Vec::new()) };
    /// The claims of the async methods that this thread has started. They count as its own, since
    /// it runs the event loop that they need in order to end.
    static LASTING: RefCell<Vec<Weak<Claim>>> = const { RefCell::new(Vec::new()) };
}

struct Waiter {
    ticket: u64,
    thread: Thread,
    wants: Claim,
    held: Vec<Claim>,
    /// When the lock was last seen to become free, or else when the wait began.
    since: Instant,
}

/// Everyone who waits for any lock, in the order of arrival.
#[derive(Default)]
struct Queue {
    waiters: Vec<Waiter>,
    tickets: u64,
}

/// A forked child has none of the waiters and maybe no usable mutex, so it starts another queue.
struct QueueOfProcess {
    generation: u16,
    queue: Mutex<Queue>,
    in_child: OnceLock<Box<Self>>,
}

fn queue() -> MutexGuard<'static, Queue> {
    static FIRST: OnceLock<Box<QueueOfProcess>> = OnceLock::new();
    let (generation, mut place) = (generation(), &FIRST);
    loop {
        let new =
            || QueueOfProcess { generation, queue: Mutex::default(), in_child: OnceLock::new() };
        let found = place.get_or_init(|| new().into());
        if found.generation == generation {
            return found.queue.lock().unwrap_or_else(PoisonError::into_inner);
        }
        place = &found.in_child;
    }
}

impl Queue {
    fn first_for(&self, lock: usize) -> Option<&Waiter> {
        self.waiters.iter().find(|waiter| waiter.wants.0 == lock)
    }

    /// Whether a thread that holds `held` would, by waiting for `wants`, wait for itself.
    fn would_deadlock(&self, held: &[Claim], wants: Claim) -> bool {
        let mut others: Vec<_> = self.waiters.iter().collect();
        let mut awaited = vec![wants];
        while let Some(claim) = awaited.pop() {
            if conflicts(held, claim) {
                return true;
            }
            let holders = others.extract_if(.., |other| conflicts(&other.held, claim));
            awaited.extend(holders.map(|holder| holder.wants));
        }
        false
    }
}

/// Takes the lock, and lists it as held by this thread.
#[inline]
pub(super) fn acquire(word: &Word, access: Access) -> Read<()> {
    let claim = (ptr::from_ref(word).addr(), access);
    if !word.take(access, false) {
        acquire_slowly(word, claim)?;
    }
    let _ = HELD.try_with(|held| held.borrow_mut().push(claim));
    Ok(())
}

/// Follows [`Word::release`], whose result is `must_wake`.
#[inline]
pub(super) fn released(lock: usize, access: Access, must_wake: bool) {
    // Guards, and the calls of greenlets, may end in any order.
    let _ = HELD.try_with(|held| {
        let mut held = held.borrow_mut();
        held.iter().rposition(|&claim| claim == (lock, access)).map(|at| held.swap_remove(at))
    });
    if must_wake {
        wake(lock);
    }
}

/// Lists a claim that this thread holds until the result is dropped, on whichever thread.
pub(super) fn make_lasting(claim: Claim) -> Arc<Claim> {
    released(claim.0, claim.1, false);
    let claim = Arc::new(claim);
    let _ = LASTING.try_with(|lasting| {
        let mut lasting = lasting.borrow_mut();
        if lasting.len() == lasting.capacity() {
            lasting.retain(|claim| claim.strong_count() > 0);
            // With this much room, the sweeps take constant time for each claim.
            let live = lasting.len();
            lasting.reserve(live);
        }
        lasting.push(Arc::downgrade(&claim));
    });
    claim
}

fn lasting_claims() -> Vec<Claim> {
    let live = |all: &RefCell<Vec<Weak<Claim>>>| {
        all.borrow().iter().filter_map(|claim| Some(*claim.upgrade()?)).collect()
    };
    LASTING.try_with(live).unwrap_or_default()
}

#[cold]
pub(super) fn wake(lock: usize) {
    let (mut queue, now) = (queue(), Instant::now());
    queue.waiters.iter_mut().filter(|it| it.wants.0 == lock).for_each(|it| it.since = now);
    queue.first_for(lock).inspect(|first| first.thread.unpark());
}

/// Removes the collector's mark. That needs the GIL only while a collection may be under way, which
/// matters to a thread that the GIL's holder is joining.
fn end_showing(word: &Word) -> Result<()> {
    word.end_showing_before(host::collector_round());
    if !word.is_shown() {
        return Ok(());
    }
    // The collector has the GIL from its first look to its second.
    host::attached(|| {
        word.end_showing_before(u64::MAX);
        Ok(())
    })
}

fn refusal(predicate: &str) -> Mismatch {
    Mismatch::with_reason("RuntimeError", Reason::INSTANCE_IN_USE, predicate)
}

#[cold]
fn acquire_slowly(word: &Word, claim: Claim) -> Read<()> {
    // This comes first, since a call may take thousands of instances that are all marked.
    if word.is_shown() {
        end_showing(word)?;
        if word.take(claim.1, false) {
            return Ok(());
        }
    }
    let mut held = lasting_claims();
    if conflicts(&held, claim) {
        return Err(refusal(
            "is in use by an async call that has not ended, and one of the two uses may change it",
        ));
    }
    let _ = HELD.try_with(|own| held.extend(&*own.borrow()));
    if conflicts(&held, claim) {
        return Err(refusal(
            "is already in use by this thread, and one of the two uses may change it",
        ));
    }
    // A reader that may be running on behalf of another reader must not wait behind a writer.
    let is_callback = host::is_callback_thread();
    let is_nested = is_callback || held.iter().any(|&(lock, _)| lock == claim.0);
    if is_nested && claim.1 == Access::Read && word.take(claim.1, true) {
        return Ok(());
    }
    host::detached(|| Ok(Place::take(word, claim, held).and_then(|it| it.wait(is_callback))))?
}

/// A thread's place in the queue.
struct Place<'a> {
    word: &'a Word,
    claim: Claim,
    ticket: u64,
}

impl<'a> Place<'a> {
    fn take(word: &'a Word, claim: Claim, held: Vec<Claim>) -> Read<Self> {
        let mut queue = queue();
        if queue.would_deadlock(&held, claim) {
            return Err(refusal(
                "is in use by a thread that waits for an instance which this thread is using",
            ));
        }
        queue.tickets += 1;
        let (ticket, thread, since) = (queue.tickets, thread::current(), Instant::now());
        queue.waiters.push(Waiter { ticket, thread, wants: claim, held, since });
        word.set_queued(true);
        Ok(Self { word, claim, ticket })
    }

    /// Whether this is the first in line, and for how long the lock has not been free.
    fn standing(&self) -> (bool, Duration) {
        let queue = queue();
        let own = queue.waiters.iter().find(|waiter| waiter.ticket == self.ticket);
        // A signal handler that forks leaves its thread in a queue that does not know it.
        let is_first = queue.first_for(self.claim.0).is_none_or(|it| it.ticket == self.ticket);
        (is_first, own.map_or(Duration::ZERO, |own| own.since.elapsed()))
    }

    fn wait(self, is_callback: bool) -> Read<()> {
        let mut activity = Activity::new();
        loop {
            let (is_first, stalled) = self.standing();
            // Those ahead may be stuck themselves, as one is whose signal handler makes this call.
            if self.word.take(self.claim.1, is_first || stalled > PATIENCE) {
                return Ok(());
            }
            if self.word.is_shown() {
                end_showing(self.word)?;
                continue;
            }
            if self.word.is_held_by_ancestor() {
                return Err(refusal("was in use by another thread when this process was forked"));
            }
            // Python stops its daemon threads where they are, with the locks that they hold.
            if stalled > PATIENCE && is_exiting() {
                return Err(Error::shutdown().into());
            }
            // No lock shows that the holder is joining this thread, but then nothing runs.
            let limit = if activity.is_idle() { PATIENCE } else { PATIENCE_WHILE_BUSY };
            if is_callback && stalled > limit {
                return Err(refusal(
                    "is in use by a call that seems to be waiting for the callback on this thread",
                ));
            }
            thread::park_timeout(if is_callback { PATIENCE / 8 } else { POLL });
            check_interrupt()?;
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut queue = queue();
        queue.waiters.retain(|waiter| waiter.ticket != self.ticket);
        // The next may be a reader that can join this one, or this one may have given up its turn.
        match queue.first_for(self.claim.0) {
            Some(next) => next.thread.unpark(),
            None => self.word.set_queued(false),
        }
    }
}

/// Watches how much the process computes.
struct Activity {
    start: (Instant, Duration),
    is_idle: bool,
}

impl Activity {
    fn new() -> Self {
        Self { start: (Instant::now(), process_time()), is_idle: false }
    }

    /// Whether it used less than a twentieth of a core in the last whole period.
    fn is_idle(&mut self) -> bool {
        let period = self.start.0.elapsed();
        if period >= PATIENCE {
            let is_idle = process_time().saturating_sub(self.start.1) < period / 20;
            *self = Self { is_idle, ..Self::new() };
        }
        self.is_idle
    }
}
