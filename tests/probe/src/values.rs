//! Typed values, containers and classes.

use std::sync::atomic::{AtomicI64, Ordering};

crate::members! {
    Counter, make_counter,
}

#[dlbridge::export]
fn make_counter(start: i64) -> Counter {
    Counter::new(start)
}

struct Counter {
    count: AtomicI64,
}

/// Counts.
#[dlbridge::class]
impl Counter {
    #[new]
    pub fn new(#[default(0)] start: i64) -> Self {
        Self { count: start.into() }
    }

    /// Adds `amount`, and returns the new count.
    pub fn add(&self, #[default(1)] amount: i64) -> i64 {
        self.count.fetch_add(amount, Ordering::Relaxed) + amount
    }

    /// The count so far.
    #[getter]
    pub fn count(&self) -> i64 {
        self.count.load(Ordering::Relaxed)
    }

    #[setter]
    pub fn set_count(&self, count: i64) {
        self.count.store(count, Ordering::Relaxed);
    }
}
