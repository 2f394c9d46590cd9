//! The list of threads, and how one of them gets a lease from the others.

use std::ptr::{self, NonNull};

use super::search::Search;
use super::slot::Slot;
use super::sync::{Locked, count_step, membarrier};
use super::thread_slots::{Account, Request, ThreadSlots};

/// The threads are reviewed at least once in this many rounds, so an idle one is visited at most
/// twice as often before it leaves the list.
pub(super) const ROUNDS_PER_REVIEW: u32 = 32;

/// What all threads share. Its lock is taken before a thread's, never after.
pub(super) struct Table {
    /// Every thread that has a lease or a borrow.
    active: Vec<&'static ThreadSlots>,
    /// The slots of threads that have ended. Those with live borrows are active too.
    spare: Vec<&'static ThreadSlots>,
    rounds_since_review: u32,
    /// It becomes false for good with the first `membarrier`, so a process waits for one only once.
    may_skip_fences: bool,
    is_retired: bool,
}

/// Why there is no borrow.
pub(super) enum Denied {
    Conflict,
    /// This copy of dlbridge is joining another table.
    Retired,
}

/// Takes a borrow for the thread that owns `own`. The slot is valid until the borrow ends.
#[inline(always)]
pub(super) fn borrow(
    table: &Locked<Table>,
    own: &'static ThreadSlots,
    request: &Request,
) -> Result<NonNull<Slot>, Denied> {
    let mut account = own.lock();
    if account.leases(request.write).admit(&request.footprint.bounds.span()) {
        return account.record(request).ok_or(Denied::Conflict);
    }
    drop(account);
    table.lock().borrow_without_lease(own, request)
}

impl Table {
    pub const fn new() -> Self {
        Self {
            active: Vec::new(),
            spare: Vec::new(),
            rounds_since_review: 0,
            may_skip_fences: true,
            is_retired: false,
        }
    }

    /// Makes a round of the other threads, and takes both the borrow and a lease around it.
    #[cold]
    #[inline(never)]
    fn borrow_without_lease(
        &mut self,
        own: &'static ThreadSlots,
        request: &Request,
    ) -> Result<NonNull<Slot>, Denied> {
        if self.is_retired {
            return Err(Denied::Retired);
        }
        self.rounds_since_review += 1;
        let has_expired = own.lock().leases(request.write).renew();
        if has_expired || self.rounds_since_review == ROUNDS_PER_REVIEW {
            self.review(own);
        }
        let mut search = Search::new(&request.footprint, request.write);
        let mut is_listed = false;
        for &other in &self.active {
            count_step();
            if ptr::eq(other, own) {
                is_listed = true;
                continue;
            }
            // The lease goes first, so that no borrow can begin under it after the search.
            let mut other = other.lock();
            other.give_way(&mut search);
            self.may_skip_fences &= !(request.write && other.skips_fences());
            // Readers that cannot be revealed may be anywhere, so they count as a conflict.
            if request.write && !other.reveal_readers() || other.has_conflict(&mut search) {
                return Err(Denied::Conflict);
            }
        }
        if !is_listed {
            self.active.push(own);
        }
        let mut account = own.lock();
        if self.may_skip_fences && self.active.len() == 1 && !account.skips_fences() {
            self.may_skip_fences = membarrier::is_available();
            if self.may_skip_fences {
                account.skip_fences();
            }
        }
        account.take_lease(search);
        account.record(request).ok_or(Denied::Conflict)
    }

    /// Ends the leases that other threads no longer use, and takes idle threads off the list.
    pub fn review(&mut self, own: &ThreadSlots) {
        self.rounds_since_review = 0;
        self.active.retain(|&other| {
            count_step();
            ptr::eq(other, own) || {
                let mut other = other.lock();
                other.review();
                !other.is_idle()
            }
        });
    }

    /// The slots of a thread that has ended, for a new one.
    pub fn take_spare(&mut self) -> Option<&'static ThreadSlots> {
        self.spare.pop()
    }

    /// Takes back the slots of a thread that ends. Its live borrows stay in force.
    pub fn give_back(&mut self, own: &'static ThreadSlots) {
        let mut account = own.lock();
        account.close();
        if account.is_idle() {
            self.active.retain(|&other| !ptr::eq(other, own));
        }
        self.spare.push(own);
    }

    /// Closes the table, and says whether it could. It cannot while there are live borrows.
    pub fn retire(&mut self) -> bool {
        self.is_retired = self.active.iter().all(|thread| {
            let mut account = thread.lock();
            account.end_leases();
            account.reveal_readers() && !account.has_borrows()
        });
        self.is_retired
    }

    /// Takes the lock of every active thread, and says of each whether a thread other than that of
    /// `own` is using it.
    pub fn lock_threads(&self, own: Option<&ThreadSlots>) -> Vec<(Account<'static>, bool)> {
        let is_of_another = |thread: &ThreadSlots| {
            !self.spare.iter().copied().chain(own).any(|other| ptr::eq(other, thread))
        };
        self.active.iter().map(|&thread| (thread.lock(), is_of_another(thread))).collect()
    }
}
