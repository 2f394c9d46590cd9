//! A second extension, with its own copy of dlbridge and its own allocator.

mod allocator;

use dlbridge::prelude::*;
use dlbridge::{Dict, List};

#[pyo3::pymodule(gil_used = false)]
mod dlbridge_twin {
    use std::sync::atomic::Ordering;

    use pyo3::prelude::*;

    use crate::allocator::{ALLOCATED, FREED};
    #[pymodule_export]
    use crate::{
        Memo, Token, apply, call_with_ints, dot, echo, fail, first_of_result, make_dict,
        make_evaluator, make_list, make_scaler, ones, panic, while_reading, while_writing,
    };

    /// Calls `f()` from plain PyO3 code, which records that this thread has the GIL.
    #[pyfunction]
    fn plain_call<'py>(f: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        f.call0()
    }

    /// How many blocks this extension has allocated, and how many it has freed.
    #[pyfunction]
    fn allocations() -> (usize, usize) {
        (ALLOCATED.load(Ordering::Relaxed), FREED.load(Ordering::Relaxed))
    }
}

/// Reaches Python through PyO3, which takes the GIL unless its own record says that it has it.
fn evaluate(source: &str) -> pyo3::PyResult<i64> {
    use pyo3::prelude::*;
    Python::attach(|py| py.eval(&std::ffi::CString::new(source)?, None, None)?.extract())
}

/// A closure that evaluates `source` whenever it is called, and again when it is dropped.
#[dlbridge::export]
fn make_evaluator(source: String) -> Function {
    struct Source(String);
    impl Drop for Source {
        fn drop(&mut self) {
            evaluate(&self.0).expect("the source is valid");
        }
    }
    let source = Source(source);
    Function::new(move || {
        let Source(text) = &source;
        evaluate(text)
    })
}

struct Token(i64);

#[dlbridge::class]
impl Token {
    #[new]
    pub fn new(number: i64) -> Self {
        Self(number)
    }

    /// Evaluates Python through PyO3, from a method that has let the GIL go.
    pub fn evaluate(&self, source: &str) -> pyo3::PyResult<i64> {
        evaluate(source)
    }

    #[getter]
    pub fn number(&self) -> i64 {
        self.0
    }
}

/// Holds a value. It needs all that the first release's classes lack.
#[derive(dlbridge::Traverse)]
struct Memo(Value);

#[dlbridge::class(gc, base = "collections.abc.Sized")]
impl Memo {
    #[new]
    pub fn new() -> Self {
        Self(Value::NONE)
    }

    pub fn fresh() -> Self {
        Self::new()
    }

    pub fn __getstate__(&self) -> &Value {
        &self.0
    }

    pub fn __setstate__(&mut self, value: Value) {
        self.0 = value;
    }
}

#[dlbridge::export]
fn echo(x: Value) -> Value {
    x
}

#[dlbridge::export]
fn apply(f: Function, #[rest] args: Vec<Value>) -> Result<Value> {
    f.call(args)
}

#[dlbridge::export]
fn call_with_ints(f: Function, times: i64) -> Result<i64> {
    (0..times).map(|i| f.call::<i64>((i, 0.5))).sum()
}

#[dlbridge::export]
fn dot(scale: f32, x: TensorView<'_, f32>, y: TensorView<'_, f32>) -> f32 {
    scale * x.iter().zip(&y).map(|(x, y)| x * y).sum::<f32>()
}

#[dlbridge::export]
fn ones(size: usize, #[default(false)] read_only: bool) -> Result<Tensor> {
    let tensor = Tensor::from_vec(vec![1f32; size], [size])?;
    if read_only { tensor.to_read_only() } else { Ok(tensor) }
}

/// Calls `f()` while all of `views` are borrowed for reading.
#[dlbridge::export]
fn while_reading(views: Vec<TensorView<'_, f32>>, f: Function) -> Result<Value> {
    f.call(()).inspect(|_| drop(views))
}

/// Calls `f()` while `x` is borrowed for writing.
#[dlbridge::export]
fn while_writing(mut x: TensorMut<'_, f32>, f: Function) -> Result<Value> {
    x.fill(0.0);
    f.call(())
}

#[dlbridge::export]
fn make_scaler(factor: f64) -> Function {
    Function::new(move |x: f64| x * factor)
}

#[dlbridge::export]
fn make_list() -> Result<List> {
    let list = List::new();
    list.push("from the twin").map(|()| list)
}

#[dlbridge::export]
fn make_dict() -> Result<Dict> {
    let dict = Dict::new();
    dict.insert("from", "the twin").map(|_| dict)
}

#[dlbridge::export]
fn fail() -> Result<()> {
    Err(Error::new("KeyError", "from the twin").with_status(dlbridge::Status::NotFound))
}

#[dlbridge::export]
fn panic() {
    panic!("the twin panicked");
}

/// The first element of the vector that `f()` returns at the last of ten calls.
#[dlbridge::export]
fn first_of_result(f: dlbridge::Callback) -> Result<f32> {
    (0..10).try_fold(0.0, |_, _| f.call_and_view((), |x: TensorView<'_, f32, 1>| Ok(x[0])))
}
