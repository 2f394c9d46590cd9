//! The table against a plain list of borrows, and the work that it does as they grow in number.
//!
//! One real thread plays all of the table's threads in turn, so every run is the same.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;

use super::footprint::{Axis, Bounds, Footprint, reach};
use super::lease::TERM;
use super::slot::{Slot, state_of};
use super::sync::Locked;
use super::table::{self, ROUNDS_PER_REVIEW, Table};
use super::thread_slots::{Request, ThreadSlots};

thread_local!(pub(super) static STEPS: Cell<usize> = const { Cell::new(0) });

fn steps_of(work: impl FnOnce()) -> usize {
    let before = STEPS.get();
    work();
    STEPS.get() - before
}

/// `run` bytes from `start`, repeated along `axes`.
fn bytes(start: u64, run: u64, axes: &[Axis]) -> Footprint {
    let bounds = Bounds { space: 0, start, end: start + run + reach(axes) };
    Footprint { bounds, axes: axes.into() }
}

type Thread = &'static ThreadSlots;

struct World(Locked<Table>);

/// A live borrow, which the test must end.
struct View(NonNull<Slot>);

impl World {
    fn new() -> Self {
        Self(Locked::new(Table::new()))
    }

    fn thread(&self) -> Thread {
        // Slots are never freed, which the leak checker should not take for a fault.
        static ALL: Locked<Vec<Thread>> = Locked::new(Vec::new());
        let thread = self.0.lock().take_spare().unwrap_or_else(ThreadSlots::new);
        ALL.lock().push(thread);
        thread
    }

    /// Tries the same paths as a `BorrowGuard`, in the same order.
    fn borrow(&self, thread: Thread, footprint: &Footprint, write: bool) -> Option<View> {
        let Footprint { bounds, ref axes } = *footprint;
        let quickly = if write { ThreadSlots::try_write } else { ThreadSlots::try_read };
        let is_plain = axes.is_empty() && bounds.space == 0;
        let slot = is_plain.then(|| quickly(thread, bounds, state_of(write, false))).flatten();
        let footprint = Footprint { bounds, axes: axes.clone() };
        let request = Request { footprint, write, ends_with_call: false };
        slot.map(NonNull::from).or_else(|| table::borrow(&self.0, thread, &request).ok()).map(View)
    }

    /// A call that reads the eight bytes at `start` and writes the next eight.
    fn call(&self, thread: Thread, start: u64) {
        let input = self.borrow(thread, &bytes(start, 8, &[]), false).unwrap();
        self.borrow(thread, &bytes(start + 8, 8, &[]), true).unwrap().end(thread);
        input.end_silently();
    }
}

impl View {
    /// As the reader of a released copy ends.
    fn end_silently(self) {
        // SAFETY: the borrow is live, so its slot is valid.
        unsafe { self.0.as_ref() }.end();
    }

    fn end(self, on: Thread) {
        let slot = self.0.as_ptr();
        self.end_silently();
        on.note_end(slot);
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % limit
    }

    fn index<T>(&mut self, items: &[T]) -> usize {
        self.below(items.len() as u64) as usize
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last as u64 + 1) as usize));
    }

    fn footprint(&mut self, extent: u64) -> Footprint {
        let mut axes = Vec::new();
        let run = 1 + self.below(6);
        for _ in 0..self.below(3) {
            let step =
                [12, 16, 48, 64, 65][self.below(5) as usize] + 64 * reach(&axes).div_ceil(64);
            axes.push((step, 1 + self.below(4)));
        }
        let mut footprint = bytes(self.below(extent), run, &axes);
        footprint.bounds.space = self.below(8) / 7;
        footprint
    }
}

#[test]
fn a_borrow_is_refused_exactly_when_a_live_one_conflicts() {
    for (seed, extent, most_live) in [(1, 100, 6), (2, 3000, 30), (3, 8000, 400), (4, 90000, 400)] {
        let (world, mut random) = (World::new(), Random(seed));
        let mut threads = [(); 3].map(|()| world.thread());
        let mut live: Vec<(Footprint, bool, View)> = Vec::new();
        let mut outcomes = [0; 2];
        for turn in 0..15_000 {
            // Threads take long turns, so that leases grow and are then taken away.
            let at = if random.below(10) == 0 { random.index(&threads) } else { turn / 300 % 3 };
            if random.below(500) == 0 {
                world.0.lock().give_back(threads[at]);
                threads[at] = world.thread();
            } else if random.below(2 * most_live) < live.len() as u64 {
                let (.., view) = live.swap_remove(random.index(&live));
                if random.below(3) == 0 { view.end_silently() } else { view.end(threads[at]) }
            } else {
                let (footprint, write) = (random.footprint(extent), random.below(2) == 0);
                let conflicts = |(other, writes, _): &(Footprint, bool, View)| {
                    (write || *writes) && other.may_overlap(&footprint)
                };
                let view = world.borrow(threads[at], &footprint, write);
                assert_eq!(view.is_none(), live.iter().any(conflicts), "seed {seed}, turn {turn}");
                outcomes[usize::from(view.is_some())] += 1;
                live.extend(view.map(|view| (footprint, write, view)));
            }
        }
        assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
    }
}

const MANY: u64 = 2500;

type PartAt = fn(u64) -> Footprint;

/// Ways to cut memory into `MANY` parts.
const LAYOUTS: [(&str, PartAt); 6] = [
    ("rows", |i| bytes(16 * i, 16, &[])),
    ("columns", |i| bytes(4 * i, 4, &[(4 * MANY, 99)])),
    ("columns of a triangle", |i| bytes(4 * i * (MANY + 1), 4, &[(4 * MANY, MANY - i)])),
    ("columns of many matrices", |i| bytes(i / 50 * 2000 + i % 50 * 4, 4, &[(200, 9)])),
    ("tiles", |i| bytes(i / 50 * 8000 + i % 50 * 16, 16, &[(800, 9)])),
    ("channels", |i| bytes(4 * i, 4, &[(4 * MANY, 9), (80 * MANY, 9)])),
];

fn orders() -> [Vec<u64>; 3] {
    let mut shuffled: Vec<_> = (0..MANY).collect();
    Random(5).shuffle(&mut shuffled);
    [(0..MANY).collect(), (0..MANY).rev().collect(), shuffled]
}

/// Comparing each borrow with all others would take over 1,000 steps for each.
#[track_caller]
fn assert_logarithmic(what: &str, steps: usize) {
    let each = steps / MANY as usize;
    assert!(each <= 12 * MANY.ilog2() as usize, "{what}: {each} steps for each borrow");
}

#[test]
#[cfg_attr(sanitized, ignore = "it is slow there, and only counts")]
fn many_borrows_take_logarithmic_work_each() {
    let world = World::new();
    let threads = [(); 2].map(|()| world.thread());
    for (name, part) in LAYOUTS {
        for (turn, order) in orders().into_iter().enumerate() {
            // All write on one thread, every other one writes, or all write on two threads.
            for (writers, thread_count) in [(1, 1), (2, 1), (1, 2)] {
                let borrow = |&i: &u64| {
                    let thread = threads[i as usize % thread_count];
                    Some((world.borrow(thread, &part(i), i % writers == 0).unwrap(), thread))
                };
                let steps = steps_of(|| {
                    let mut views: Vec<_> = order.iter().map(borrow).collect();
                    for &i in &orders()[(turn + 1) % 3] {
                        let (view, thread) = views[i as usize].take().unwrap();
                        view.end(thread);
                    }
                });
                assert_logarithmic(name, steps);
            }
        }
    }
}

#[test]
fn many_readers_of_one_buffer_do_not_slow_each_other_or_a_writer() {
    let world = World::new();
    let (thread, column) = (world.thread(), |i: u64| bytes(4 * i, 4, &[(8, 99)]));
    let steps = steps_of(|| {
        for _ in 0..MANY {
            world.borrow(thread, &column(0), false).unwrap();
            world.borrow(thread, &column(1), true).unwrap().end(thread);
            assert!(world.borrow(thread, &column(0), true).is_none());
        }
    });
    assert_logarithmic("readers", steps);
}

#[test]
fn a_borrow_that_comes_and_goes_among_many_takes_logarithmic_work() {
    let world = World::new();
    let thread = world.thread();
    let steps = steps_of(|| {
        (1..MANY).for_each(|i| _ = world.borrow(thread, &bytes(8 * i, 8, &[]), true).unwrap());
        for _ in 0..MANY {
            world.borrow(thread, &bytes(0, 8, &[]), true).unwrap().end_silently();
        }
    });
    assert_logarithmic("writers", steps);
}

/// The steps that a thread spends on calls for one term. For a lone thread that is one review.
fn steps_of_a_term(world: &World, thread: Thread) -> usize {
    steps_of(|| (0..=TERM).for_each(|_| world.call(thread, 0)))
}

#[test]
fn ended_borrows_leave_no_work_behind() {
    for is_silent in [false, true] {
        let world = World::new();
        let thread = world.thread();
        world.call(thread, 0);
        let before = steps_of_a_term(&world, thread);
        let borrow = |i| world.borrow(thread, &bytes(8 * i, 8, &[]), i % 2 == 0).unwrap();
        for view in (0..MANY).map(borrow).collect::<Vec<_>>() {
            if is_silent { view.end_silently() } else { view.end(thread) }
        }
        if is_silent {
            steps_of_a_term(&world, thread);
        }
        assert!(steps_of_a_term(&world, thread) <= before + 2);
    }
}

#[test]
fn a_burst_of_threads_takes_linear_work_and_leaves_none_behind() {
    for do_end in [true, false] {
        let world = World::new();
        let main = world.thread();
        world.call(main, 0);
        let before = steps_of_a_term(&world, main);
        let burst: Vec<_> = (0..1000).map(|_| world.thread()).collect();
        let steps = steps_of(|| (1..).zip(&burst).for_each(|(i, it)| world.call(it, 16 * i)));
        assert!(steps <= burst.len() * 4 * ROUNDS_PER_REVIEW as usize, "{steps}");
        if do_end {
            burst.iter().for_each(|thread| world.0.lock().give_back(thread));
        } else {
            // A thread that is merely idle leaves the list after two reviews.
            (0..3).for_each(|_| _ = steps_of_a_term(&world, main));
        }
        assert!(steps_of_a_term(&world, main) <= before + 4);
    }
}

#[test]
fn threads_that_keep_to_their_own_tensors_seldom_visit_each_other() {
    for tensors in [1, 100] {
        let world = World::new();
        let threads = [(); 2].map(|()| world.thread());
        // The two threads' tensors lie in turns, and both read one more.
        let work = || {
            for i in (0..2 * tensors).cycle().take(4 * TERM as usize) {
                let thread = threads[i as usize % 2];
                world.borrow(thread, &bytes(0, 8, &[]), false).unwrap().end_silently();
                world.call(thread, 16 * (i + 1));
            }
        };
        work();
        let steps = steps_of(work);
        assert!(steps < 100, "{steps} steps for {tensors} tensors");
    }
}
