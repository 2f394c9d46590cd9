//! The callable behind `convert_func(f, builtins=True)`.
//!
//! It is a Python object of its own, so it works whichever library or release of dlbridge calls it.

use dlbridge_core::for_python::memory;
use dlbridge_core::{Function, Result};
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::call::{PythonCallee, name_of};
use crate::convert::{PySink, is_immutable_container};
use crate::cpython::{OrError, new_dict, new_tuple};
use crate::error::Exception;
use crate::runtime::runtime;
use crate::{Obj, wrapper};

/// Calls a function with builtins in place of the Arrays and Maps among its arguments.
#[pyclass(frozen, module = "dlbridge._native")]
pub(super) struct WithBuiltins(Py<PyAny>);

#[pymethods]
impl WithBuiltins {
    #[new]
    fn new(function: Py<PyAny>) -> Self {
        Self(function)
    }

    #[pyo3(signature = (*args, **keywords))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Exception> {
        let py = args.py();
        let (positional, named) = (memory::collect(args.iter().map(builtin_form))?, new_dict(py)?);
        for (name, value) in keywords.into_iter().flatten() {
            named.set_item(name, builtin_form(value)?)?;
        }
        Ok(self.0.bind(py).call(new_tuple(py, &positional)?, Some(&named))?)
    }

    /// Errors about a result name the function by this.
    fn __getattr__(&self, py: Python<'_>, name: &str) -> PyResult<String> {
        match name {
            "__qualname__" => Ok(name_of(self.0.bind(py))),
            _ => Err(PyAttributeError::new_err(memory::brief(name))),
        }
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyString>> {
        self.0.bind(py).repr()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        crate::classes::pickling::format(py)?.call_method1("record", ("with_builtins", &self.0))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.0)
    }
}

fn builtin_form(argument: Obj<'_>) -> Result<Obj<'_>> {
    match wrapper::value_of(&argument).filter(|value| is_immutable_container(value)) {
        Some(value) => {
            PySink::new(argument.py(), wrapper::tensor_class_of(&argument)).builtins(value)
        }
        None => Ok(argument),
    }
}

/// `callable`, made to take builtins.
pub(super) fn wrap_callable<'py>(callable: &Obj<'py>) -> Result<Obj<'py>> {
    let (py, wrapped) = (callable.py(), WithBuiltins::new(callable.clone().unbind()));
    Bound::new(py, wrapped).map(Bound::into_any).or_error(py)
}

/// `function`, made to take builtins if it is a Python callable that does not yet.
pub(super) fn wrap(py: Python<'_>, function: Function) -> Result<Function> {
    let Some(callee) = PythonCallee::of(&function) else { return Ok(function) };
    let callable = callee.callable(py);
    if runtime().is_py_func(callable) || callable.is_exact_instance_of::<WithBuiltins>() {
        return Ok(function);
    }
    PythonCallee::function(
        &wrap_callable(callable)?,
        None,
        callee.tensor_class(py),
        Some(&function),
    )
}
