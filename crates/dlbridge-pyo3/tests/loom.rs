//! Checks the shutdown gate, the deferred-release queue and the mailbox under every interleaving.
//!
//! The crate's own source files are compiled here again, on loom's atomics.
#![allow(unsafe_code)]

#[path = "../src/runtime/gate.rs"]
mod gate;
#[path = "../src/event_loop/inbox.rs"]
mod inbox;
#[path = "../src/runtime/queue.rs"]
mod queue;

use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use crate::gate::Gate;
use crate::inbox::{Inbox, Signal};
use crate::queue::Queue;

/// Memory that loom watches: it fails the test on any access that is not ordered.
struct Watched(UnsafeCell<bool>);

// SAFETY: loom detects a race before it happens, and finding none is what the tests are for.
unsafe impl Sync for Watched {}

impl Watched {
    fn new(value: bool) -> Arc<Self> {
        Arc::new(Self(UnsafeCell::new(value)))
    }

    fn get(&self) -> bool {
        // SAFETY: see `Sync`.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: bool) {
        // SAFETY: see `Sync`.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

fn close(gate: &Gate) {
    gate.close(|| {
        thread::yield_now();
        true
    });
}

fn model(check: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(check);
}

fn new_queue<T: Send>() -> Arc<Queue<T>> {
    Arc::new(Queue {
        newest: AtomicPtr::new(std::ptr::null_mut()),
        scheduled: AtomicBool::new(false),
    })
}

#[test]
fn nobody_is_inside_the_gate_when_python_finalizes() {
    model(|| {
        let (gate, python_is_alive) = (Arc::new(Gate(AtomicU64::new(0))), Watched::new(true));
        let callers = [(); 2].map(|()| {
            let (gate, python_is_alive) = (gate.clone(), python_is_alive.clone());
            thread::spawn(move || {
                if let Some(entered) = gate.enter() {
                    assert!(python_is_alive.get());
                    gate.leave(entered);
                }
            })
        });
        close(&gate);
        python_is_alive.set(false);
        assert!(gate.enter().is_none());
        callers.into_iter().for_each(|caller| caller.join().unwrap());
    });
}

#[test]
fn a_forked_child_waits_only_for_its_own_threads() {
    model(|| {
        let gate = Gate(AtomicU64::new(0));
        let (forking, _left_behind) = (gate.enter().unwrap(), gate.enter().unwrap());
        gate.reset();
        let in_child = gate.enter().unwrap();
        gate.leave(forking);
        let mut pauses = 0;
        gate.close(|| {
            pauses += 1;
            gate.leave(in_child);
            pauses < 5
        });
        assert_eq!(pauses, 1);
    });
}

#[test]
fn each_item_is_run_once_by_racing_drains_and_is_seen_whole() {
    model(|| {
        let (queue, runs) = (new_queue::<Arc<Watched>>(), Arc::new(AtomicUsize::new(0)));
        let run = |runs: &AtomicUsize, item: Arc<Watched>| {
            assert!(item.get());
            runs.fetch_add(1, Relaxed);
        };
        let workers = [(); 2].map(|()| {
            let (queue, runs) = (queue.clone(), runs.clone());
            thread::spawn(move || {
                let item = Watched::new(false);
                item.set(true);
                queue.push(item);
                queue.drain().for_each(|item| run(&runs, item));
            })
        });
        workers.into_iter().for_each(|worker| worker.join().unwrap());
        assert_eq!(runs.load(Relaxed), 2);
    });
}

#[test]
fn no_item_is_left_without_a_scheduled_drain() {
    model(|| {
        let (queue, requests) = (new_queue::<usize>(), Arc::new(Mutex::new(0)));
        let pusher = {
            let (queue, requests) = (queue.clone(), requests.clone());
            let schedule = move || {
                *requests.lock().unwrap() += 1;
                true
            };
            thread::spawn(move || {
                for item in 0..3 {
                    queue.push(item);
                    queue.schedule_once(&schedule);
                }
            })
        };
        let mut drained = Vec::new();
        let mut serve = || {
            let due = std::mem::take(&mut *requests.lock().unwrap());
            for _ in 0..due {
                queue.unschedule();
                drained.extend(queue.drain());
            }
        };
        serve();
        serve();
        pusher.join().unwrap();
        serve();
        assert_eq!(drained, [0, 1, 2]);
    });
}

/// An eventfd, and a loop that sleeps until it is readable. Loom reports a sleep that never ends.
#[derive(Clone, Default)]
struct Bell(std::sync::Arc<(Mutex<bool>, Condvar)>);

impl Signal for Bell {
    fn raise(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_one();
    }

    fn clear(&self) {
        *self.0.0.lock().unwrap() = false;
    }
}

impl Bell {
    fn wait(&self) {
        let mut is_raised = self.0.0.lock().unwrap();
        while !*is_raised {
            is_raised = self.0.1.wait(is_raised).unwrap();
        }
    }
}

#[test]
fn a_loop_never_sleeps_through_a_job() {
    model(|| {
        let bell = Bell::default();
        let inbox = Arc::new(Inbox::new(bell.clone()));
        let workers = [&[1, 2][..], &[3]].map(|jobs| {
            let inbox = inbox.clone();
            thread::spawn(move || jobs.iter().for_each(|&job| inbox.post(job).unwrap()))
        });
        let mut taken = Vec::new();
        while taken.len() < 3 {
            bell.wait();
            taken.extend(inbox.take());
        }
        workers.into_iter().for_each(|worker| worker.join().unwrap());
        taken.retain(|&job| job != 3);
        assert_eq!(taken, [1, 2]);
    });
}

#[test]
fn a_job_that_races_with_closing_is_run_or_handed_back() {
    model(|| {
        let inbox = Arc::new(Inbox::new(Bell::default()));
        let worker = {
            let inbox = inbox.clone();
            thread::spawn(move || Vec::from_iter((0..3).filter_map(|job| inbox.post(job).err())))
        };
        let (run, dropped) = (inbox.take(), inbox.close());
        assert!(inbox.is_closed());
        assert_eq!([run, dropped, worker.join().unwrap()].concat(), [0, 1, 2]);
    });
}
