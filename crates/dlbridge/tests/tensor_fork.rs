//! A fork comes while other threads are using the borrow table.
#![cfg(unix)]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread;

use dlbridge::Tensor;

const ARMED: u8 = 1;
const PAUSED: u8 = 2;
static STAGE: AtomicU8 = AtomicU8::new(0);

/// Pauses in the allocation of a thread's slots, as `malloc` does for as long as a fork takes.
struct Pausing;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Pausing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.align() == 64 && STAGE.compare_exchange(ARMED, PAUSED, SeqCst, SeqCst).is_ok() {
            while STAGE.load(SeqCst) == PAUSED {
                thread::yield_now();
            }
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Pausing = Pausing;

unsafe extern "C" {
    safe fn fork() -> i32;
    safe fn alarm(seconds: u32) -> u32;
    safe fn _exit(code: i32) -> !;
    safe fn waitpid(child: i32, status: &mut i32, options: i32) -> i32;
}

#[test]
fn the_child_can_borrow() {
    // One after the other, since the first needs the only threads that have ever borrowed.
    while_a_thread_gets_its_slots();
    while_threads_take_leases_from_each_other();
}

fn while_threads_take_leases_from_each_other() {
    let (contested, own) = (Tensor::zeros::<u8>([1]).unwrap(), Tensor::zeros::<u8>([1]).unwrap());
    let (mut status, is_done) = (0, AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let _ = contested.view_mut::<u8, 1>();
                }
            });
        }
        for _ in 0..50 {
            let child = fork();
            if child == 0 {
                alarm(10);
                _exit(own.view_mut::<u8, 1>().is_err().into());
            }
            if waitpid(child, &mut status, 0) != child || status != 0 {
                break;
            }
        }
        is_done.store(true, SeqCst);
    });
    assert_eq!(status, 0, "14 is the alarm");
}

fn while_a_thread_gets_its_slots() {
    let tensor = Tensor::zeros::<u8>([1]).unwrap();
    let view = || drop(tensor.view::<u8, 1>().unwrap());
    view();
    STAGE.store(ARMED, SeqCst);
    let mut status = 0;
    thread::scope(|scope| {
        scope.spawn(view);
        while STAGE.load(SeqCst) != PAUSED {
            std::hint::spin_loop();
        }
        let child = fork();
        if child == 0 {
            alarm(10);
            _exit(scope.spawn(view).join().is_err().into());
        }
        STAGE.store(0, SeqCst);
        waitpid(child, &mut status, 0);
    });
    assert_eq!(status, 0, "14 is the alarm");
}
