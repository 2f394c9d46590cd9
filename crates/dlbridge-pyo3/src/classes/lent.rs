//! A bare `DLTensor*` as a callback's argument.

use std::sync::Arc;

use dlbridge_abi::call::type_index;
use dlbridge_core::for_python::LentTensor;
use dlbridge_core::{Device, Result, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::into_python;
use crate::Obj;
use crate::cpython::OrError;
use crate::error::Exception;
use crate::tensor::as_native;

#[inline(always)]
pub(crate) fn is_lent(value: &ValueRef) -> bool {
    value.as_raw().type_index == type_index::DL_TENSOR_PTR && !value.is_none()
}

/// A tensor that is lent for the length of one call.
#[pyclass(frozen, module = "dlbridge", name = "LentTensor")]
struct PyLentTensor(Arc<LentTensor>);

pub(crate) fn wrap_lent(py: Python<'_>, tensor: Arc<LentTensor>) -> Result<Obj<'_>> {
    Ok(Bound::new(py, PyLentTensor(tensor)).or_error(py)?.into_any())
}

impl PyLentTensor {
    fn forward<'py>(
        &self,
        method: &str,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Exception> {
        Ok(as_native(args.py(), &self.0.working_copy()?)?.call_method(method, args, keywords)?)
    }
}

#[pymethods]
impl PyLentTensor {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(into_python(py, self.0.shape.clone())?)
    }

    /// The element type.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(into_python(py, self.0.dtype)?)
    }

    /// Where the elements are.
    #[getter]
    fn device<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(into_python(py, self.0.device)?)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        let device = if self.0.device.is_host() { Device::CPU } else { self.0.device };
        (device.device_type(), device.index())
    }

    #[pyo3(signature = (*args, **keywords))]
    fn __dlpack__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Exception> {
        self.forward("__dlpack__", args, keywords)
    }

    #[pyo3(signature = (*args, **keywords))]
    fn __array__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Exception> {
        self.forward("__array__", args, keywords)
    }

    fn __bool__(&self) -> Result<bool, Exception> {
        let has_one_element = self.0.shape.0.iter().all(|&size| size == 1);
        Ok(!has_one_element || super::tensor::is_true(&self.0.working_copy()?)?)
    }

    fn __reduce__(&self) -> PyResult<()> {
        crate::classes::pickling::refuse(
            "LentTensor",
            "is lent for one call; pickle `from_dlpack` of it",
        )
    }

    fn __repr__(&self) -> String {
        let state = if self.0.has_expired() { ", expired" } else { "" };
        format!("<dlbridge.LentTensor {}{:?}{state}>", self.0.dtype, self.0.shape.0)
    }
}
