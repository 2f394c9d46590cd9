//! The error type of plain `#[pyfunction]`s.

use std::error::Error as StdError;
use std::fmt;

use dlbridge_core::Error;
use pyo3::exceptions as builtin;
use pyo3::prelude::*;

use crate::cpython::{AsException, from_pyerr};
use crate::runtime::with_python_even_at_exit;

/// An error of dlbridge or of PyO3, for `?` in a plain `#[pyfunction]`.
///
/// ```
/// # use dlbridge_core::Tensor;
/// # use dlbridge_pyo3::{Exception, PyTensor};
/// #[pyo3::pyfunction]
/// fn zeros(size: usize) -> Result<PyTensor, Exception> {
///     Ok(Tensor::zeros::<f32>([size])?.into())
/// }
/// ```
#[derive(Debug)]
pub struct Exception(Error);

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(with_python_even_at_exit(|py| from_pyerr(py, || error)).unwrap_or_else(|error| error))
    }
}

impl From<Exception> for Error {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        let convert = |py: Python<'_>| {
            exception.0.raise(py);
            Self::fetch(py)
        };
        with_python_even_at_exit(convert)
            .unwrap_or_else(|error| builtin::PyRuntimeError::new_err(error.to_string()))
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Exception {}

/// Recognises PyO3's error and our own in a chain of Rust errors.
pub(crate) fn adopt_error(error: &(dyn StdError + 'static)) -> Option<Error> {
    if let Some(exception) = error.downcast_ref::<Exception>() {
        return Some(exception.0.clone());
    }
    let error = error.downcast_ref::<PyErr>()?;
    Some(
        with_python_even_at_exit(|py| from_pyerr(py, || error.clone_ref(py)))
            .unwrap_or_else(|error| error),
    )
}
