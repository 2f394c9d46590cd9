//! The Python side of dlbridge: conversion both ways, callbacks, threads and shutdown.
//!
//! Depend on `dlbridge`, which re-exports what is meant for users as `dlbridge::python`.

#[cfg(any(Py_LIMITED_API, PyPy, GraalPy, not(Py_3_10), all(Py_GIL_DISABLED, not(Py_3_14))))]
compile_error!("dlbridge needs CPython 3.10 or later (free-threaded: 3.14), without PyO3's `abi3`");

mod call;
mod classes;
mod convert;
mod cpython;
mod error;
mod package;
mod runtime;
mod start;
mod tensor;
mod wrapper;

pub use call::callback::convert_func;
pub use convert::caster::{PyTensor, PyTensorMut, PyTensorView, extract, initialize, to_python};
pub use error::Exception;

/// What the macros and the `dlbridge` package build on. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::call::direct::direct_entry;
    pub use crate::call::exported::Builtin;
    pub use crate::classes::instance::ModuleClass;
    pub use crate::package::fill_package;
}

impl dlbridge_core::sealed::Converter for convert::PySource<'_, '_> {}
impl dlbridge_core::sealed::Converter for convert::PySink<'_, '_> {}

type Obj<'py> = pyo3::Bound<'py, pyo3::PyAny>;
type TypeObj<'py> = pyo3::Bound<'py, pyo3::types::PyType>;
