//! The frameworks' dtypes that travel as plain objects or classes, until a `DataType` is asked for.

use dlbridge_core::{DataType, Result};
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{lookup, numpy};
use crate::Obj;
use crate::convert::Lineage;
use crate::cpython::{OrError, call, class_of, text_of};

/// The dtype that `object` stands for, such as `numpy.float32` or `tf.float32`.
pub(crate) fn of(object: &Obj<'_>) -> Result<Option<DataType>> {
    let py = object.py();
    let by_numpy = || numpy::dtype_of(&call(&lookup(py, "numpy", "dtype")?, &[object])?);
    if object.cast::<PyType>().is_ok_and(|class| Lineage::of(class).inherits("numpy", "generic")) {
        return by_numpy();
    }
    let lineage = Lineage::of(&class_of(object));
    if lineage.inherits("jax", "_ScalarMeta") {
        return by_numpy();
    }
    let name = if lineage.inherits("tensorflow", "DType") {
        text_of(&object.getattr("name").or_error(py)?)?
    } else if NAMED_BY_STR.iter().any(|(package, name)| lineage.inherits(package, name)) {
        text_of(object)?.to_lowercase()
    } else {
        return Ok(None);
    };
    // Where a name has dots, as `mlx.core.float32` has, they follow its module.
    Ok(match name.rsplit('.').next().unwrap_or_default() {
        "boolean" => "bool",
        "halffloat" => "float16",
        "float" => "float32",
        "double" => "float64",
        name => name,
    }
    .parse()
    .ok())
}

/// The classes whose instances give their name through `str`.
const NAMED_BY_STR: [(&str, &str); 6] = [
    ("array_api_strict", "DType"),
    ("mlx", "Dtype"),
    ("pandas", "ExtensionDtype"),
    ("polars", "DataType"),
    ("polars", "DataTypeClass"),
    ("pyarrow", "DataType"),
];
