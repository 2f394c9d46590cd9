//! Functions, errors and executors with no Python in the process.

use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{io, thread};

use dlbridge::prelude::*;
use dlbridge::{Executor, Status};

#[test]
fn a_closure_checks_its_arguments_and_the_caller_its_result() {
    let repeat = Function::new(|text: String, times: usize| text.repeat(times));
    assert_eq!(repeat.call::<String>(("ab", 5)).unwrap(), "ababababab");
    let message = |result: Result<i32>| result.unwrap_err().to_string();
    assert_eq!(message(repeat.call(("a",))), "TypeError: the function takes 2 arguments, got 1");
    assert_eq!(message(repeat.call((1, 1))), "TypeError: argument 1 must be a str, got int");
    assert_eq!(
        message(repeat.call(("a", 1))),
        "TypeError: the function's result must be an int, got str"
    );
}

#[test]
fn a_closure_is_dropped_with_its_last_clone_on_any_thread() {
    #[repr(align(256))]
    struct Aligned(Arc<()>);
    let alive = Arc::new(());
    let captured = Aligned(alive.clone());
    let function = Function::new(move || {
        (&raw const captured).is_aligned() && Arc::strong_count(&captured.0) == 2
    });
    let clone = function.clone();
    drop(function);
    assert!(thread::spawn(move || clone.call::<bool>(())).join().unwrap().unwrap());
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn a_panic_stops_at_the_call_and_at_the_destructor() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in a destructor");
        }
    }
    let bomb = Bomb;
    let function = Function::new(move |n: i32| {
        let _ = &bomb;
        assert_eq!(n, 0, "not zero");
    });
    let error = function.call::<()>((1,)).unwrap_err();
    assert_eq!((error.kind(), error.status()), ("PanicError", Status::Internal));
    assert!(error.message().contains("not zero"));
    drop(function);

    let throws_a_bomb = Function::new(|| -> () { std::panic::panic_any(Bomb) });
    assert_eq!(throws_a_bomb.call::<()>(()).unwrap_err().kind(), "PanicError");
}

#[dlbridge::exception(base = "UnicodeError")]
#[derive(Debug, thiserror::Error)]
#[error("bad byte")]
struct BadByte {
    offset: u64,
}

#[test]
fn an_error_knows_its_bases_without_python() {
    let declared = Function::new(|| Err::<(), _>(BadByte { offset: 3 })).call::<()>(());
    let declared = declared.unwrap_err().context("decoding");
    assert_eq!(declared.to_string(), "BadByte: decoding: bad byte");
    assert_eq!(declared.status(), Status::InvalidArgument);
    assert_eq!(declared.attribute::<u64>("offset").unwrap(), 3);

    let classes = ["BadByte", "ValueError", "IOError", "RuntimeError", "Exception"];
    let fitting = |error: Error| -> Vec<_> {
        classes.into_iter().filter(|class| error.is_instance_of(class)).collect()
    };
    assert_eq!(fitting(declared), ["BadByte", "ValueError", "Exception"]);
    assert_eq!(
        fitting(io::Error::from(io::ErrorKind::BrokenPipe).into()),
        ["IOError", "Exception"]
    );
    assert_eq!(fitting(Error::new("Unheard", "")), ["RuntimeError", "Exception"]);
    assert!(fitting(Error::new("KeyboardInterrupt", "")).is_empty());
}

#[test]
fn an_error_keeps_its_status_and_its_chain() {
    let missing = io::Error::new(io::ErrorKind::NotFound, "no shard");
    let error =
        Error::runtime_error("load failed").with_cause(missing).with_status(Status::DataLoss);
    let error = Function::new(move || Err::<(), _>(error.clone())).call::<()>(()).unwrap_err();
    assert_eq!(error.status(), Status::DataLoss);
    assert_eq!(error.source().unwrap().to_string(), "FileNotFoundError: no shard");
    assert_eq!(Error::from(io::Error::other(error)).status(), Status::DataLoss);
    assert_eq!(Error::value_error("").with_status(Status::Ok).status(), Status::Unknown);
    assert_eq!((0..).map_while(Status::from_code).count(), 17);
}

#[test]
fn an_executor_keeps_order_and_cancels_after_a_failure() {
    let (executor, seen) = (Executor::asynchronous(), Arc::new(Mutex::new(Vec::new())));
    let (go, blocked) = mpsc::channel::<()>();
    let blocked = Mutex::new(blocked);
    let gate = executor.submit(&Function::new(move || blocked.lock().unwrap().recv()), ()).unwrap();
    let record = Function::new({
        let seen = seen.clone();
        move |i: i32| {
            seen.lock().unwrap().push(i);
            if i < 3 { Ok(i) } else { Err(Error::value_error(format!("task {i}"))) }
        }
    });
    let futures: Vec<_> = (0..6).map(|i| executor.submit(&record, (i,)).unwrap()).collect();
    assert!(!gate.wait_for(Duration::from_millis(5)).unwrap());
    go.send(()).unwrap();

    assert_eq!(executor.wait().unwrap_err().message(), "task 3");
    assert_eq!(*seen.lock().unwrap(), [0, 1, 2, 3]);
    assert_eq!(futures[2].wait::<i32>().unwrap(), 2);
    assert_eq!(futures[5].wait::<i32>().unwrap_err().message(), "task 3");
    assert!(
        futures
            .iter()
            .map(|future| future.is_cancelled())
            .eq([false, false, false, false, true, true])
    );
    executor.wait().unwrap();
}

#[test]
fn many_threads_can_submit_and_wait_at_once() {
    let (executor, count) = (Executor::asynchronous(), Arc::new(AtomicUsize::new(0)));
    let increment = Function::new({
        let count = count.clone();
        move || count.fetch_add(1, Ordering::Relaxed)
    });
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let seen = (0..200)
                    .map(|_| executor.submit(&increment, ()).unwrap().wait::<usize>().unwrap());
                assert!(seen.is_sorted());
            });
        }
    });
    assert_eq!(count.load(Ordering::Relaxed), 800);
}

#[test]
fn the_current_executor_is_restored_by_a_panic() {
    let outcome = std::panic::catch_unwind(|| {
        let _current = Executor::asynchronous().enter();
        assert!(!Executor::current().is_asynchronous(), "it is asynchronous here");
    });
    assert!(outcome.is_err() && !Executor::current().is_asynchronous());
}
