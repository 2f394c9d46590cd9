//! A thread makes views while its copy of dlbridge tries to move to another table.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use dlbridge::Tensor;
use dlbridge_core::for_python::{Shared, join, shared};

#[test]
fn views_wait_for_a_join_without_using_up_the_stack() {
    let tensor = Tensor::zeros::<u8>([1]).unwrap();
    let (started, done) = (AtomicBool::new(false), AtomicBool::new(false));
    let work = || {
        let _held = tensor.view::<u8, 1>().unwrap();
        started.store(true, SeqCst);
        while !done.load(SeqCst) {
            tensor.view::<u8, 1>().unwrap();
        }
    };
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, work).unwrap();
        while !started.load(SeqCst) {
            std::hint::spin_loop();
        }
        static OTHER: OnceLock<Shared> = OnceLock::new();
        // SAFETY: the table has no destructor, and no other thread writes to it.
        let other = OTHER.get_or_init(|| unsafe { std::ptr::read(shared()) });
        let refusal = join(other);
        done.store(true, SeqCst);
        worker.join().unwrap();
        assert_eq!(refusal.unwrap_err().kind(), "ImportError");
    });
}
