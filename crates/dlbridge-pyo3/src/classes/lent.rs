//! A bare `DLTensor*` as a callback's argument.
//!
//! Its memory may be gone once the callback returns, and an array made from it could not be
//! revoked. So whatever leaves the wrapper is a copy, whose changes are written back at the end.
#![allow(unsafe_code)]

use std::sync::{Mutex, MutexGuard, PoisonError};

use dlbridge_abi::call::type_index;
use dlbridge_core::internal::Scratch;
use dlbridge_core::{DataType, Device, Error, Result, Shape, Tensor, TensorRef, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::into_python;
use super::tensor::shape_of;
use crate::Obj;
use crate::error::{Exception, OrError};
use crate::tensor::as_native;

#[inline(always)]
pub(crate) fn is_lent(value: &ValueRef) -> bool {
    value.as_raw().type_index == type_index::DL_TENSOR_PTR && !value.is_none()
}

struct Loan {
    /// Owns nothing, so it must never leave this module.
    lent: Tensor,
    /// A copy as it was made, and the one that Python has.
    copies: Option<(Tensor, Tensor)>,
}

/// A tensor that is lent for the length of one call.
#[pyclass(frozen, module = "dlbridge")]
struct LentTensor {
    shape: Shape,
    dtype: DataType,
    device: Device,
    loan: Mutex<Option<Loan>>,
}

impl LentTensor {
    fn loan(&self) -> MutexGuard<'_, Option<Loan>> {
        self.loan.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn working_copy(&self) -> Result<Tensor> {
        let expired =
            || Error::new("BufferError", "the tensor was lent only for a call that has ended");
        let mut loan = self.loan();
        let Loan { lent, copies } = loan.as_mut().ok_or_else(expired)?;
        let (_, working) = match copies {
            Some(copies) => copies,
            None => copies.insert((lent.copy()?, lent.copy()?)),
        };
        Ok(working.clone())
    }

    fn forward<'py>(
        &self,
        method: &str,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Exception> {
        Ok(as_native(args.py(), &self.working_copy()?)?.call_method(method, args, keywords)?)
    }
}

#[pymethods]
impl LentTensor {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(into_python(py, self.shape.clone())?)
    }

    /// The element type.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(into_python(py, self.dtype)?)
    }

    /// Where the elements are.
    #[getter]
    fn device<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(into_python(py, self.device)?)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        let device = if self.device.is_host() { Device::CPU } else { self.device };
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

    fn __reduce__(&self) -> PyResult<()> {
        crate::package::pickle::refuse(
            "LentTensor",
            "is lent for one call; pickle `from_dlpack` of it",
        )
    }

    fn __repr__(&self) -> String {
        let state = if self.loan().is_some() { "" } else { ", expired" };
        format!("<dlbridge.LentTensor {}{:?}{state}>", self.dtype, self.shape.0)
    }
}

/// The wrappers of one call. They expire when this is dropped, which the call must not outlast.
#[allow(clippy::box_collection, reason = "every callback sets up and checks one word")]
pub(crate) struct Loans<'py>(Option<Box<Vec<Bound<'py, LentTensor>>>>);

impl<'py> Loans<'py> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(None)
    }

    /// # Safety
    /// `self` must be dropped while `value` is still valid.
    #[cold]
    pub unsafe fn lend(&mut self, py: Python<'py>, value: &ValueRef) -> Result<Obj<'py>> {
        // SAFETY: the tensor is dropped when the loan ends, and is only ever copied from or to.
        let lent = Scratch::with(|scratch| unsafe {
            Tensor::wrap(TensorRef::lent(value, scratch)?.raw(), ())
        });
        let lent = lent.map_err(|mismatch| mismatch.about("a lent tensor"))?;
        let (shape, dtype, device) = (shape_of(lent.shape()), lent.dtype(), lent.device());
        let loan = Mutex::new(Some(Loan { lent, copies: None }));
        let wrapper = Bound::new(py, LentTensor { shape, dtype, device, loan }).or_error(py)?;
        self.0.get_or_insert_default().push(wrapper.clone());
        Ok(wrapper.into_any())
    }

    /// Ends the loans, and writes back what Python changed.
    #[inline(always)]
    pub fn end(mut self) -> Result<()> {
        let outcome = if self.0.is_none() { Ok(()) } else { self.end_all() };
        std::mem::forget(self);
        outcome
    }

    #[cold]
    fn end_all(&mut self) -> Result<()> {
        let wrappers = self.0.take().unwrap_or_default();
        let loans: Vec<_> = wrappers.iter().filter_map(|it| it.get().loan().take()).collect();
        // One that fails must not cost the others their changes.
        let mut outcome = Ok(());
        for Loan { lent, copies } in loans {
            if let Some((before, after)) = copies {
                outcome = outcome.and(lent.write_changes(&before, &after));
            }
        }
        outcome
    }
}

impl Drop for Loans<'_> {
    fn drop(&mut self) {
        let _ = self.end_all();
    }
}
