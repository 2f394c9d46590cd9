//! MLX.
//!
//! Its arrays are values. Copies, views and expressions that have yet to be evaluated share an
//! array's memory, and `x[:] = v` leaves that memory to them and gives `x` other memory. So before
//! Rust can write to an array, the array gets memory that nothing else in MLX has.

mod sharing;
mod tracing;

use dlbridge_core::element::Complex;
use dlbridge_core::for_python::Read;
use dlbridge_core::{DataType, Result, Tensor};
use pyo3::prelude::*;

use self::sharing::unshare;
use self::tracing::is_traced;
use super::{force_read_only, lookup, warn_watched};
use crate::convert::{Frame, Lineage, Route, Rule};
use crate::cpython::{OrError, call};
use crate::runtime::{StrongRef, runtime};
use crate::tensor::{
    Adapter, Protection, capsule, copy_unless, dunder, has_negative_stride, unfit_for, unpinned,
};
use crate::{Obj, TypeObj};

pub(crate) static ARRAY: Rule =
    Rule { claims: |class| Ok(class.inherits("mlx", "array")), route: Route::Tensor(&ADAPTER) };

static ADAPTER: Adapter = Adapter {
    package: Some("mlx"),
    protection: Protection::Immutable,
    import_to_read: Some(import_to_read),
    export,
    produces: |class| Ok(Lineage::of(class).is("mlx", "array")),
    ..Adapter::importing(import)
};

fn import_to_read(array: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    let tensor =
        capsule::adopt(dunder::request(array, frame)?, frame, Some(array), force_read_only)?;
    if is_traced(array)? {
        warn_watched(array.py(), "an MLX transformation, such as mx.grad,")?;
    }
    Ok(tensor)
}

fn import(array: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    let py = array.py();
    let key = |address: usize| (array.as_ptr().addr(), address);
    let address = import_to_read(array, frame)?.data_ptr().addr();
    // To MLX, a tensor that Rust holds is one more sharer. It must stay on the array's memory, or
    // its writes would no longer arrive.
    let held = held_arrays(py)?;
    let mut token = held.call_method1("get", (key(address),)).or_error(py)?;
    if token.is_none() {
        token = unshare(array)?;
    }
    let (managed, kept) = (dunder::request(array, frame)?, StrongRef::new(token.clone()));
    let tensor = capsule::adopt_keeping(managed, kept, frame, Some(array), |_| {})?;
    held.set_item(key(tensor.data_ptr().addr()), token).or_error(py)?;
    Ok(tensor)
}

/// The arrays that a writable tensor of any extension is on, by their `id` and their memory's
/// address. An entry ends with its token, which those tensors keep alive.
fn held_arrays(py: Python<'_>) -> Result<Obj<'_>> {
    const NAME: &str = "held_mlx_arrays";
    let namespace = runtime().namespace(py)?;
    if let Some(held) = namespace.get_item(NAME).or_error(py)? {
        return Ok(held);
    }
    let new = call(&lookup(py, "weakref", "WeakValueDictionary")?, &[])?;
    namespace.call_method1("setdefault", (NAME, new)).or_error(py)
}

fn export<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    if [DataType::of::<f64>(), DataType::of::<Complex<f64>>()].contains(&tensor.dtype()) {
        return Err(unfit_for("MLX", tensor, "it would be narrowed silently; use 32 bits"));
    }
    // MLX asks for a legacy capsule, which cannot mark a tensor as read-only.
    let fits = !tensor.is_read_only() && !has_negative_stride(tensor);
    let tensor = copy_unless(
        fits,
        unpinned(tensor.clone())?,
        "MLX",
        "writable memory without negative strides",
    )?;
    dunder::offer(&lookup(class.py(), "mlx.core", "from_dlpack")?, &tensor).map(Some)
}
