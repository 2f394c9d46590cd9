//! This copy's table, and the functions through which every copy reaches it.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::footprint::{Bounds, Footprint};
use super::slot::{Slot, state_of};
use super::sync::{Guard, Locked};
use super::table::{self, Denied, Table};
use super::thread_slots::{Account, Request, ThreadSlots};
use crate::TensorRef;
use crate::process::shared::{is_local, shared};
use crate::sys::fork::at_fork;

static TABLE: Locked<Table> = Locked::new(Table::new());

/// The thread-local cell that holds a thread's [`ThreadSlots`], from its first borrow until it
/// ends.
pub(crate) type OwnSlots = Cell<Option<&'static ThreadSlots>>;

thread_local! {
    static OWN_SLOTS: OwnSlots = const { Cell::new(None) };
}

pub(crate) extern "C" fn own_slots() -> *const OwnSlots {
    OWN_SLOTS.with(ptr::from_ref)
}

/// `None` if the borrow would conflict with a live one. The slot is valid until the borrow ends.
pub(crate) extern "C" fn borrow(tensor: &TensorRef, write: bool) -> Option<NonNull<Slot>> {
    let write_plain = || {
        let state = state_of(true, tensor.is_borrowed());
        OWN_SLOTS.get().filter(|_| write)?.try_write(Bounds::of_plain(tensor)?, state)
    };
    write_plain().map(NonNull::from).or_else(|| borrow_any(tensor, write))
}

#[inline(never)]
fn borrow_any(tensor: &TensorRef, write: bool) -> Option<NonNull<Slot>> {
    let own = OWN_SLOTS.get().unwrap_or_else(take_slots);
    let request =
        Request { footprint: Footprint::of(tensor), write, ends_with_call: tensor.is_borrowed() };
    match table::borrow(&TABLE, own, &request) {
        Ok(slot) => Some(slot),
        Err(Denied::Conflict) => None,
        Err(Denied::Retired) => borrow_from_next_table(tensor, write),
    }
}

pub(crate) extern "C" fn end_borrow(slot: &Slot) {
    slot.end();
    if let Some(own) = OWN_SLOTS.get() {
        own.note_end(slot);
    }
}

/// Closes this copy's table before it joins another, and says whether it could. It cannot while
/// there are live borrows, since the other table would not know of them.
pub(crate) fn retire() -> bool {
    handle_forks();
    TABLE.lock().retire()
}

#[cold]
fn borrow_from_next_table(tensor: &TensorRef, write: bool) -> Option<NonNull<Slot>> {
    while is_local() {
        std::thread::yield_now();
    }
    (shared().borrow)(tensor, write)
}

#[cold]
fn take_slots() -> &'static ThreadSlots {
    struct GiveBack;
    impl Drop for GiveBack {
        fn drop(&mut self) {
            OWN_SLOTS.take().inspect(|own| TABLE.lock().give_back(own));
        }
    }
    thread_local!(static GIVE_BACK: GiveBack = const { GiveBack });

    handle_forks();
    let spare = TABLE.lock().take_spare();
    let own = spare.unwrap_or_else(ThreadSlots::new);
    OWN_SLOTS.set(Some(own));
    // The first access registers the destructor that gives the slots back. That fails while the
    // thread's last destructors run, and the slots then stay taken.
    let _ = GIVE_BACK.try_with(|_| ());
    own
}

/// All of the table's locks. A thread holds them while it forks, so the child finds none taken.
struct Frozen {
    threads: Vec<(Account<'static>, bool)>,
    _table: Guard<'static, Table>,
}

fn handle_forks() {
    thread_local! {
        // It has no destructor, so that it is there even while the thread ends.
        static FROZEN: ManuallyDrop<Cell<Option<Frozen>>> =
            const { ManuallyDrop::new(Cell::new(None)) };
    }
    fn thaw() -> Option<Frozen> {
        FROZEN.with(|frozen| frozen.take())
    }
    extern "C" fn before() {
        let locks = thaw().unwrap_or_else(|| {
            let table = TABLE.lock();
            Frozen { threads: table.lock_threads(OWN_SLOTS.get()), _table: table }
        });
        FROZEN.with(|frozen| frozen.set(Some(locks)));
    }
    extern "C" fn in_parent() {
        thaw();
    }
    /// The other threads do not exist in the child, so their calls would never end their borrows.
    /// Their other borrows stay, since those views may have been sent to the thread that forked.
    extern "C" fn in_child() {
        let Some(mut frozen) = thaw() else { return };
        for (account, _) in frozen.threads.iter_mut().filter(|(_, is_of_another)| *is_of_another) {
            account.abandon_calls();
        }
    }
    // This takes no lock, since a fork could leave one locked. Threads that race each register the
    // handlers, which do no harm when they run twice.
    static IS_HANDLED: AtomicBool = AtomicBool::new(false);
    if !IS_HANDLED.load(Acquire) {
        at_fork(Some(before), Some(in_parent), Some(in_child));
        IS_HANDLED.store(true, Release);
    }
}
