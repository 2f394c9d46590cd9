//! The error type of plain `#[pyfunction]`s.

use std::error::Error as StdError;
use std::{collections, fmt, io, num, str, string};

use dlbridge_core::Error;
use pyo3::exceptions as builtin;
use pyo3::prelude::*;

use super::Fallback;
use crate::cpython::{AsException, from_pyerr};
use crate::runtime::{init, with_python_even_at_exit};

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
        let convert = |py: Python<'_>| {
            // This may be the extension's first use of dlbridge. If it cannot start, the error
            // still crosses, and only cannot be asked for its bases and its cause.
            init(py).ok_for_now(py);
            from_pyerr(py, || error)
        };
        Self(with_python_even_at_exit(convert).unwrap_or_else(|error| error))
    }
}

/// Lets `?` take these errors too, by way of the type that converts them already.
macro_rules! from_by_way_of {
    ($Via:ty: $($type:ty),*) => {$(
        impl From<$type> for Exception {
            fn from(error: $type) -> Self {
                <$Via>::from(error).into()
            }
        }
    )*};
}

from_by_way_of!(
    PyErr: pyo3::CastError<'_, '_>,
    pyo3::CastIntoError<'_>,
    pyo3::pycell::PyBorrowError,
    pyo3::pycell::PyBorrowMutError,
    pyo3::pyclass::PyClassGuardError<'_, '_>,
    pyo3::pyclass::PyClassGuardMutError<'_, '_>,
    std::convert::Infallible
);

from_by_way_of!(
    Error: io::Error,
    num::ParseIntError,
    num::ParseFloatError,
    num::TryFromIntError,
    str::Utf8Error,
    string::FromUtf8Error,
    collections::TryReserveError,
    Box<dyn StdError + Send + Sync>
);

/// Lets `?` take dlbridge's error where a function returns PyO3's, and the other way round.
///
/// Rust allows a direct conversion only in a crate that defines one of the two. A function whose
/// error is [`Exception`] needs none.
///
/// ```
/// # use dlbridge_core::{Result, Tensor};
/// # use dlbridge_pyo3::OrRaise;
/// # use pyo3::prelude::*;
/// fn size(rows: usize) -> PyResult<usize> {
///     Ok(Tensor::zeros::<f32>([rows]).or_raise()?.shape()[0])
/// }
///
/// fn process_id(py: Python<'_>) -> Result<u32> {
///     Ok(py.eval(c"__import__('os').getpid()", None, None).or_raise()?.extract().or_raise()?)
/// }
/// ```
pub trait OrRaise<T> {
    /// The result with an error that converts to both.
    fn or_raise(self) -> Result<T, Exception>;
}

impl<T, E: Into<Exception>> OrRaise<T> for Result<T, E> {
    #[inline]
    fn or_raise(self) -> Result<T, Exception> {
        self.map_err(Into::into)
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

impl StdError for Exception {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source()
    }
}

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
