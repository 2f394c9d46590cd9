//! Async functions and methods, for Python to await.

use std::collections::BTreeSet;
use std::ops::AddAssign;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use dlbridge::prelude::*;
use dlbridge::{Stream, class, export, function};
use tokio::runtime::{Builder, Runtime};

/// Waits on tokio's timer, or for no time, until a worker has taken over.
async fn pause(time: Duration) {
    if time.is_zero() { tokio::task::yield_now().await } else { tokio::time::sleep(time).await }
}

/// Gives `value` after that time.
#[export]
async fn later(seconds: Duration, value: Opaque) -> Opaque {
    let _alive = Alive::new();
    if !seconds.is_zero() {
        tokio::time::sleep(seconds).await;
    }
    value
}

/// Gives `value` as soon as a worker has taken over.
#[export]
async fn soon(value: Opaque) -> Opaque {
    let _alive = Alive::new();
    pause(Duration::ZERO).await;
    value
}

static ALIVE: AtomicUsize = AtomicUsize::new(0);

struct Alive;

impl Alive {
    fn new() -> Self {
        ALIVE.fetch_add(1, SeqCst);
        Self
    }
}

impl Drop for Alive {
    fn drop(&mut self) {
        ALIVE.fetch_sub(1, SeqCst);
    }
}

/// How many futures of `later` and `soon` have started and have not been dropped.
#[export(hold_gil)]
fn live_futures() -> usize {
    ALIVE.load(SeqCst)
}

#[export]
async fn ready_at_once(#[default(1)] a: i64, #[rest] others: Vec<i64>) -> BTreeSet<i64> {
    others.into_iter().chain([a]).collect()
}

/// Returns parts of what it borrows.
#[export]
async fn first_later<'a>(
    seconds: Duration,
    words: Vec<&'a str>,
    x: TensorView<'a, f64, 1>,
) -> (Option<&'a str>, TensorView<'a, f64, 1>) {
    pause(seconds).await;
    (words.first().copied(), x)
}

/// Adds `x` to `y` after that time, and returns the sums in a new tensor too.
#[export(T in [f32, f64])]
async fn add_later<T: Element + AddAssign>(
    seconds: Duration,
    #[shape(n)] x: TensorView<'_, T, 1>,
    #[shape(n)] mut y: TensorMut<'_, T, 1>,
) -> Result<Tensor> {
    pause(seconds).await;
    zip((&mut y, &x))?.for_each(|(y, x)| *y += *x);
    Tensor::from_vec(y.to_vec()?, [y.len()])
}

/// Keeps a worker busy for that time in one poll, then fills `out`, and then waits for ever.
#[export]
async fn fill_stubbornly(seconds: Duration, mut out: TensorMut<'_, f64, 1>) {
    pause(Duration::ZERO).await;
    out[0] = 1.0;
    std::thread::sleep(seconds);
    out.iter_mut().for_each(|element| *element = 2.0);
    std::future::pending().await
}

/// Calls `f` from a worker, without awaiting it.
#[export]
async fn call_from_worker(f: Callback) -> Result<Opaque> {
    pause(Duration::ZERO).await;
    f.call(())
}

#[export]
async fn panic_later(on_worker: bool) {
    if on_worker {
        pause(Duration::ZERO).await;
    }
    panic!("the future gave up")
}

/// The stream that is current on the device of `x`, once a worker has taken over.
#[export]
async fn stream_later(x: &TensorRef) -> usize {
    pause(Duration::ZERO).await;
    Stream::current(x.device()).as_raw().addr()
}

#[export]
async fn worker_name() -> Option<String> {
    pause(Duration::ZERO).await;
    std::thread::current().name().map(Into::into)
}

/// Awaits `later` as a Rust caller of its `Function` does.
#[export]
async fn later_by_function(seconds: f64, value: Value) -> Result<Value> {
    function!(later).call_async((seconds, value)).await
}

static OWN_RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);

/// Starts a runtime whose workers have this name and uses it, or shuts that one down.
#[export]
fn use_own_runtime(name: Option<String>) -> Result<()> {
    let build = |name| Builder::new_multi_thread().thread_name(name).enable_all().build();
    let runtime = name.map(build).transpose()?;
    runtime.as_ref().inspect(|runtime| dlbridge::set_tokio_runtime(runtime.handle().clone()));
    let earlier = std::mem::replace(&mut *OWN_RUNTIME.lock().unwrap(), runtime);
    // After a fork, the earlier one has no threads to wait for.
    if OWN_RUNTIME.lock().unwrap().is_some() {
        std::mem::forget(earlier);
    }
    Ok(())
}

/// A class behind a lock, with async methods of every kind.
pub struct Turnstile(i64);

#[class]
impl Turnstile {
    #[new]
    pub fn new(count: i64) -> Self {
        Self(count)
    }

    pub async fn open(count: i64) -> Self {
        pause(Duration::ZERO).await;
        Self(count)
    }

    pub async fn count(&self, seconds: Duration) -> i64 {
        pause(seconds).await;
        self.0
    }

    pub async fn turn(&mut self, seconds: Duration) {
        pause(seconds).await;
        self.0 += 1;
    }

    pub fn reset(&mut self) {
        self.0 = 0;
    }

    pub async fn __aenter__(&self) -> &Self {
        pause(Duration::ZERO).await;
        self
    }

    pub async fn __aexit__(&mut self, #[rest] _exception: Vec<Opaque>) {
        self.0 = -1;
    }

    pub fn __aiter__(&self) -> &Self {
        self
    }

    /// Counts down.
    pub async fn __anext__(&mut self) -> Option<i64> {
        pause(Duration::ZERO).await;
        self.0 -= 1;
        Some(self.0).filter(|&count| count >= 0)
    }
}

crate::members!(
    later,
    soon,
    live_futures,
    ready_at_once,
    first_later,
    add_later,
    fill_stubbornly,
    call_from_worker,
    panic_later,
    stream_later,
    worker_name,
    later_by_function,
    use_own_runtime,
    Turnstile,
);
