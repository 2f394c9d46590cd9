//! One thread's part of the table: its borrows and its leases.
//!
//! Everything here happens under the thread's own lock, which others take only to get a lease. The
//! exceptions are the end of a borrow, which is one store, and [`ThreadSlots::try_read`].

use std::array::from_fn;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::footprint::{Bounds, Footprint, Span};
use super::lease::Leases;
use super::overflow::Overflow;
use super::search::Search;
use super::slot::{ONE_BORROW, Slot, state_of};
use super::sync::{AtomicU64, Guard, Locked, compiler_fence, fence, membarrier};

// The values of the signal, which tells a reader what to do once it has published its borrow.
// Revision 0 has the first two, and others that count its writers. A reader that meets a value
// which it does not know withdraws, and calls the table's `borrow`.

/// Go on: the thread may read anything, and has no writer of its own.
const CLEAR: u64 = 0;
/// The same, if the signal still says so after a fence.
const THREADED: u64 = 1 << 62;
/// Like `THREADED`, but only for the addresses in `leased`.
const LEASED: u64 = 1 << 61;
/// Call `confirm`.
const CONFIRM: u64 = 1 << 60;

/// The slots of one thread. They are never freed; when the thread ends, a later thread reuses them.
///
/// Every copy of dlbridge knows the fields up to `last_borrow`. A table of revision 0 has no later
/// ones, and never signals that they are needed. Only the table's owner uses `private`.
#[repr(C, align(64))]
pub(crate) struct ThreadSlots {
    slots: [Slot; 8],
    signal: &'static AtomicU64,
    last_borrow: AtomicU64,
    /// The start and end of the host's addresses in one lease. Only the thread itself uses them.
    leased: [AtomicU64; 2],
    confirm: extern "C" fn(&ThreadSlots, &Slot) -> bool,
    private: &'static Private,
}

/// It is aligned so that no other thread's data shares its cache lines, which CPUs fetch in pairs.
#[repr(align(128))]
struct Private {
    /// It is only written under the lock.
    signal: AtomicU64,
    ledger: Locked<Ledger>,
}

#[derive(Default)]
struct Ledger {
    reads: Leases,
    writes: Leases,
    overflow: Overflow,
    fences: Fences,
    /// One bit for each of the eight slots, and `IN_OVERFLOW`. A bit is set if there may be a writer.
    writers: u16,
    /// The signal for when the thread has no writer. It follows from `reads` and `fences`.
    signal_without_writers: u64,
}

const IN_OVERFLOW: u16 = 1 << 8;

/// Whether the thread's readers run a fence.
#[derive(Default, PartialEq)]
enum Fences {
    #[default]
    Used,
    Skipped,
    /// New readers run one, but other threads may not see the earlier readers yet.
    Requested,
}

/// A borrow that is asked for.
pub(super) struct Request {
    pub footprint: Footprint,
    pub write: bool,
    pub ends_with_call: bool,
}

impl ThreadSlots {
    pub(super) fn new() -> &'static Self {
        let ledger = Locked::new(Ledger { signal_without_writers: CONFIRM, ..Ledger::default() });
        let private = Box::leak(Box::new(Private { signal: AtomicU64::new(CONFIRM), ledger }));
        Box::leak(Box::new(Self {
            slots: from_fn(|_| Slot::new()),
            signal: &private.signal,
            last_borrow: AtomicU64::new(0),
            leased: from_fn(|_| AtomicU64::new(0)),
            confirm: Self::confirm,
            private,
        }))
    }

    /// Borrows a range of the host's memory for reading, usually without a lock. `None` does not
    /// mean a conflict. Only the thread that owns the slots may call this, from any copy of dlbridge.
    #[inline(always)]
    pub(super) fn try_read(&self, bounds: Bounds, state: u64) -> Option<&Slot> {
        let (slot, signal) = (self.free_slot()?, self.signal);
        slot.publish(bounds, self.number(state));
        // A thread that takes our lease changes the signal and then reads the slots, while we do
        // the reverse. A fence on each side makes sure that one sees the other. Under `CLEAR` it is
        // enough to stop the compiler from reordering, since the other thread then runs a fence on
        // our behalf; see `Account::reveal_readers`.
        compiler_fence(SeqCst);
        let is_clear = match signal.load(Acquire) {
            CLEAR => true,
            THREADED => self.signals_after_fence(THREADED),
            _ => false,
        };
        (is_clear || self.confirm_or_withdraw(slot)).then_some(slot)
    }

    #[inline(always)]
    fn signals_after_fence(&self, expected: u64) -> bool {
        fence(SeqCst);
        self.signal.load(Acquire) == expected
    }

    #[cold]
    #[inline(never)]
    fn confirm_or_withdraw(&self, slot: &Slot) -> bool {
        let is_leased = || {
            let (bounds, [start, end]) = (slot.bounds(), &self.leased);
            start.load(Relaxed) <= bounds.start && bounds.end <= end.load(Relaxed)
        };
        let is_confirmed = match self.signal.load(Relaxed) {
            LEASED if is_leased() && self.signals_after_fence(LEASED) => true,
            LEASED | CONFIRM => (self.confirm)(self, slot),
            _ => false,
        };
        if !is_confirmed {
            slot.end();
        }
        is_confirmed
    }

    /// Whether the reader that was just published has a lease, and meets no writer of this thread.
    extern "C" fn confirm(&self, slot: &Slot) -> bool {
        let mut account = self.lock();
        if !account.ledger.reads.admit(&slot.bounds().span()) {
            return false;
        }
        account.offer_recent_lease();
        account.ledger.writers == 0 || account.passes_own_writers(slot)
    }

    /// Borrows bytes without gaps for writing, if nothing is near them. `None` does not mean a
    /// conflict. Only the thread that owns the slots may call this, from the table's own copy.
    #[inline(always)]
    pub(super) fn try_write(&self, bounds: Bounds, state: u64) -> Option<&Slot> {
        let mut account = self.lock();
        let is_clear = account.ledger.writes.admit(&bounds.span())
            && account.ledger.overflow.is_empty()
            && !self.has_slot_near(&bounds, true);
        let slot = is_clear.then(|| self.free_slot())??;
        slot.publish(bounds, self.number(state));
        account.note_writer(self.bit_of(slot));
        Some(slot)
    }

    /// Tidies up after the thread that owns the slots has ended a borrow, its own or another's.
    /// If one of its own ends elsewhere, or in a copy of revision 0, later calls make up for this.
    #[inline(always)]
    pub(super) fn note_end(&self, slot: *const Slot) {
        let bit = self.bit_of(slot);
        if bit == 0 {
            return self.note_other_end();
        }
        let mut account = self.lock();
        account.ledger.writers &= !bit;
        account.update_signal();
    }

    #[inline(never)]
    fn note_other_end(&self) {
        let mut account = self.lock();
        account.ledger.overflow.tick();
        if account.ledger.writers != 0 {
            account.find_writers();
        }
    }

    /// Whether a borrow in the eight slots may conflict with a new one, judging by bounds alone.
    #[inline(always)]
    fn has_slot_near(&self, bounds: &Bounds, write: bool) -> bool {
        self.slots.iter().any(|slot| slot.opposes(write) && slot.bounds().intersects(bounds))
    }

    #[inline(always)]
    fn free_slot(&self) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.is_free())
    }

    /// The slot's bit in [`Ledger::writers`], or 0 if it is not one of these eight.
    #[inline(always)]
    fn bit_of(&self, slot: *const Slot) -> u16 {
        let index = slot.addr().wrapping_sub(self.slots.as_ptr().addr()) / size_of::<Slot>();
        if index < self.slots.len() { 1 << index } else { 0 }
    }

    /// Adds the next sequence number to `state`. Only the thread that owns the slots may call this.
    #[inline(always)]
    fn number(&self, state: u64) -> u64 {
        let number = self.last_borrow.load(Relaxed).wrapping_add(ONE_BORROW);
        self.last_borrow.store(number, Relaxed);
        number | state
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Account<'_> {
        Account { thread: self, ledger: self.private.ledger.lock() }
    }
}

/// A thread's part of the table, while its lock is held.
pub(super) struct Account<'a> {
    thread: &'a ThreadSlots,
    ledger: Guard<'a, Ledger>,
}

/// What the thread itself does.
impl Account<'_> {
    #[inline(always)]
    pub fn leases(&mut self, write: bool) -> &mut Leases {
        if write { &mut self.ledger.writes } else { &mut self.ledger.reads }
    }

    /// Records a borrow, unless it conflicts with one of this thread's. The caller has seen to the
    /// other threads. The slot is valid until the borrow ends.
    #[inline]
    pub fn record(&mut self, request: &Request) -> Option<NonNull<Slot>> {
        let &Request { ref footprint, write, ends_with_call } = request;
        if self.has_own_conflict(footprint, write) {
            return None;
        }
        let state = self.thread.number(state_of(write, ends_with_call));
        let (slot, bit) = match self.thread.free_slot() {
            Some(slot) => {
                slot.publish_footprint(footprint, state);
                (slot.into(), self.thread.bit_of(slot))
            }
            None => (self.ledger.overflow.add(footprint, write, state), IN_OVERFLOW),
        };
        if write {
            self.note_writer(bit);
        }
        Some(slot)
    }

    #[inline(always)]
    fn note_writer(&mut self, bit: u16) {
        self.ledger.writers |= bit;
        self.thread.signal.store(CONFIRM, Relaxed);
    }

    /// Lets the next readers use the same lease as the last without the lock.
    fn offer_recent_lease(&mut self) {
        if matches!(self.ledger.signal_without_writers, LEASED | CONFIRM) {
            // The host's addresses are the first on the line.
            let Span { start, end } = *self.ledger.reads.recent();
            for (word, place) in self.thread.leased.iter().zip([start, end]) {
                word.store(place.try_into().unwrap_or(u64::MAX), Relaxed);
            }
            self.ledger.signal_without_writers = LEASED;
            self.update_signal();
        }
    }

    #[inline(never)]
    fn passes_own_writers(&mut self, reader: &Slot) -> bool {
        self.find_writers();
        !self.has_own_conflict(&reader.bounds().into(), false)
    }

    /// Like [`Account::has_conflict`], but quick to pass borrows that lie elsewhere.
    #[inline(always)]
    fn has_own_conflict(&mut self, footprint: &Footprint, write: bool) -> bool {
        if self.thread.has_slot_near(&footprint.bounds, write) {
            return self.has_conflict(&mut Search::new(footprint, write));
        }
        !self.ledger.overflow.is_empty()
            && self.ledger.overflow.has_conflict(&mut Search::new(footprint, write))
    }

    /// Forgets the writers that have ended unnoticed.
    fn find_writers(&mut self) {
        let writing = self.thread.slots.iter().filter(|slot| slot.opposes(false));
        let in_overflow = if self.ledger.overflow.has_writers() { IN_OVERFLOW } else { 0 };
        self.ledger.writers =
            writing.fold(in_overflow, |bits, slot| bits | self.thread.bit_of(slot));
        self.update_signal();
    }

    /// Takes a lease on the room that `search` has found among the other threads.
    pub fn take_lease(&mut self, search: Search<'_>) {
        // Taking the lock has made this thread's earlier readers visible.
        if self.ledger.fences == Fences::Requested {
            self.ledger.fences = Fences::Used;
        }
        self.leases(search.write).take(search);
        self.note_leases();
    }

    /// Lets readers do without a fence. The system must have a `membarrier`.
    pub fn skip_fences(&mut self) {
        self.ledger.fences = Fences::Skipped;
    }

    /// Gives up everything but the live borrows, for a thread that takes no more.
    pub fn close(&mut self) {
        self.ledger.fences = Fences::Used;
        self.end_leases();
    }
}

/// What any thread may do.
impl Account<'_> {
    /// Whether any of this thread's borrows conflicts with that of `search`. Readers that need no
    /// lock may be missed, unless they have been [revealed](Self::reveal_readers).
    #[inline(never)]
    pub fn has_conflict(&mut self, search: &mut Search<'_>) -> bool {
        let write = search.write;
        let mut opposed = self.thread.slots.iter().filter_map(|slot| slot.footprint(write));
        opposed.any(|other| search.hits(&other)) || self.ledger.overflow.has_conflict(search)
    }

    /// Gives up the leases that conflict with the borrow of `search`, as far as they must.
    pub fn give_way(&mut self, search: &mut Search<'_>) {
        self.ledger.writes.give_way(search);
        if search.write {
            self.ledger.reads.give_way(search);
            self.note_leases();
        }
    }

    /// Gives up the leases that have not been used since the last review.
    pub fn review(&mut self) {
        self.ledger.reads.review();
        self.ledger.writes.review();
        self.note_leases();
    }

    pub fn end_leases(&mut self) {
        self.ledger.reads.clear();
        self.ledger.writes.clear();
        self.note_leases();
    }

    /// Whether revealing the readers takes a `membarrier`.
    pub fn skips_fences(&self) -> bool {
        self.ledger.fences != Fences::Used
    }

    /// Makes sure that each of the thread's readers either is visible to the caller, or sees the
    /// signal as it is now. It fails only if the system refuses to run a fence on that thread.
    #[must_use]
    pub fn reveal_readers(&mut self) -> bool {
        if !self.skips_fences() {
            fence(SeqCst);
            return true;
        }
        let is_done = membarrier::on_every_thread();
        self.ledger.fences = if is_done { Fences::Used } else { Fences::Requested };
        self.note_leases();
        is_done
    }

    /// Whether the thread has neither leases nor borrows, so that others need not visit it.
    pub fn is_idle(&mut self) -> bool {
        self.ledger.overflow.tick();
        let Ledger { reads, writes, overflow, .. } = &*self.ledger;
        reads.is_empty()
            && writes.is_empty()
            && overflow.is_empty()
            && !self.skips_fences()
            && self.reveal_readers()
            && self.thread.slots.iter().all(Slot::is_free)
    }

    /// Whether any borrow is live. Unlike [`Account::is_idle`], it looks at each.
    pub fn has_borrows(&self) -> bool {
        self.slots().any(|slot| !slot.is_free())
    }

    /// Ends the borrows of the thread's calls, in the child of a fork that left the thread behind.
    pub fn abandon_calls(&mut self) {
        // A view may have been sent to the thread that forked, and will write to its slot once
        // more when it is dropped. So these slots must never be freed.
        self.ledger.overflow.slots().map(Arc::clone).for_each(mem::forget);
        self.slots().filter(|slot| slot.ends_with_call()).for_each(Slot::end);
        self.close();
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.thread.slots.iter().chain(self.ledger.overflow.slots().map(Arc::as_ref))
    }

    fn note_leases(&mut self) {
        self.ledger.signal_without_writers = match self.ledger.fences {
            _ if !self.ledger.reads.cover_everything() => CONFIRM,
            Fences::Skipped => CLEAR,
            Fences::Used | Fences::Requested => THREADED,
        };
        self.update_signal();
    }

    #[inline(always)]
    fn update_signal(&self) {
        let Ledger { writers, signal_without_writers, .. } = *self.ledger;
        self.thread
            .signal
            .store(if writers == 0 { signal_without_writers } else { CONFIRM }, Release);
    }
}
