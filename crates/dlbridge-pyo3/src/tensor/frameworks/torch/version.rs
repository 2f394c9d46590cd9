//! Reads the counter that torch advances at each in-place operation.

use dlbridge_core::{Result, TensorRef};
use pyo3::prelude::*;

use super::{Torch, shim};
use crate::Obj;
use crate::cpython::{OrError, call_method};

/// The tensor's count. An inference tensor has none.
pub(in crate::tensor) fn version(tensor: &Obj<'_>) -> Result<Option<i64>> {
    let py = tensor.py();
    if let Some(version) = shim::version(Torch::get(py)?, tensor) {
        return Ok(version.map(i64::from));
    }
    if call_method(tensor, "is_inference")?.is_truthy().or_error(py)? {
        return Ok(None);
    }
    tensor.getattr("_version").and_then(|version| version.extract()).map(Some).or_error(py)
}

/// Whether `object`, whose elements are `tensor`, has no other memory in its storage.
pub(in crate::tensor) fn fills_its_storage(object: &Obj<'_>, tensor: &TensorRef) -> Result<bool> {
    let (py, torch) = (object.py(), Torch::get(object.py())?);
    let size = match shim::storage_size(torch, object) {
        Some(size) => size,
        None => call_method(&torch.storage(object)?, "nbytes")?.extract().or_error(py)?,
    };
    Ok(size == tensor.nbytes() as i64)
}

/// A tensor on the same memory, with a count of its own.
pub(in crate::tensor) fn with_own_version<'py>(tensor: &Obj<'py>) -> Result<Obj<'py>> {
    tensor.getattr(pyo3::intern!(tensor.py(), "data")).or_error(tensor.py())
}

pub(in crate::tensor) fn copy<'py>(tensor: &Obj<'py>) -> Result<Obj<'py>> {
    call_method(tensor, "clone")
}
