//! What pickles and stubs are tested on.

use std::sync::atomic::{AtomicI64, Ordering};

use dlbridge::prelude::*;

crate::members! { Tally, total_of }

struct Tally(AtomicI64);

/// A total that can be pickled.
#[dlbridge::class]
impl Tally {
    #[new]
    pub fn new(#[default(0)] start: i64) -> Self {
        Self(start.into())
    }

    /// Reads a total from text.
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self::new(text.parse()?))
    }

    /// Adds `amount`, and returns the new total.
    pub fn add(&self, #[default(1)] amount: i64) -> i64 {
        self.0.fetch_add(amount, Ordering::Relaxed) + amount
    }

    #[getter]
    pub fn total(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn __getnewargs__(&self) -> (i64,) {
        (self.total(),)
    }

    pub fn __repr__(&self) -> String {
        format!("Tally({})", self.total())
    }
}

#[dlbridge::export]
fn total_of(tally: &Tally) -> i64 {
    tally.total()
}
