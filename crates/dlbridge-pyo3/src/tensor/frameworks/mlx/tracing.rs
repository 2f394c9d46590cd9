//! Whether one of MLX's transformations is watching an array.

use dlbridge_core::Result;
use pyo3::prelude::*;

use crate::Obj;
use crate::cpython::{OrError, call, call_method};
use crate::tensor::frameworks::lookup;

/// Whether an evaluated array depends on an input of a running transformation.
///
/// MLX has no function for this, but evaluation removes the graph of every other array.
pub(super) fn is_traced(array: &Obj<'_>) -> Result<bool> {
    /// What `unshare` may have added. Each has one input, which is listed just before it.
    const COPYING: [&str; 4] = ["AsType", "Broadcast", "Reshape", "Squeeze"];
    let (py, operations) = (array.py(), operations_of(array)?);
    let last = operations.iter().rfind(|name| !COPYING.contains(&name.as_str()));
    if last.is_none_or(|name| name == "StopGradient") {
        return Ok(false);
    }
    // The graph may be left from a transformation that has ended. A new array's would not be.
    let derived = call(&lookup(py, "mlx.core", "stop_gradient")?, &[array])?;
    call(&lookup(py, "mlx.core", "eval")?, &[&derived])?;
    Ok(!operations_of(&derived)?.is_empty())
}

/// The names of the operations in the array's graph, each after its inputs.
fn operations_of(array: &Obj<'_>) -> Result<Vec<String>> {
    let py = array.py();
    let file = call(&lookup(py, "io", "StringIO")?, &[])?;
    call(&lookup(py, "mlx.core", "export_to_dot")?, &[&file, array])?;
    let graph: String = call_method(&file, "getvalue")?.extract().or_error(py)?;
    // An operation reads `[label ="Multiply", shape=rectangle]`.
    let labels = graph.split("[label").skip(1).filter_map(|node| node.split('"').nth(1));
    Ok(labels.map(String::from).collect())
}
