//! Native threads, stored values and the end of the process.

use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use dlbridge::ValueRef;
use dlbridge::prelude::*;

crate::members! {
    apply_on_thread, repeat_on_threads, apply_on_small_stack, call_forever, spin, sleep, sleep_held, store,
    stored, drop_on_thread, drop_on_thread_held, drop_later, call_when_dropped, stream_tensors,
    is_exiting,
}

fn on_thread<R: Send>(
    builder: thread::Builder,
    body: impl FnOnce() -> Result<R> + Send,
) -> Result<R> {
    thread::scope(|scope| {
        builder
            .spawn_scoped(scope, body)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Returns `f(*args)`, called on a new native thread.
#[dlbridge::export]
fn apply_on_thread(f: Function, #[rest] args: Vec<&ValueRef>) -> Result<Value> {
    on_thread(thread::Builder::new(), || f.call(args))
}

/// Returns `f()`, called on a native thread with 256 KiB of stack.
#[dlbridge::export]
fn apply_on_small_stack(f: Function) -> Result<Value> {
    on_thread(thread::Builder::new().stack_size(256 << 10), || f.call(()))
}

/// Calls `f(thread, i)` on each of several native threads at once, and returns the results.
#[dlbridge::export]
fn repeat_on_threads(f: Function, threads: usize, times: usize) -> Result<Vec<Vec<Value>>> {
    let spawn = |thread| {
        let f = f.clone();
        thread::spawn(move || (0..times).map(|i| f.call((thread, i))).collect())
    };
    let workers: Vec<_> = (0..threads).map(spawn).collect();
    let results: Vec<_> =
        workers.into_iter().map(|worker| worker.join().expect("no panic")).collect();
    results.into_iter().collect()
}

/// Starts a detached native thread that calls `f()` until that fails.
#[dlbridge::export]
fn call_forever(f: Function) {
    thread::spawn(move || while f.call::<()>(()).is_ok() {});
}

/// Loops until Ctrl-C.
#[dlbridge::export]
fn spin() -> Result<()> {
    loop {
        dlbridge::check_interrupt()?;
    }
}

#[dlbridge::export]
fn is_exiting() -> bool {
    dlbridge::is_exiting()
}

#[dlbridge::export]
fn sleep(seconds: f64) {
    thread::sleep(Duration::from_secs_f64(seconds));
}

#[dlbridge::export(hold_gil)]
fn sleep_held(seconds: f64) {
    sleep(seconds);
}

fn slot() -> MutexGuard<'static, Value> {
    static SLOT: Mutex<Value> = Mutex::new(Value::NONE);
    SLOT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a value in a static. The one before it is dropped under the static's lock.
#[dlbridge::export]
fn store(value: Value) {
    *slot() = value;
}

#[dlbridge::export]
fn stored() -> Value {
    slot().clone()
}

/// Drops the last reference to what `f()` returns or raises, on a native thread.
#[dlbridge::export]
fn drop_on_thread(f: Function) -> Result<()> {
    let outcome = f.call::<Value>(());
    on_thread(thread::Builder::new(), move || {
        drop(outcome);
        Ok(())
    })
}

/// Like `drop_on_thread`, but waits for that thread while holding the GIL.
#[dlbridge::export(hold_gil)]
fn drop_on_thread_held(f: Function) -> Result<()> {
    drop_on_thread(f)
}

/// Drops `value` on a native thread after this call has returned.
#[dlbridge::export]
fn drop_later(value: Value, seconds: f64) {
    thread::spawn(move || {
        sleep(seconds);
        drop(value);
    });
}

/// A native function whose destructor joins a worker that first calls `f()`.
#[dlbridge::export]
fn call_when_dropped(f: Function) -> Function {
    struct Worker(Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>);
    impl Drop for Worker {
        fn drop(&mut self) {
            if let Some((wake, worker)) = self.0.take() {
                drop(wake);
                worker.join().expect("no panic");
            }
        }
    }
    let (wake, asleep) = mpsc::channel();
    let worker = thread::spawn(move || {
        let _ = asleep.recv();
        match f.call::<()>(()) {
            Err(error) if error.is_shutdown() => println!("refused at shutdown"),
            outcome => outcome.expect("the callback works"),
        }
    });
    let worker = Worker(Some((wake, worker)));
    Function::new(move || worker.0.is_some())
}

/// Calls `f` with a new tensor of `size` floats, `times` times, and drops each result.
#[dlbridge::export]
fn stream_tensors(f: Function, times: usize, size: usize) -> Result<()> {
    (0..times)
        .try_for_each(|_| f.call::<Value>((Tensor::from_vec(vec![1f32; size], [size])?,)).map(drop))
}
