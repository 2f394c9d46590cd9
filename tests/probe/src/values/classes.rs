//! Rust structs as classes.

use std::sync::atomic::{AtomicI64, Ordering};

use dlbridge::Handle;
use dlbridge::prelude::*;

crate::members! {
    Counter, Parent, Witness, make_counter, count_of, make_parent, make_witness, tensor_over_witness,
}

#[dlbridge::export]
fn make_counter(start: i64) -> Counter {
    Counter::new(start)
}

#[dlbridge::export]
fn count_of(counter: &Counter) -> i64 {
    counter.count()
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

    /// Reads a count from text.
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self::new(text.parse()?))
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

    pub fn filled(&self, like: &TensorRef) -> Result<Tensor> {
        Tensor::from_vec(vec![self.count(); like.len()], like.shape())
    }

    pub fn __call__(&self, amount: i64) -> i64 {
        self.add(amount)
    }

    #[hold_gil]
    pub fn __repr__(&self) -> String {
        self.describe()
    }

    fn describe(&self) -> String {
        format!("Counter({})", self.count())
    }
}

#[dlbridge::export]
fn make_parent() -> Parent {
    Parent::new(None)
}

struct Parent(Handle<Counter>);

#[dlbridge::class]
impl Parent {
    #[new]
    pub fn new(#[default(None)] child: Option<Handle<Counter>>) -> Self {
        Self(child.unwrap_or_else(|| Handle::new(Counter::new(0))))
    }

    #[getter]
    pub fn child(&self) -> Handle<Counter> {
        self.0.clone()
    }
}

/// An object whose destructor waits for a thread that calls `on_drop()`.
#[dlbridge::export]
fn make_witness(on_drop: Function) -> Witness {
    Witness(on_drop)
}

/// A tensor whose owner is such an object.
#[dlbridge::export]
fn tensor_over_witness(on_drop: Function) -> Result<dlbridge::Tensor> {
    struct Owner([f32; 16], #[expect(dead_code)] Witness);
    impl AsMut<[f32]> for Owner {
        fn as_mut(&mut self) -> &mut [f32] {
            &mut self.0
        }
    }
    dlbridge::Tensor::from_owner_mut(Owner([1.0; 16], Witness(on_drop)), [16])
}

struct Witness(Function);

#[dlbridge::class]
impl Witness {}

impl Drop for Witness {
    fn drop(&mut self) {
        std::thread::scope(|scope| {
            scope.spawn(|| self.0.call::<()>(()));
        });
    }
}
