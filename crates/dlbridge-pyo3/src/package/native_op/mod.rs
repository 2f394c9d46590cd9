//! Ops whose outputs follow from the Rust signature, and which therefore need no Python to run.

mod autograd;
mod operator;
mod rule;
mod shortcut;

use pyo3::prelude::*;

pub(super) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<rule::Rule>()?;
    module.add_class::<shortcut::Shortcut>()?;
    module.add_function(wrap_pyfunction!(autograd::op_start_torch, module)?)?;
    module.add_function(wrap_pyfunction!(operator::op_register, module)?)?;
    module.add_function(wrap_pyfunction!(rule::op_rule, module)?)
}
