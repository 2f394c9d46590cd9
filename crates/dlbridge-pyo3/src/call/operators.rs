//! What Python expects of the special methods that take another operand.

use dlbridge_core::{Error, Function, Result};
use pyo3::prelude::*;

use crate::Obj;

const COMPARISONS: [&str; 6] = ["eq", "ne", "lt", "le", "gt", "ge"];
/// Each also has a reflected form with an `r`, and most an in-place one with an `i`.
const ARITHMETIC: [&str; 14] = [
    "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift",
    "rshift", "and", "or", "xor",
];

/// Whether `Class.name` is an operator.
fn is_operator(name: &str) -> bool {
    let word = name.split_once(".__").and_then(|(_, special)| special.strip_suffix("__"));
    word.is_some_and(|word| {
        let plain = word.strip_prefix(['r', 'i']).unwrap_or(word);
        COMPARISONS.contains(&word) || ARITHMETIC.contains(&word) || ARITHMETIC.contains(&plain)
    })
}

/// `NotImplemented` if `error` says that an operator's operand did not convert, so that Python
/// asks the other one. What the operator itself raised stays an error.
#[cold]
pub(crate) fn decline<'py>(py: Python<'py>, member: &Function, error: Error) -> Result<Obj<'py>> {
    let name = member.summary().map(|summary| summary.name()).filter(|name| is_operator(name));
    let blamed = name.and_then(|name| error.message().strip_prefix(name));
    let blamed = blamed.and_then(|rest| rest.strip_prefix("(): argument '"));
    // With a traceback, it is the error of a call that a callback made.
    if blamed.is_some_and(|name| !name.starts_with("self'")) && error.traceback().is_empty() {
        return Ok(py.NotImplemented().into_bound(py));
    }
    Err(error)
}
