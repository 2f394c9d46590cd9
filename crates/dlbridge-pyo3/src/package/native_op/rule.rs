//! The core's shape rule, for each framework's tracer to ask.

use std::sync::Arc;

use dlbridge_core::for_python::shapes::{ShapeRule, Spec};
use dlbridge_core::{DataType, Error, Function, Value};
use pyo3::prelude::*;

use crate::call::parameter_names;
use crate::convert::read_object;
use crate::error::Exception;
use crate::{Obj, extract, to_python};

/// What a function's signature says of its outputs.
#[pyclass(frozen, name = "ShapeRule", module = "dlbridge._native")]
pub(super) struct Rule(pub Arc<ShapeRule>);

/// The rule of an exported function whose first `bound` arguments are given, or None for any other.
#[pyfunction]
pub(super) fn op_rule(
    function: &Obj<'_>,
    bound: usize,
    mutates: Vec<usize>,
) -> Result<Option<Rule>, Exception> {
    let summary = read_object::<Function>(function, "op(): argument 'fn'")?.summary();
    if let Some(name) = summary.filter(|it| it.is_async()).map(|it| it.name()) {
        let why = "returns before it has filled its outputs";
        return Err(Error::type_error(format!("op(): {name}() is async, so it {why}")).into());
    }
    let Some((summary, hints)) = summary.and_then(|it| Some((it, it.hints()?))) else {
        return Ok(None);
    };
    // The hints of the parameters follow the kind and the result.
    let hints: Vec<Value> = hints.get()?;
    let parameters = parameter_names(&summary).zip(hints.iter().skip(2).map(|hint| &**hint));
    Ok(Some(Rule(ShapeRule::new(summary.name(), parameters.skip(bound), &mutates)?.into())))
}

#[pymethods]
impl Rule {
    /// The dtype and sizes of each output, given those of each input.
    ///
    /// A negative size stands for one that is not known, and None for an unknown rank.
    fn outputs<'py>(&self, inputs: &Obj<'py>) -> Result<Obj<'py>, Exception> {
        let given: Vec<(DataType, Option<Vec<i64>>)> = extract(inputs)?;
        let given =
            given.iter().map(|(dtype, sizes)| Spec { dtype: *dtype, sizes: sizes.as_deref() });
        let given: Vec<_> = given.collect();
        let mut outputs = Vec::new();
        self.0.for_each_output(&given, |Spec { dtype, sizes }| {
            outputs.push((dtype, sizes.map(<[_]>::to_vec)));
            Ok(())
        })?;
        Ok(to_python(inputs.py(), outputs)?)
    }

    /// If the op takes a batch: for each input that has the batch's axes, the number of its others.
    fn batch_axes(&self) -> Option<Vec<Option<usize>>> {
        self.0.batch_axes()
    }
}
