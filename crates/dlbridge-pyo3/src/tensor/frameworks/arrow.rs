//! PyArrow.

use dlbridge_core::element::Bool;
use dlbridge_core::for_python::Read;
use dlbridge_core::{DataType, Mismatch, Result, Tensor};
use pyo3::prelude::*;

use super::{force_read_only, lookup, nulls};
use crate::convert::{Frame, Lineage, Route, Rule};
use crate::cpython::{OrError, call_method, optional_attribute};
use crate::error::is_refusal;
use crate::tensor::{
    Adapter, Protection, array_likes, buffer, capsule, copy_unless, dunder, has_negative_stride,
    unpinned,
};
use crate::{Obj, TypeObj};

/// A `Tensor` of a release without `__dlpack__` is not claimed, and uses the buffer protocol.
pub(crate) static ARRAY: Rule = Rule {
    claims: |class| {
        let is_arrow = class.inherits("pyarrow", "Array") || class.inherits("pyarrow", "Tensor");
        Ok(is_arrow && class.has("__dlpack__")?)
    },
    route: Route::Tensor(&ADAPTER),
};

static ADAPTER: Adapter = Adapter {
    // NumPy would make objects of the rows of a `FixedShapeTensorArray`.
    numpy_may_copy: |array| Ok(optional_attribute(array, "storage")?.is_none()),
    protection: Protection::Immutable,
    export,
    produces: |class| {
        let lineage = Lineage::of(class);
        let is_base = lineage.is("pyarrow", "Array") || lineage.is("pyarrow", "Tensor");
        Ok(is_base && lineage.has("from_dlpack")?)
    },
    ..Adapter::importing(import)
};

fn import(object: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    check_no_inner_nulls(object)?;
    match optional_attribute(object, "is_mutable")? {
        // An `Array` is immutable, which the capsules of older releases do not say.
        None => {
            let managed = dunder::request(object, frame).map_err(|it| explain(object, it))?;
            capsule::adopt(managed, frame, Some(object), force_read_only)
        }
        Some(flag) if flag.is_truthy().or_error(object.py())? => dunder::import(object, frame),
        // PyArrow's capsule of an immutable `Tensor` has no data address.
        Some(_) => buffer::import(object),
    }
}

/// PyArrow's own refusals name neither the argument nor the cure.
#[cold]
fn explain(array: &Obj<'_>, refusal: Mismatch) -> Mismatch {
    if !is_refusal(array.py(), &refusal) {
        return refusal;
    }
    array_likes::as_array(array).err().unwrap_or_else(|| array_likes::unshared(array))
}

/// PyArrow refuses an array with nulls, but overlooks those within the rows of a
/// `FixedShapeTensorArray`.
fn check_no_inner_nulls(array: &Obj<'_>) -> Read<()> {
    let Some(rows) = optional_attribute(array, "storage")? else { return Ok(()) };
    if optional_attribute(&rows, "flatten")?.is_none() {
        return Ok(());
    }
    let count = optional_attribute(&call_method(&rows, "flatten")?, "null_count")?;
    if count.map_or(Ok(false), |count| count.is_truthy()).or_error(array.py())? {
        return Err(nulls::nulls());
    }
    Ok(())
}

/// An `Array` is contiguous and has one axis, so any other rank comes out as a `Tensor`.
fn export<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    let as_array = tensor.rank() == 1 && Lineage::of(class).inherits("pyarrow", "Array");
    let base = lookup(class.py(), "pyarrow", if as_array { "Array" } else { "Tensor" })?;
    let Some(from_dlpack) = optional_attribute(&base, "from_dlpack")? else { return Ok(None) };
    // `Array.from_dlpack` checks the stride even if there is only one element.
    let fits = if as_array { tensor.strides() == [1] } else { !has_negative_stride(tensor) };
    let tensor = copy_unless(fits, unpinned(tensor.clone())?, "Arrow", "other strides")?;
    if as_array && tensor.dtype() == DataType::of::<Bool>() {
        // Arrow's booleans are bits, which it packs only in a cast.
        let bytes = dunder::offer(&from_dlpack, &tensor.to_bytes()?)?;
        return bytes.call_method1("cast", ("bool",)).or_error(class.py()).map(Some);
    }
    dunder::offer(&from_dlpack, &tensor).map(Some)
}
