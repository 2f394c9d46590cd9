//! A registry of the builtins that any copy of dlbridge has made, so that native code can call them
//! without going through Python.

use dlbridge_core::for_python::{Args, Callee, Reply};
use dlbridge_core::{Function, Result, Value};
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict};

use crate::call::BuiltinCallee;
use crate::cpython::OrError;
use crate::runtime::{StrongRef, runtime};
use crate::{Obj, wrapper};

/// The shared dict from each builtin to its type-erased form.
pub(crate) const BUILTINS: &str = "builtins";

/// Records for good that `erased` is what native code calls when it is given `builtin`.
pub(crate) fn register_builtin(builtin: &Obj<'_>, erased: Function) -> Result<()> {
    // The summary is copied, since readers take a function's summary to be of its maker's revision,
    // and `erased` may come from a library of another revision.
    let summary = erased.summary().map(|summary| &*Box::leak(Box::new(summary)));
    let (py, callee) =
        (builtin.py(), BuiltinCallee { builtin: StrongRef::new(builtin.clone()), erased });
    let erased =
        runtime().wrap(py, &Value::from(Function::from_shared_callee(callee, summary)), None)?;
    runtime().get(py, BUILTINS)?.set_item(builtin, erased).or_error(py)
}

impl Callee for BuiltinCallee {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        self.erased.forward(args, reply)
    }
}

impl BuiltinCallee {
    pub fn of(function: &Function) -> Option<&Self> {
        function.downcast()
    }

    /// The type-erased form of `callable`, if any copy of dlbridge exported it.
    pub fn find(callable: &Obj<'_>) -> Result<Option<Function>> {
        if !callable.is_exact_instance_of::<PyCFunction>() {
            return Ok(None);
        }
        let py = callable.py();
        let registry = runtime().get(py, BUILTINS)?.cast_into::<PyDict>().or_error(py)?;
        let found = registry.get_item(callable).or_error(py)?;
        found.as_ref().and_then(wrapper::value_of).map(|value| value.get()).transpose()
    }
}
