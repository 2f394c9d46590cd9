//! What native classes do when they are pickled. The format itself is the `dlbridge` package's.

use pyo3::exceptions::{PyImportError, PyTypeError};
use pyo3::prelude::*;

/// The module that knows the format. An extension can run without it.
pub(crate) fn format(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("dlbridge._pickle").map_err(|error| {
        if !error.is_instance_of::<PyImportError>(py) {
            return error;
        }
        let refusal = PyTypeError::new_err("pickling a native object needs the dlbridge package");
        refusal.set_cause(py, Some(error));
        refusal
    })
}

/// The error of a `__reduce__` that refuses. Without one, Python would refuse only from pickle
/// protocol 2 on.
pub(crate) fn refuse(class: &str, why: &str) -> PyResult<()> {
    Err(PyTypeError::new_err(format!("cannot pickle a dlbridge.{class}, which {why}")))
}
