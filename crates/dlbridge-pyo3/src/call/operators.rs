//! What Python expects of the special methods that take another operand.

use dlbridge_core::for_macros::Summary;
use dlbridge_core::for_python::{Explanation, Reason};
use dlbridge_core::{Error, Result};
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

/// `NotImplemented` if `member` is an operator that refused its operand, so that Python asks the
/// other one. What the operator itself raised stays an error.
#[cold]
pub(super) fn decline<'py>(py: Python<'py>, member: &Summary, error: Error) -> Result<Obj<'py>> {
    let is_declined = refuses_operand(member, &error.explanation());
    if is_declined { Ok(py.NotImplemented().into_bound(py)) } else { Err(error) }
}

/// Like [`decline`], for the exception that a direct entry of revision 0 has raised.
#[cold]
pub(super) fn decline_for_revision_0<'py>(
    py: Python<'py>,
    member: &Summary,
    error: Error,
) -> Result<Obj<'py>> {
    // An error with a traceback came through Python code that the operator called, so it is not
    // about this call's operand.
    let is_declined = is_operator(member.name())
        && error.traceback().is_empty()
        && refuses_operand(member, &Explanation::of_revision_0(error.message()));
    if is_declined { Ok(py.NotImplemented().into_bound(py)) } else { Err(error) }
}

fn refuses_operand(member: &Summary, explanation: &Explanation<'_>) -> bool {
    explanation.refused_by == Some(member.name())
        && !matches!(explanation.reason, Reason::TOO_MANY_ARGUMENTS | Reason::INSTANCE_IN_USE)
        && is_operator(member.name())
}
