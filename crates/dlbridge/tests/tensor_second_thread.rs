//! A lone thread takes its borrows without a fence, until a second one writes. That happens once in a
//! process, so the test runs itself in many.

use std::process::Command;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::{env, thread};

use dlbridge::Tensor;

const IS_RACER: &str = "DLBRIDGE_TEST_RACER";

fn race() {
    let tensor = Tensor::zeros::<u32>([4]).unwrap();
    // A reader adds 1 while it has its view, and the writer takes away a lot.
    let holders = AtomicI32::new(0);
    let read = || {
        if let Ok(_view) = tensor.view::<u32, 1>() {
            assert!(holders.fetch_add(1, SeqCst) >= 0);
            holders.fetch_sub(1, SeqCst);
        }
    };
    read();
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for mut view in (0..).filter_map(|_| tensor.view_mut::<u32, 1>().ok()).take(2000) {
                assert_eq!(holders.fetch_sub(100, SeqCst), 0);
                view[0] += 1;
                holders.fetch_add(100, SeqCst);
            }
        });
        while !writer.is_finished() {
            read();
        }
        writer.join().unwrap();
    });
    assert_eq!(tensor.view::<u32, 1>().unwrap()[0], 2000);
}

#[test]
fn a_new_thread_sees_the_views_of_a_lone_one() {
    if env::var_os(IS_RACER).is_some() {
        return race();
    }
    for _ in 0..20 {
        let racer = Command::new(env::current_exe().unwrap()).env(IS_RACER, "1").output().unwrap();
        assert!(racer.status.success(), "{}", String::from_utf8_lossy(&racer.stdout));
    }
}
