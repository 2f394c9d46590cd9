//! Functions that keep the GIL for small tensors. Each says whether `tick` ran during its body.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use dlbridge::prelude::*;
use dlbridge::{Converted, export};

crate::members! {
    tick, waits_with_views, waits_with_nested, waits_with_converted, waits_with_any, waits_async,
    waits_into, Waiter,
}

const SMALL: usize = 10;

static TICKS: AtomicUsize = AtomicUsize::new(0);

#[export(hold_gil)]
fn tick() {
    TICKS.fetch_add(1, SeqCst);
}

fn sees_tick(seconds: f64) -> bool {
    let (before, start) = (TICKS.load(SeqCst), Instant::now());
    while TICKS.load(SeqCst) == before && start.elapsed().as_secs_f64() < seconds {
        std::thread::sleep(Duration::from_millis(1));
    }
    TICKS.load(SeqCst) != before
}

#[export(hold_gil_below = SMALL, T in [f32, f64])]
fn waits_with_views<T: Element>(
    seconds: f64,
    _x: TensorView<'_, T>,
    #[rest] _others: Vec<TensorView<'_, T>>,
) -> bool {
    sees_tick(seconds)
}

#[export(hold_gil_below = SMALL)]
fn waits_with_nested(seconds: f64, _x: BTreeMap<String, Vec<TensorView<'_, f32>>>) -> bool {
    sees_tick(seconds)
}

#[export(hold_gil_below = SMALL)]
fn waits_with_converted(seconds: f64, _x: Converted<'_, f64>) -> bool {
    sees_tick(seconds)
}

#[export(hold_gil_below = SMALL)]
fn waits_with_any(seconds: f64, _x: Value) -> bool {
    sees_tick(seconds)
}

#[export(hold_gil_below = SMALL)]
async fn waits_async(seconds: f64, _x: TensorView<'_, f32>) -> bool {
    sees_tick(seconds)
}

/// Fills `out` with 1 if it has seen a tick. Its output counts towards the size.
#[export(hold_gil_below = 2 * SMALL)]
fn waits_into(
    #[shape(..s)] _x: TensorView<'_, f32>,
    #[shape(..s)] mut out: TensorMut<'_, f32>,
    seconds: f64,
) {
    out.fill(u8::from(sees_tick(seconds)).into());
}

struct Waiter;

#[dlbridge::class]
impl Waiter {
    #[new]
    pub fn new() -> Self {
        Self
    }

    #[export(hold_gil_below = SMALL)]
    pub fn wait(&self, seconds: f64, _x: Tensor) -> bool {
        sees_tick(seconds)
    }
}
