//! The end of a call whose function has returned something to await.
//!
//! Such a call gives, as an opaque value, a coroutine that awaits and checks the outputs. No output
//! is opaque, so its caller knows that it has to run one. The package's `_coroutines.py` has both halves.

use dlbridge_core::for_python::Unpacked;
use dlbridge_core::{Result, Value, ValueRef};
use pyo3::prelude::*;

use super::{Mode, PyFunc, ask_to_log};
use crate::convert::read_object;
use crate::cpython::{OrError, host_object};
use crate::event_loop::{Home, running_loop};
use crate::runtime::StrongRef;
use crate::{Obj, TensorClass};

const MODULE: &str = "dlbridge._coroutines";

/// What `operation` gives for a `result` that must be awaited.
#[cold]
pub(super) fn complete(
    operation: &Bound<'_, PyFunc>,
    result: &Obj<'_>,
    callers_class: TensorClass<'_, '_>,
) -> Result<Value> {
    let asynchronous = match operation.get().mode {
        Mode::Numpy => None,
        Mode::Eager { asynchronous } => Some(asynchronous),
    };
    let py = operation.py();
    // Only on a loop's thread does the coroutine go to Python, with nobody to convert its outputs.
    let args = (operation, result, asynchronous, running_loop(py)?.and(callers_class));
    let coroutine = py.import(MODULE).and_then(|module| module.call_method1("complete", args));
    coroutine.map(StrongRef::opaque).or_error(py)
}

/// The coroutine that an operation has given in place of its outputs, if it has.
pub(crate) fn unfinished<'py>(py: Python<'py>, outputs: &ValueRef) -> Option<Obj<'py>> {
    let Unpacked::Opaque(coroutine) = outputs.unpack() else { return None };
    Some(host_object(py, coroutine))
}

/// The outputs, from the `outcome` of that coroutine.
pub(crate) fn finished(py: Python<'_>, outcome: Result<Obj<'_>>) -> Result<Value> {
    let outputs = outcome.and_then(|outputs| read_object(&outputs, "a py_func's outputs"));
    outputs.inspect_err(|error| ask_to_log(py, error))
}

/// The `outputs` of `operation`, after waiting for any coroutine. It came to Rust from `home`.
pub(crate) fn waited_for(
    operation: &Obj<'_>,
    outputs: Value,
    home: Option<&Home>,
) -> Result<Value> {
    let py = operation.py();
    let Some(coroutine) = unfinished(py, &outputs) else { return Ok(outputs) };
    let home = home.and_then(|home| Some((home.event_loop(py)?, home.context(py))));
    let outcome =
        py.import(MODULE).and_then(|it| it.call_method1("wait", (operation, coroutine, home)));
    finished(py, outcome.or_error(py))
}
