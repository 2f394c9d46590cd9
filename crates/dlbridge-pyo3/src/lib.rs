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
mod event_loop;
#[cfg(feature = "logging")]
mod logging;
#[cfg(feature = "package")]
mod package;
mod runtime;
mod start;
mod tensor;
mod wrapper;

pub use call::convert_func;
pub use convert::caster::{PyTensor, PyTensorMut, PyTensorView, extract, initialize, to_python};
pub use error::{Exception, OrRaise};
pub use event_loop::start_event_loop;
#[cfg(feature = "logging")]
#[doc(hidden)]
pub use logging::log_to_python;

/// What the macros expand to, which `dlbridge` re-exports. It may change in any release.
#[doc(hidden)]
pub mod for_macros {
    pub use pyo3::PyErr;

    pub use crate::call::{Builtin, direct_entry};
    pub use crate::classes::exception::ModuleException;
    pub use crate::classes::instance::ModuleClass;
}

/// What the `Callback` of `dlbridge` is built on. It may change in any release.
#[doc(hidden)]
pub mod for_callback {
    pub use crate::call::async_calls;
    pub use crate::call::direct::{call, call_and_view};
}

#[cfg(feature = "package")]
#[doc(hidden)]
pub use package::fill_package;

impl dlbridge_core::for_python::Converter for convert::PySource<'_, '_> {}
impl dlbridge_core::for_python::Converter for convert::PySink<'_, '_> {}

type Obj<'py> = pyo3::Bound<'py, pyo3::PyAny>;
type TypeObj<'py> = pyo3::Bound<'py, pyo3::types::PyType>;

/// The class that tensors go to Python as. `None` means `dlbridge.Tensor`.
type TensorClass<'a, 'py> = Option<pyo3::Borrowed<'a, 'py, pyo3::types::PyType>>;
