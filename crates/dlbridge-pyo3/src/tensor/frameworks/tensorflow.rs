//! TensorFlow.

use dlbridge_core::for_python::Read;
use dlbridge_core::{Mismatch, Result, Tensor};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use super::{force_read_only, get_or_load, lookup, warn_watched, within};
use crate::convert::{Frame, Lineage, Route, Rule, read_object};
use crate::cpython::{OrError, call, call_with, class_of, optional_attribute};
use crate::runtime::{StrongRef, without_gil};
use crate::tensor::allocation::Wanted;
use crate::tensor::capsule::{self, Form};
use crate::tensor::{Adapter, Protection, copy_unless, dunder, is_aligned, unfit_for, unpinned};
use crate::{Obj, TypeObj};

pub(crate) static TENSOR: Rule = Rule {
    claims: |class| {
        Ok(class.inherits("tensorflow", "EagerTensor") || class.is("tensorflow", "Tensor"))
    },
    route: Route::Tensor(&ADAPTER),
};

static ADAPTER: Adapter = Adapter {
    package: Some("tensorflow"),
    protection: Protection::Immutable,
    export,
    allocate,
    produces: |class| {
        let lineage = Lineage::of(class);
        Ok(lineage.is("tensorflow", "Tensor") || lineage.is("tensorflow", "EagerTensor"))
    },
    ..Adapter::importing(import)
};

/// TensorFlow aborts the process when it is asked to export some of its other dtypes.
const EXPORTABLE: &str = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 \
    float16 bfloat16 float32 float64 complex64 complex128";

fn is_exportable(dtype: &str) -> bool {
    EXPORTABLE.split_whitespace().any(|name| name == dtype)
}

fn import(tensor: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    let dtype: String = tensor
        .getattr("dtype")
        .and_then(|dtype| dtype.getattr("name")?.extract())
        .or_error(tensor.py())?;
    if !is_exportable(&dtype) {
        return Err(Mismatch::wrong_type(
            "a tensor of numbers",
            format_args!("a TensorFlow tensor of dtype {dtype}"),
        ));
    }
    let managed = if optional_attribute(tensor, "__dlpack__")?.is_some() {
        // TensorFlow's `__dlpack__` refuses the `stream` keyword.
        dunder::request_on(tensor, None)?
    } else if Lineage::of(&class_of(tensor)).inherits("tensorflow", "EagerTensor") {
        // TensorFlow has `__dlpack__` only from 2.20 on.
        let to_dlpack = lookup(tensor.py(), "tensorflow", "experimental.dlpack.to_dlpack")?;
        capsule::take(&call_with(&to_dlpack, &[tensor], &[])?)?
    } else {
        return Err(Mismatch::wrong_type("a tensor with values", "a symbolic TensorFlow tensor"));
    };
    let imported = capsule::adopt(managed, frame, Some(tensor), force_read_only)?;
    if is_watched(tensor)? {
        warn_watched(tensor.py(), "a TensorFlow GradientTape or ForwardAccumulator")?;
    }
    Ok(imported)
}

/// Asks what TensorFlow's own functions ask before they record themselves. It has no public way.
fn is_watched(tensor: &Obj<'_>) -> Result<bool> {
    static GRADIENT_TYPES: PyOnceLock<StrongRef> = PyOnceLock::new();
    let py = tensor.py();
    let gradient_types = get_or_load(py, &GRADIENT_TYPES, |py| {
        lookup(py, "tensorflow.python.pywrap_tfe", "TFE_Py_TapeSetPossibleGradientTypes")
            .map(StrongRef::new)
    })?;
    let tensors = PyTuple::new(py, [tensor]).or_error(py)?;
    call(gradient_types.bind(py), &[&tensors])?.is_truthy().or_error(py)
}

/// `tf.zeros` would not do, since TensorFlow shares its constants.
fn allocate(like: &Obj<'_>, wanted: &Wanted<'_>) -> Result<Option<Tensor>> {
    let py = like.py();
    let tf = |path| lookup(py, "tensorflow", path);
    let keywords = [("shape", wanted.shape(py)?), ("dtype", wanted.dtype_in(&tf("dtypes")?)?)];
    let empty = || call_with(&tf("raw_ops.Empty")?, &[], &keywords);
    let device = like.getattr("device").or_error(py)?;
    // The outer scope leaves any `tf.function` that is being traced.
    let made = within(&call(&tf("init_scope")?, &[])?, || {
        within(&call(&tf("device")?, &[&device])?, empty)
    })?;
    read_object(&made, "the new tensor").map(Some)
}

fn export<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    let py = class.py();
    // TensorFlow would ignore the lanes of a vector dtype, and read it as the scalar type.
    if !is_exportable(&tensor.dtype().to_string()) {
        return Err(unfit_for("TensorFlow", tensor, "it has no such dtype"));
    }
    // TensorFlow does not tell its streams, and they do not wait for the default one.
    let (stream, device) = (tensor.stream(), tensor.device());
    if device.has_streams() {
        without_gil(py, || stream.synchronize(device))?;
    }
    // TensorFlow accepts unaligned data, and then aborts in the first operation on it.
    let fits = tensor.is_c_contiguous()
        && is_aligned(tensor, 64)
        && !crate::tensor::has_negative_stride(tensor);
    let tensor = copy_unless(
        fits,
        unpinned(tensor.clone())?,
        "TensorFlow",
        "C order and 64-byte alignment",
    )?;
    let capsule = capsule::export(py, tensor, Form::Legacy)?;
    let from_dlpack = lookup(py, "tensorflow", "experimental.dlpack.from_dlpack")?;
    call_with(&from_dlpack, &[&capsule], &[]).map(Some)
}
