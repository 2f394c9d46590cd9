//! Ops whose outputs follow from the Rust signature, and which therefore need no Python to run.

mod rule;

use pyo3::prelude::*;

pub(super) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<rule::Rule>()?;
    module.add_function(wrap_pyfunction!(rule::op_rule, module)?)
}
