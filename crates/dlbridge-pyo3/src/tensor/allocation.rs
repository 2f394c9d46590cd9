//! New tensors on a device, from the framework that another tensor came from.

use dlbridge_core::{DataType, Device, Error, Result, Tensor, ValueRef};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::origin;
use crate::Obj;
use crate::convert::{Route, read_object, type_name};
use crate::cpython::{OrError, call, call_with, class_of, optional_attribute};

/// The tensor that a framework is asked for.
pub(crate) struct Wanted<'a> {
    pub dtype: DataType,
    pub shape: &'a [usize],
    pub device: Device,
}

impl Wanted<'_> {
    /// Calls `empty(shape, **keywords)`, and takes the tensor in, on its framework's own stream.
    pub fn make_with<'py>(
        &self,
        empty: &Obj<'py>,
        keywords: &[(&str, Obj<'py>)],
    ) -> Result<Tensor> {
        read_object(&call_with(empty, &[&self.shape(empty.py())?], keywords)?, "the new tensor")
    }

    pub fn shape<'py>(&self, py: Python<'py>) -> Result<Obj<'py>> {
        PyTuple::new(py, self.shape).map(Bound::into_any).or_error(py)
    }

    /// The dtype as the attribute of `namespace` that has its name.
    pub fn dtype_in<'py>(&self, namespace: &Obj<'py>) -> Result<Obj<'py>> {
        // torch has an underscore before the lanes of its one vector dtype.
        let name = self.dtype.to_string().replace("fnx2", "fn_x2");
        optional_attribute(namespace, &name)?.ok_or_else(|| {
            let why = format!("cannot allocate {} on {}", self.dtype, self.device);
            Error::type_error(format!("{why}: the framework has no such dtype"))
        })
    }
}

/// Answers the core's request for a new tensor.
pub(crate) fn answer(py: Python<'_>, request: &ValueRef) -> Result<Option<Tensor>> {
    let (like, dtype, shape): (Tensor, _, Vec<usize>) = request.get()?;
    let Some(object) = origin(py, &like) else { return Ok(None) };
    let wanted = Wanted { dtype, shape: &shape, device: like.device() };
    Route::of(&object)?.adapter().map_or(Ok(None), |adapter| (adapter.allocate)(&object, &wanted))
}

/// The array API's `empty`, for a framework whose tensors can be written.
pub(super) fn by_array_api(like: &Obj<'_>, wanted: &Wanted<'_>) -> Result<Option<Tensor>> {
    match in_namespace(like, wanted)? {
        // An immutable tensor may be a constant that the framework shares.
        Some(made) if made.is_read_only() => Err(Error::new(
            "BufferError",
            format!("a new {} is read-only, so it cannot be an output", type_name(&class_of(like))),
        )),
        made => Ok(made),
    }
}

/// The array API's `empty`, whatever its flags.
pub(super) fn in_namespace(like: &Obj<'_>, wanted: &Wanted<'_>) -> Result<Option<Tensor>> {
    let py = like.py();
    let Some(get) = optional_attribute(like, "__array_namespace__")? else { return Ok(None) };
    let (namespace, device) = (call(&get, &[])?, like.getattr("device").or_error(py)?);
    let keywords = [("dtype", wanted.dtype_in(&namespace)?), ("device", device)];
    wanted.make_with(&namespace.getattr("empty").or_error(py)?, &keywords).map(Some)
}
