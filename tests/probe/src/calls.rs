//! Signatures, callbacks and errors.

use dlbridge::prelude::*;
use dlbridge::{Status, ValueRef};

crate::members! {
    echo, apply, apply_held, apply_with_keywords, status_of, describe_error, panic, fail, fail_with_status,
    read_file, parse_setting, greet, nested_options, sum_of_twenty, renamed_in_rust, make_adder, make_failing,
    make_panicking,
    lend_as_numpy, lend_as_nonsense, rewrap, fail_with_causes, fail_with_own_source,
}

/// Takes any value into Rust and returns it.
#[dlbridge::export]
fn echo(x: Value) -> Value {
    x
}

/// Returns `f(*args)`, called from Rust.
#[dlbridge::export]
fn apply(f: Function, #[rest] args: Vec<&ValueRef>) -> Result<Value> {
    f.call(args)
}

/// Like `apply`, without letting the GIL go.
#[dlbridge::export(hold_gil)]
fn apply_held(f: Function, #[rest] args: Vec<&ValueRef>) -> Result<Value> {
    f.call(args)
}

/// Returns `f(*args, **keywords)`.
#[dlbridge::export]
fn apply_with_keywords(
    f: Function,
    #[rest] args: Vec<Value>,
    keywords: Vec<(&str, Value)>,
) -> Result<Value> {
    f.call_with_keywords(args, keywords)
}

/// Calls `f()`, and returns the status that Rust saw.
#[dlbridge::export]
fn status_of(f: Function) -> &'static str {
    f.call::<()>(()).map_or_else(|error| error.status(), |()| Status::Ok).name()
}

/// Calls `f()`, and returns the kind, message and traceback that Rust saw.
#[dlbridge::export]
fn describe_error(f: Function) -> Option<[String; 3]> {
    f.call::<()>(())
        .err()
        .map(|error| [error.kind(), error.message(), error.traceback()].map(String::from))
}

/// Panics.
#[dlbridge::export]
fn panic() {
    panic!("the probe panicked");
}

#[dlbridge::export]
fn fail(kind: &str, message: String) -> Result<()> {
    Err(Error::new(kind, message))
}

#[dlbridge::export]
fn fail_with_status(code: i32) -> Result<()> {
    let status = Status::from_code(code).ok_or_else(|| Error::value_error("no such code"))?;
    Err(Error::runtime_error("failed").with_status(status))
}

#[dlbridge::export]
fn read_file(path: std::path::PathBuf) -> std::io::Result<String> {
    std::fs::read_to_string(path)
}

#[derive(Debug)]
struct BadSetting(Box<dyn std::error::Error + Send + Sync>);

impl std::fmt::Display for BadSetting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("bad setting")
    }
}

impl std::error::Error for BadSetting {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.0)
    }
}

/// Parses the text that `f()` returns. Its error type is the user's own, with a source.
#[dlbridge::export]
fn parse_setting(f: Function) -> Result<i32, BadSetting> {
    let text: String = f.call(()).map_err(|error| BadSetting(error.into()))?;
    text.parse().map_err(|error: std::num::ParseIntError| BadSetting(error.into()))
}

/// Greets someone.
///
/// A second paragraph, with "quotes".
#[dlbridge::export]
fn greet(
    name: &str,
    #[default("h\u{e9}llo 'you'")] greeting: &str,
    #[default(1)] times: usize,
) -> String {
    format!("{greeting}, {name}").repeat(times)
}

#[dlbridge::export]
fn nested_options(
    r#type: i32,
    #[default(-1.5)] scale: f64,
    #[rest] extra: Vec<i32>,
    #[default(None)] limit: Option<u8>,
    #[default(vec![1, 2])] sizes: Vec<u8>,
    flag: bool,
) -> (i32, f64, Vec<i32>, Option<u8>, Vec<u8>, bool) {
    (r#type, scale, extra, limit, sizes, flag)
}

#[dlbridge::export(hold_gil)]
#[allow(clippy::too_many_arguments)]
#[rustfmt::skip]
fn sum_of_twenty(
    a: i64, b: i64, c: i64, d: i64, e: i64, f: i64, g: i64, h: i64, i: i64, j: i64,
    k: i64, l: i64, m: i64, n: i64, o: i64, p: i64, q: i64, r: i64, s: i64, t: i64,
) -> i64 {
    a + b + c + d + e + f + g + h + i + j + k + l + m + n + o + p + q + r + s + t
}

#[dlbridge::export(name = "renamed")]
fn renamed_in_rust() -> bool {
    true
}

/// Returns `f(t)` and `t` for a new tensor `t`, all as NumPy arrays whatever else comes in.
#[dlbridge::export(tensor_cls = "numpy.ndarray")]
fn lend_as_numpy(f: Function, #[rest] _others: Vec<Value>) -> Result<(Value, Tensor)> {
    let tensor = Tensor::zeros::<f32>([2])?;
    Ok((f.call((&tensor,))?, tensor))
}

#[dlbridge::export(tensor_cls = "builtins.int")]
fn lend_as_nonsense() {}

/// The same memory, in a tensor object of dlbridge's.
#[dlbridge::export]
fn rewrap(x: Tensor) -> Tensor {
    x
}

/// A native function that adds `amount` to an int.
#[dlbridge::export]
fn make_adder(amount: i64) -> Function {
    Function::new(move |x: i64| x + amount)
}

/// A native function that fails with a `ValueError`.
#[dlbridge::export]
fn make_failing(message: String) -> Function {
    Function::new(move || Err::<(), _>(Error::value_error(message.clone())))
}

/// A native function that panics.
#[dlbridge::export]
fn make_panicking() -> Function {
    Function::new(panic)
}

/// Fails with a chain of `count` causes, after checking that Rust can format it.
#[dlbridge::export]
fn fail_with_causes(count: usize) -> Result<()> {
    let wrap = |cause, index: usize| Error::value_error(index.to_string()).with_cause(cause);
    let error = (0..count).fold(Error::new("KeyError", "root"), wrap);
    assert_eq!(format!("{error:?}").lines().count(), count + 1);
    Err(error)
}

/// Fails with a Rust error that is its own source.
#[dlbridge::export]
fn fail_with_own_source() -> Result<()> {
    #[derive(Debug)]
    struct Circular;
    impl std::fmt::Display for Circular {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("circular")
        }
    }
    impl std::error::Error for Circular {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(self)
        }
    }
    Err(Error::from_std(Circular))
}
