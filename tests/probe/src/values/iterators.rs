//! Iterators in both directions.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use dlbridge::Items;
use dlbridge::prelude::*;

crate::members! {
    count_up, sum_items, count_up_held, results_of, numbered_zeros, doubled_items, first_items,
    item_outcomes, drop_items_elsewhere, prefetched, Countdown, Playlist,
}

/// An iterator over `0..n`.
#[dlbridge::export]
fn count_up(n: i64) -> impl Iterator<Item = i64> {
    0..n
}

/// The sum of the ints of any iterable.
#[dlbridge::export]
fn sum_items(items: Items<i64>) -> Result<i128> {
    items.map(|item| item.map(i128::from)).sum()
}

/// Each step takes `pause`, with the GIL.
#[dlbridge::export(hold_gil)]
fn count_up_held(n: u32, pause: Duration) -> Option<Box<dyn Iterator<Item = u32> + Send>> {
    Some(Box::new((0..n).inspect(move |_| std::thread::sleep(pause))))
}

/// The outcomes of `f(0)` to `f(n - 1)`. It panics if `f` returns `None`.
#[dlbridge::export]
fn results_of(f: Function, n: u32) -> Result<impl Iterator<Item = Result<i64>>> {
    Ok((0..n).map(move |index| Ok(f.call::<Option<i64>>((index,))?.expect("a result"))))
}

/// Pairs of an index and a new tensor, which should be of the kind of `like`.
#[dlbridge::export]
fn numbered_zeros(like: &TensorRef) -> (Items<Result<(usize, Tensor)>>, usize) {
    let pair = |index| Ok((index, Tensor::zeros::<f32>([index])?));
    (Items::new((0..like.len()).map(pair)), like.len())
}

#[dlbridge::export]
fn doubled_items(items: Items<f64>) -> impl Iterator<Item = Result<f64>> {
    items.map(|item| Ok(2.0 * item?))
}

/// Takes `count` items and drops the rest, on a thread of its own if asked, and then calls `then`
/// on that thread.
#[dlbridge::export]
fn first_items(
    items: Items<Value>,
    count: usize,
    #[default(false)] on_thread: bool,
    #[default(None)] then: Option<Function>,
) -> Result<Vec<Value>> {
    let work = || {
        let taken = items.take(count).collect();
        then.map_or(Ok(()), |then| then.call(())).and(taken)
    };
    match on_thread {
        true => std::thread::scope(|scope| scope.spawn(work).join().expect("it does not panic")),
        false => work(),
    }
}

/// Each outcome of iterating: an int, or the text of an error.
#[dlbridge::export]
fn item_outcomes(items: Option<Items<u8>>) -> Result<Vec<Value>> {
    let outcome = |item: Result<u8>| item.map_or_else(|e| Value::new(e.to_string()), Value::new);
    items.into_iter().flatten().map(outcome).collect()
}

/// Takes one item, and joins a thread that drops the rest, all without letting the GIL go.
#[dlbridge::export(hold_gil)]
fn drop_items_elsewhere(mut items: Items<Value>) {
    items.next();
    std::thread::spawn(move || drop(items)).join().expect("it does not panic");
}

/// The items, fetched ahead by a thread. Dropping the result joins that thread.
#[dlbridge::export]
fn prefetched(items: Items<i64>) -> Prefetched {
    let (sender, receiver) = std::sync::mpsc::sync_channel(2);
    let fetch = move || items.map(|item| sender.send(item)).take_while(Result::is_ok).count();
    Prefetched(Some((receiver, std::thread::spawn(fetch))))
}

struct Prefetched(Option<(std::sync::mpsc::Receiver<Result<i64>>, std::thread::JoinHandle<usize>)>);

impl Iterator for Prefetched {
    type Item = Result<i64>;

    fn next(&mut self) -> Option<Result<i64>> {
        self.0.as_ref()?.0.recv().ok()
    }
}

impl Drop for Prefetched {
    fn drop(&mut self) {
        if let Some((receiver, worker)) = self.0.take() {
            drop(receiver);
            worker.join().expect("it does not panic");
        }
    }
}

struct Countdown(AtomicU32);

/// Its own iterator, from `start` down to 1.
#[dlbridge::class]
impl Countdown {
    #[new]
    pub fn new(start: u32) -> Self {
        Self(start.into())
    }

    pub fn __next__(&self) -> Option<u32> {
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).ok()
    }
}

struct Playlist(Mutex<Items<Option<String>>>);

/// Keeps an iterable of optional strings.
#[dlbridge::class]
impl Playlist {
    #[new]
    pub fn new(titles: Items<Option<String>>) -> Self {
        Self(titles.into())
    }

    pub fn __next__(&self) -> Result<Option<Option<String>>> {
        self.0.lock().expect("nothing panics").next().transpose()
    }

    pub fn __iter__(&self) -> Range<u8> {
        0..2
    }
}
