//! Gives the operators that Python has defined in torch a native kernel.

use dlbridge_core::for_python::{Kernel, LentKernel};
use dlbridge_core::{Error, Function, Result};
use pyo3::prelude::*;

use super::rule::Rule;
use crate::Obj;
use crate::convert::read_object;
use crate::error::Exception;
use crate::tensor::frameworks::torch::{Eager, Operator, Scalar};

/// Makes an exported function the CPU kernel of the operators with these names, if torch allows.
///
/// Their schema has the rule's inputs, and then arguments of `types`, of which the first are the
/// `attributes`. `refuse_tangents` is called first while forward mode is on.
#[pyfunction]
pub(super) fn op_register(
    names: Vec<String>,
    rule: &Rule,
    function: &Obj<'_>,
    attributes: Vec<String>,
    types: Vec<String>,
    refuse_tangents: &Obj<'_>,
) -> Result<bool, Exception> {
    let Some(eager) = Eager::get(function.py())? else { return Ok(false) };
    let kernel = Kernel::new(read_object::<Function>(function, "the function")?);
    let kernel = kernel.mutating(rule.0.mutated().collect());
    let operator = Operator {
        kernel: LentKernel::new(kernel, attributes.iter().map(String::as_str)),
        rule: rule.0.clone(),
        scalars: types.iter().map(|name| scalar_named(name)).collect::<Result<_>>()?,
        refuse_tangents: read_object(refuse_tangents, "refuse_tangents")?,
    };
    Ok(operator.register(eager, &names)?)
}

/// `name` is a type as torch prints it, for which a `SymInt` is an `int`.
fn scalar_named(name: &str) -> Result<Scalar> {
    Ok(match name {
        "bool" => Scalar::Bool,
        "float" => Scalar::Float,
        "int" => Scalar::Int,
        "Optional[int]" => Scalar::OptionalInt,
        "str" => Scalar::Text,
        _ => return Err(Error::type_error(format!("an operator cannot take a {name}"))),
    })
}
