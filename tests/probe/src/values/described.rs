//! What pickles and stubs are tested on.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};

use dlbridge::prelude::*;
use dlbridge::{FromValue, Hint, IntoValue, Mismatch, Sink, Source};

crate::members! { Tally, Gauge, percent_of, total_of, plan_of, tagged, chance_of, through_references, ends_of }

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

    /// Its name is also that of its result's type.
    pub fn list(&self, #[default(10)] base: i64) -> Vec<(i64, BTreeMap<&'static str, i64>)> {
        vec![(self.total() / base, [("rest", self.total() % base)].into())]
    }

    pub fn __eq__(&self, other: &Self) -> bool {
        self.total() == other.total()
    }

    pub fn __floordiv__(&self, parts: i64) -> Result<i64> {
        self.total().checked_div(parts).ok_or_else(|| Error::type_error("no parts"))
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

struct Gauge(f32);

/// Has members with the options of exported functions.
#[dlbridge::class]
impl Gauge {
    #[new]
    #[export(hold_gil)]
    pub fn new(level: f32) -> Self {
        Self(level)
    }

    #[getter]
    #[export(name = "levels", tensor_cls = "numpy.ndarray")]
    pub fn as_tensor(&self) -> Result<Tensor> {
        Tensor::from_slice(&[self.0], [1])
    }

    /// Calls `f` with the levels.
    #[dlbridge::export(tensor_cls = "torch.Tensor", hold_gil)]
    pub fn show(&self, f: Function) -> Result<Value> {
        f.call((self.as_tensor()?,))
    }

    #[export(hold_gil)]
    pub fn sleep_held(&self, seconds: f64) {
        std::thread::sleep(std::time::Duration::from_secs_f64(seconds));
    }

    /// Fails with `message`, whatever that says.
    pub fn __add__(&self, message: String) -> Result<()> {
        Err(Error::type_error(message))
    }
}

/// How to train.
#[derive(FromValue, IntoValue)]
struct Plan {
    steps: u32,
    #[dlbridge(default = 0.5)]
    rate: f64,
    #[dlbridge(default)]
    stages: Vec<Plan>,
}

type Plans = Vec<Plan>;

/// Returns the "first", with a \\ and """ in its "docs"
#[dlbridge::export]
fn plan_of(plans: Plans) -> Option<Plan> {
    plans.into_iter().next()
}

#[derive(FromValue, IntoValue)]
struct Tagged<T> {
    lambda: T,
}

#[dlbridge::export]
fn tagged(x: Tagged<f64>) -> (Tagged<f64>, Tagged<String>) {
    let text = Tagged { lambda: x.lambda.to_string() };
    (x, text)
}

struct Chance(f64);

impl<'a> FromValue<'a> for Chance {
    fn from_value<S: Source<'a>>(source: &S) -> Result<Self, Mismatch> {
        f64::from_value(source).map(Self)
    }
}

/// Has parameters that do not describe themselves.
#[dlbridge::export]
fn chance_of(chance: Chance, #[rest] _others: Vec<Chance>) -> impl IntoValue {
    chance.0
}

struct Percent(u8);

impl<'a> FromValue<'a> for Percent {
    fn from_value<S: Source<'a>>(source: &S) -> Result<Self, Mismatch> {
        u8::from_value(source).map(Self)
    }

    fn input_hint() -> Hint {
        u8::input_hint()
    }
}

impl IntoValue for Percent {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output> {
        format!("{}%", self.0).into_value(sink)
    }

    fn output_hint() -> Hint {
        String::output_hint()
    }
}

/// Has types that describe themselves by hand.
#[dlbridge::export]
fn percent_of(shares: Vec<Percent>) -> Option<Percent> {
    shares.into_iter().next()
}

#[dlbridge::export]
fn through_references(f: &Function, x: &Tensor, other: Option<&Tensor>) -> Result<Value> {
    f.call((x, other))
}

#[derive(IntoValue)]
struct Ends {
    first: Tensor,
    last: Tensor,
}

#[dlbridge::export]
fn ends_of(tensors: Vec<Tensor>) -> Result<Ends> {
    let ends = tensors.first().cloned().zip(tensors.last().cloned());
    ends.map(|(first, last)| Ends { first, last }).ok_or_else(|| Error::value_error("no tensors"))
}
