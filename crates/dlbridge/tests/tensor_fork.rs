//! A fork comes while another thread is adding its shelf to the borrow table.
#![cfg(unix)]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use dlbridge::Tensor;

const ARMED: u8 = 1;
const PAUSED: u8 = 2;
static STAGE: AtomicU8 = AtomicU8::new(0);

/// Pauses in the allocation of a shelf, as `malloc` does for as long as a fork takes.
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
fn a_thread_of_the_child_gets_a_shelf() {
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
