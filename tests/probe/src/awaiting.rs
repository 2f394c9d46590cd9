//! Rust awaits Python.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use dlbridge::prelude::*;

crate::members! {
    await_apply, await_function, await_giving, await_lending, await_logits, await_on_stream, await_stored, block_on_apply, start_awaiting, call_ignoring_result, call_function_ignoring_result,
    start_event_loop,
}

/// Awaits `f(*args)` from a tokio worker.
#[dlbridge::export]
async fn await_apply(f: Callback, #[rest] args: Vec<Value>) -> Result<Opaque> {
    move_to_worker().await;
    f.call_async(args).await
}

/// Awaits `f(x)` through a `Function`, starting on the caller's thread.
#[dlbridge::export]
async fn await_function(f: Function, x: Value) -> Result<Value> {
    f.call_async((x,)).await
}

/// A future's first poll is made by its caller, and the later ones by the runtime.
async fn move_to_worker() {
    tokio::task::yield_now().await;
}

/// Awaits `f` with the types that the call ABI lacks, a new tensor and `keywords`.
#[dlbridge::export]
async fn await_giving(
    f: Callback,
    keywords: Opaque,
    #[rest] _others: Vec<Value>,
) -> Result<Opaque> {
    move_to_worker().await;
    let (paths, members) = (vec![PathBuf::from("a/b")], BTreeSet::from([(1, 2)]));
    let args = (paths, members, Duration::from_millis(1500), Tensor::zeros::<i64>([1])?);
    f.call_async_with_keywords(args, keywords).await
}

/// Awaits `f(x, out)`, and ignores its result.
#[dlbridge::export]
async fn await_lending(f: Callback, x: TensorView<'_, f32>, out: TensorMut<'_, f32>) -> Result<()> {
    move_to_worker().await;
    f.call_async((&x, out)).await
}

#[derive(dlbridge::FromValue)]
#[dlbridge(ignore_unknown)]
struct Output {
    logits: Tensor,
}

#[dlbridge::export]
async fn await_logits(f: Callback) -> Result<Tensor> {
    move_to_worker().await;
    Ok(f.call_async::<Output>(()).await?.logits)
}

/// The streams on which two results of `f` are ready, in a call whose stream is that of `_x`.
#[dlbridge::export]
async fn await_on_stream(f: Callback, _x: &TensorRef) -> Result<[usize; 2]> {
    move_to_worker().await;
    let alone: Tensor = f.call_async((false,)).await?;
    let Output { logits } = f.call_async((true,)).await?;
    Ok([alone, logits].map(|result| result.stream().as_raw().addr()))
}

/// Awaits the global function `name`, in a task of its own if `is_spawned`.
#[dlbridge::export]
async fn await_stored(name: &str, is_spawned: bool) -> Result<Opaque> {
    move_to_worker().await;
    let f = dlbridge::get_global_func(name).ok_or_else(|| Error::new("KeyError", name.to_owned()));
    let f = Callback::from(f?);
    let call = async move { f.call_async(()).await };
    if is_spawned { tokio::spawn(call).await.map_err(Error::from_std)? } else { call.await }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// Awaits `f(*args)` on the calling thread, which blocks meanwhile.
#[dlbridge::export]
fn block_on_apply(f: Callback, #[rest] args: Vec<Value>) -> Result<Opaque> {
    block_on(f.call_async(args))
}

/// Starts to await `f(*args)` from another thread. Calling the result waits for the outcome, and
/// dropping it drops the future.
#[dlbridge::export]
fn start_awaiting(f: Callback, #[rest] args: Vec<Value>) -> Function {
    let mut future: Pin<Box<dyn Future<Output = Result<Opaque>> + Send>> =
        Box::pin(async move { f.call_async(args).await });
    let poll = || future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    let first = thread::scope(|scope| scope.spawn(poll).join().expect("it does not panic"));
    if let Poll::Ready(outcome) = first {
        return Function::new(move || outcome.clone());
    }
    let future = Mutex::new(future);
    Function::new(move || block_on(future.lock().expect("it does not panic").as_mut()))
}

#[dlbridge::export]
fn call_ignoring_result(f: Callback, #[rest] args: Vec<Value>) -> Result<()> {
    f.call(args)
}

#[dlbridge::export]
fn call_function_ignoring_result(f: Function, #[rest] args: Vec<Value>) -> Result<()> {
    f.call(args)
}

#[cfg(feature = "python")]
#[dlbridge::export]
fn start_event_loop() -> Result<(), dlbridge::python::Exception> {
    Ok(pyo3::Python::attach(dlbridge::python::start_event_loop)?)
}
