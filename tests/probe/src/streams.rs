//! Async streams in both directions, and the executor's futures.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use dlbridge::prelude::*;
use dlbridge::{AsyncItems, Executor, class, export, function};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

crate::members! {
    count_up_async, sum_items_async, zeros_async, results_async, doubled_async, outcomes_async,
    doubled_by_function, call_stream, await_submitted, Ticker,
}

/// An async iterator over `0..n`.
#[export]
fn count_up_async(n: i64) -> impl Stream<Item = i64> {
    stream::iter(0..n)
}

/// The sum of the ints of an async iterable.
#[export]
async fn sum_items_async(items: AsyncItems<i64>) -> Result<i128> {
    items.try_fold(0, async |sum, item| Ok(sum + i128::from(item))).await
}

/// Lists of one new tensor each, which should be of the kind of `like`, and their number.
#[export]
async fn zeros_async(like: &TensorRef) -> (AsyncItems<Result<Vec<Tensor>>>, usize) {
    let lists = (0..like.len()).map(|length| Ok(vec![Tensor::zeros::<f32>([length])?]));
    (AsyncItems::new(stream::iter(lists)), like.len())
}

/// The outcomes of awaiting `f(0)` to `f(n - 1)`. It panics if `f` returns `None`.
#[export]
fn results_async(f: Callback, n: u32) -> Result<impl Stream<Item = Result<i64>>> {
    Ok(stream::iter(0..n).then(move |index| {
        let f = f.clone();
        async move { Ok(f.call_async::<Option<i64>>((index,)).await?.expect("a result")) }
    }))
}

#[export]
fn doubled_async(items: AsyncItems<Tensor>) -> Option<impl Stream<Item = Result<Tensor>>> {
    Some(items.map(|item| zip((&item?.view::<f32, 1>()?,))?.map(|(x,)| 2.0 * x)))
}

/// Takes `count` items, each after `pause`, and drops the rest. An error becomes its message.
#[export]
async fn outcomes_async(
    mut items: AsyncItems<(String, Opaque)>,
    count: usize,
    #[default(Duration::ZERO)] pause: Duration,
) -> Vec<Result<Value>> {
    let mut outcomes = Vec::new();
    while outcomes.len() < count {
        tokio::time::sleep(pause).await;
        let Some(item) = items.next().await else { break };
        outcomes.push(item.map_or_else(|error| Value::new(error.message()), Value::new));
    }
    outcomes
}

/// Passes streams from Rust to Rust, as values of the call ABI.
#[export]
async fn doubled_by_function(n: i64) -> Result<i128> {
    let numbers: AsyncItems<i64> = function!(count_up_async).call((n,))?;
    let doubled = AsyncItems::new(numbers.map_ok(|number| 2 * number));
    function!(sum_items_async).call_async((doubled,)).await
}

/// Does with a stream what a host would that knows nothing of them.
#[export]
fn call_stream() -> Result<Value> {
    function!(count_up_async).call::<Function>((1,))?.call(())
}

/// Awaits `f()` on an executor, and calls `then` with whether that is done in its done-callback.
#[export]
async fn await_submitted(f: Function, then: Function) -> Result<Value> {
    let future = Executor::asynchronous().submit(&f, ())?;
    future.add_done_callback(move |future| drop(then.call::<()>((future.is_done(),))))?;
    future.await
}

/// Endless streams, which tell how far they have got.
#[derive(Default)]
pub struct Ticker {
    made: Arc<AtomicUsize>,
}

#[class]
impl Ticker {
    #[new]
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts from 0, and waits for `pause` before each number.
    pub fn ticks(&self, pause: Duration) -> impl Stream<Item = usize> + use<> {
        stream::unfold(Arc::clone(&self.made), move |made| async move {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            Some((made.fetch_add(1, SeqCst), made))
        })
    }

    pub fn __aiter__(&self) -> impl Stream<Item = usize> + use<> {
        self.ticks(Duration::ZERO)
    }

    #[getter]
    pub fn made(&self) -> usize {
        self.made.load(SeqCst)
    }

    /// How many of its streams have not been dropped.
    #[getter]
    pub fn alive(&self) -> usize {
        Arc::strong_count(&self.made) - 1
    }
}
