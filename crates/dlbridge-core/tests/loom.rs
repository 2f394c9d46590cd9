//! Checks the borrow table under every interleaving.
//!
//! The crate's own source files are compiled here again, on loom's atomics and locks.
#![cfg(not(sanitized))]
#![allow(unsafe_code, dead_code, reason = "the files have more than these tests use")]

#[path = "../src/tensor/borrow/footprint.rs"]
mod footprint;
#[path = "../src/tensor/borrow/hull.rs"]
mod hull;
#[path = "../src/tensor/borrow/index.rs"]
mod index;
#[path = "../src/tensor/borrow/lease.rs"]
mod lease;
#[path = "../src/tensor/borrow/overflow.rs"]
mod overflow;
#[path = "../src/tensor/borrow/search.rs"]
mod search;
#[path = "../src/tensor/borrow/slot.rs"]
mod slot;
#[path = "../src/tensor/borrow/table.rs"]
mod table;
#[path = "../src/tensor/borrow/thread_slots.rs"]
mod thread_slots;

use std::ptr::NonNull;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::footprint::Bounds;
use crate::slot::{Slot, state_of};
use crate::sync::Locked;
use crate::table::Table;
use crate::thread_slots::{Request, ThreadSlots};

/// Stands in for the table's own `sync`.
mod sync {
    use std::sync::atomic::Ordering;

    pub use loom::sync::MutexGuard as Guard;
    pub use loom::sync::atomic::{AtomicU64, fence};

    pub struct Locked<T>(loom::sync::Mutex<T>);

    impl<T> Locked<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> Guard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    /// Where there is a `membarrier`, the kernel promises that it and a compiler fence order memory
    /// as two full fences do. Elsewhere a compiler fence is nothing to another thread.
    pub fn compiler_fence(order: Ordering) {
        if membarrier::is_available() {
            fence(order);
        }
    }

    pub mod membarrier {
        use std::cell::Cell;
        use std::sync::atomic::Ordering::SeqCst;

        #[derive(Clone, Copy, PartialEq)]
        pub enum Support {
            Absent,
            Works,
            Fails,
        }

        // All of a model's threads run on one real thread, so they share this.
        thread_local!(pub static SUPPORT: Cell<Support> = const { Cell::new(Support::Absent) });

        pub fn is_available() -> bool {
            SUPPORT.get() != Support::Absent
        }

        pub fn on_every_thread() -> bool {
            (SUPPORT.get() == Support::Works).then(|| super::fence(SeqCst)).is_some()
        }
    }

    pub fn count_step() {}
}

use sync::membarrier::{SUPPORT, Support};

const READ: bool = false;
const WRITE: bool = true;

/// A table, and tensors that loom watches: it fails the test on any access that is not ordered.
struct World {
    table: Locked<Table>,
    tensors: [UnsafeCell<()>; 3],
}

// SAFETY: the cells hold nothing, and finding no race on them is what the tests are for.
unsafe impl Sync for World {}

#[derive(Clone, Copy)]
struct Thread(&'static World, &'static ThreadSlots);

struct View {
    world: &'static World,
    tensor: usize,
    write: bool,
    slot: NonNull<Slot>,
}

// SAFETY: a borrow may end on any thread.
unsafe impl Send for View {}

impl Thread {
    /// Tries the same paths as a `BorrowGuard`, in the same order.
    fn borrow(self, tensor: usize, write: bool) -> Option<View> {
        let Self(world, own) = self;
        let bounds = Bounds { space: 0, start: 8 * tensor as u64, end: 8 * tensor as u64 + 8 };
        let request = Request { footprint: bounds.into(), write, ends_with_call: false };
        let quickly = if write { ThreadSlots::try_write } else { ThreadSlots::try_read };
        let slot = quickly(own, bounds, state_of(write, false)).map(NonNull::from);
        let slot = slot.or_else(|| table::borrow(&world.table, own, &request).ok())?;
        Some(View { world, tensor, write, slot })
    }

    /// Uses the tensor if it can be borrowed, and says whether it could.
    fn try_use(self, tensor: usize, write: bool) -> bool {
        self.borrow(tensor, write).map(|view| view.use_and_end(self)).is_some()
    }
}

impl View {
    fn use_and_end(self, on: Thread) {
        let tensor = &self.world.tensors[self.tensor];
        if self.write {
            tensor.with_mut(drop)
        } else {
            tensor.with(drop)
        };
        // SAFETY: the borrow is live, so its slot is valid.
        let slot = unsafe { self.slot.as_ref() };
        let tells_table = self.write || slot.is_overflow();
        slot.end();
        if tells_table {
            on.1.note_end(self.slot.as_ptr());
        }
    }
}

fn model<const N: usize>(support: Support, check: impl Fn([Thread; N]) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(2), 10_000);
    builder.check(move || {
        SUPPORT.set(support);
        let tensors = [(); 3].map(UnsafeCell::new);
        let world = Box::leak(Box::new(World { table: Locked::new(Table::new()), tensors }));
        check([(); N].map(|()| Thread(world, ThreadSlots::new())));
    });
}

fn race<A, B: Send + 'static>(a: impl FnOnce() -> A, b: impl FnOnce() -> B + 'static) -> (A, B) {
    let b = thread::spawn(b);
    (a(), b.join().unwrap())
}

#[test]
fn a_reader_without_the_lock_and_a_new_writer_never_both_win() {
    for support in [Support::Absent, Support::Works, Support::Fails] {
        model(support, |[reader, writer]| {
            assert!(reader.try_use(0, READ));
            race(|| reader.try_use(0, READ), move || writer.try_use(0, WRITE));
        });
    }
}

#[test]
fn nor_do_they_when_the_readers_lease_is_partial() {
    model(Support::Absent, |[reader, writer]| {
        assert!(reader.try_use(0, READ) && writer.try_use(2, WRITE) && reader.try_use(0, READ));
        race(|| reader.try_use(0, READ), move || writer.try_use(0, WRITE));
    });
}

#[test]
fn a_writer_with_a_lease_and_a_newcomer_never_both_win() {
    for write in [READ, WRITE] {
        model(Support::Absent, move |[writer, newcomer]| {
            assert!(writer.try_use(0, WRITE));
            let held = race(|| writer.borrow(0, WRITE), move || newcomer.borrow(0, write));
            assert!(held.0.is_some() != held.1.is_some());
        });
        model(Support::Absent, move |[writer, newcomer]| {
            assert!(writer.try_use(0, WRITE));
            race(|| writer.try_use(0, WRITE), move || newcomer.try_use(0, write));
        });
    }
}

#[test]
fn a_slot_that_is_reused_during_a_search_is_not_mistaken() {
    model(Support::Absent, |[reader, writer]| {
        // A mix of the two readers' bounds would cover the writer's tensor.
        let view = reader.borrow(0, READ).unwrap();
        let reuse = || {
            view.use_and_end(reader);
            reader.try_use(2, READ)
        };
        assert_eq!(race(reuse, move || writer.try_use(1, WRITE)), (true, true));
    });
    model(Support::Absent, |[reader, writer]| {
        let view = reader.borrow(0, READ).unwrap();
        let reuse = || {
            view.use_and_end(reader);
            reader.try_use(2, READ)
        };
        race(reuse, move || writer.try_use(0, WRITE));
    });
}

#[test]
fn a_writer_that_ends_on_another_thread_comes_before_the_next_reader() {
    model(Support::Absent, |[maker, other]| {
        assert!(maker.try_use(0, READ));
        let view = maker.borrow(0, WRITE).unwrap();
        race(|| maker.try_use(0, READ), move || view.use_and_end(other));
        assert!(maker.try_use(0, READ));
    });
}

#[test]
fn a_borrow_in_the_overflow_is_seen_until_it_ends() {
    model(Support::Absent, |[reader, writer]| {
        let _held = [(); 8].map(|()| reader.borrow(2, READ));
        let view = reader.borrow(0, READ).unwrap();
        race(|| view.use_and_end(reader), move || writer.try_use(0, WRITE));
        assert!(writer.try_use(0, WRITE));
    });
}

#[test]
fn a_thread_is_not_taken_off_the_list_while_it_reads() {
    model(Support::Absent, |[reader, reviewer]| {
        assert!(reader.try_use(0, READ));
        let review = move || reviewer.0.table.lock().review(reviewer.1);
        review();
        let (view, ()) = race(|| reader.borrow(0, READ), review);
        assert!(view.is_some() && !reviewer.try_use(0, WRITE));
    });
}

#[test]
fn a_table_never_retires_with_a_live_borrow() {
    for support in [Support::Absent, Support::Works] {
        model(support, |[reader]| {
            assert!(reader.try_use(0, READ));
            let retire = move || reader.0.table.lock().retire();
            let (view, has_retired) = race(|| reader.borrow(0, READ), retire);
            assert!(view.is_some() != has_retired);
        });
    }
}
