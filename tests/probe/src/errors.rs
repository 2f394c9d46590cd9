//! Exception classes, and what Rust asks of errors.

use std::path::PathBuf;

use dlbridge::Context;
use dlbridge::prelude::*;

crate::members! {
    Diverged, BadSetting, Locked, Refused, diverge, diverge_plainly, fail_with_bad_setting, lock,
    refuse, fail_unlisted, is_instance_of, causes_of, error_attribute, in_context, parse_in_context,
}

/// Any failure of the solver.
#[dlbridge::exception(base = "ArithmeticError")]
#[derive(Debug, thiserror::Error)]
#[error("failed at step {step}")]
struct SolverError {
    step: u64,
}

/// The residual grew.
#[dlbridge::exception(base = SolverError)]
#[derive(Debug, thiserror::Error)]
#[error("diverged at step {step}")]
struct Diverged {
    step: u64,
    residuals: Vec<f64>,
    state: Option<Tensor>,
}

#[dlbridge::export]
fn diverge(step: u64, #[default(None)] state: Option<Tensor>) -> Result<()> {
    let state = state.map(|state| state.copy()).transpose()?;
    Err(Diverged { step, residuals: vec![1.0, 8.0], state })?
}

#[dlbridge::export]
fn diverge_plainly(step: u64) -> Result<(), Diverged> {
    Err(Diverged { step, residuals: Vec::new(), state: None })
}

#[dlbridge::exception(base = "ValueError")]
#[derive(Debug, thiserror::Error)]
#[error("{name} is no number, on line {}", line.get())]
struct BadSetting {
    name: String,
    #[skip]
    line: std::num::NonZeroU8,
    source: std::num::ParseIntError,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot start")]
struct Undeclared(#[from] BadSetting);

/// Fails with a declared error in the middle of a chain.
#[dlbridge::export]
fn fail_with_bad_setting(name: String, text: &str) -> Result<i32, Undeclared> {
    let line = std::num::NonZeroU8::MIN;
    Ok(text.parse().map_err(|source| BadSetting { name, line, source })?)
}

/// Its field has the name of one of its base's own.
#[dlbridge::exception(base = "PermissionError")]
#[derive(Debug, thiserror::Error)]
#[error("{} is locked", filename.display())]
struct Locked {
    filename: PathBuf,
}

#[dlbridge::export]
fn lock(filename: PathBuf) -> Result<(), Locked> {
    Err(Locked { filename })
}

#[dlbridge::exception(base = "struct.error")]
#[derive(Debug, thiserror::Error)]
enum Refused {
    #[error("too long by {0}")]
    TooLong(u8),
}

#[dlbridge::export]
fn refuse() -> Result<(), Refused> {
    Err(Refused::TooLong(2))
}

/// The extension does not add it to its module.
#[dlbridge::exception(base = SolverError)]
#[derive(Debug, thiserror::Error)]
#[error("stalled")]
struct Unlisted {
    step: u64,
}

#[dlbridge::export]
fn fail_unlisted() -> Result<(), Unlisted> {
    Err(Unlisted { step: 4 })
}

fn error_of(f: &Function, args: Vec<Value>) -> Result<Error> {
    f.call::<()>(args).err().ok_or_else(|| Error::value_error("the function did not fail"))
}

/// Those of `classes` that the error of `f(*args)` is an instance of.
#[dlbridge::export]
fn is_instance_of(
    classes: Vec<String>,
    f: Function,
    #[rest] args: Vec<Value>,
) -> Result<Vec<String>> {
    let error = error_of(&f, args)?;
    Ok(classes.into_iter().filter(|class| error.is_instance_of(class)).collect())
}

/// The text of each cause of the error of `f()`.
#[dlbridge::export]
fn causes_of(f: Function) -> Result<Vec<String>> {
    let error = error_of(&f, Vec::new())?;
    Ok(std::iter::successors(error.cause(), |it| it.cause()).map(Error::to_string).collect())
}

#[dlbridge::export]
fn error_attribute(name: &str, f: Function, #[rest] args: Vec<Value>) -> Result<i64> {
    error_of(&f, args)?.attribute(name)
}

#[dlbridge::export]
fn in_context(context: &str, f: Function, #[rest] args: Vec<Value>) -> Result<Value> {
    f.call(args).context(context)
}

#[dlbridge::export]
fn parse_in_context(text: &str) -> Result<u8> {
    text.parse::<u8>().with_context(|| format!("parsing {text:?}"))
}
