//! Raises the errors that `#[dlbridge::exception]` declares. `classes` builds their classes.

use dlbridge_core::for_macros::ExceptionInfo;
use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::to_python;
use crate::cpython::{AsException, OrError};
use crate::runtime::{Services, ThisCopy, init, runtime};
use crate::{Obj, TensorClass, TypeObj};

/// The shared dict of the classes that have been built, by [`key_of`].
pub(crate) fn declared_classes(py: Python<'_>) -> Result<Bound<'_, PyDict>> {
    init(py)?;
    // The namespace may be that of an older copy, which does not make this entry.
    let entry = ("exceptions", PyDict::new(py));
    let classes = runtime().namespace(py)?.call_method1("setdefault", entry).or_error(py)?;
    classes.cast_into().or_error(py)
}

pub(crate) fn key_of(info: &'static ExceptionInfo) -> usize {
    std::ptr::from_ref(info).addr()
}

/// Imports the nearest base that is not declared in Rust.
pub(crate) fn python_base<'py>(py: Python<'py>, info: &ExceptionInfo) -> Result<TypeObj<'py>> {
    let path = info.python_base();
    let (module, name) = path.rsplit_once('.').unwrap_or(("builtins", path));
    py.import(module).and_then(|module| module.getattr(name)).or_error(py)?.cast_into().or_error(py)
}

/// The class of `info`, or its nearest base if it was added to no module. Python could neither
/// catch nor pickle a class that it cannot name.
pub(super) fn nearest_class<'py>(
    py: Python<'py>,
    info: &'static ExceptionInfo,
) -> Result<TypeObj<'py>> {
    let known = declared_classes(py)?;
    match info.lineage().find_map(|info| known.get_item(key_of(info)).transpose()) {
        Some(class) => class.or_error(py)?.cast_into().or_error(py),
        None => python_base(py, info),
    }
}

/// Gives `exception` the fields of `error`, if that has any.
pub(super) fn set_fields<'py>(
    exception: &Obj<'py>,
    error: &Error,
    tensors: TensorClass<'_, 'py>,
) -> Result<()> {
    let (Some(declaration), py) = (error.declaration(), exception.py()) else { return Ok(()) };
    let fields = ThisCopy::to_builtins(py, &declaration.fields, tensors)?;
    let attributes = exception.getattr("__dict__").or_error(py)?;
    attributes.call_method1("update", (fields,)).or_error(py).map(drop)
}

/// Makes the exception now if the error has fields, while the call's tensor class is known.
#[cold]
#[inline(never)]
pub(crate) fn with_fields_in<'py>(
    py: Python<'py>,
    error: Error,
    tensors: TensorClass<'_, 'py>,
) -> Error {
    if tensors.is_none() || error.chain().all(|error| error.declaration().is_none()) {
        return error;
    }
    to_python::raise(py, error, tensors);
    Error::fetch(py)
}
