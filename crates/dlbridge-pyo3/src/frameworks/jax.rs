//! JAX.

use dlbridge_abi::dlpack::type_code;
use dlbridge_core::internal::Read;
use dlbridge_core::{Mismatch, Result, Tensor, TensorRef};
use pyo3::prelude::*;

use super::{force_read_only, lookup};
use crate::convert::{Frame, Lineage, Route, Rule, type_name};
use crate::cpython::{call_method, class_of, optional_attribute};
use crate::exception::{Lift, is_ordinary};
use crate::tensor::{Adapter, buffer, capsule, copy_unless, protocol, unfit_for};
use crate::{Obj, PyClass};

pub(crate) static ARRAY: Rule =
    Rule { claims: |class| Ok(class.inherits("jax", "Array")), route: Route::Tensor(&ADAPTER) };

static ADAPTER: Adapter = Adapter {
    package: Some("jax"),
    export,
    produces: |class| {
        let lineage = Lineage::of(class);
        Ok(lineage.is("jax", "Array") || lineage.is("jaxlib", "ArrayImpl"))
    },
    ..Adapter::importing(import)
};

/// The buffer protocol is six times faster than `__dlpack__`, and waits for the result too. It
/// refuses devices and the dtypes that it has no format for.
fn import(array: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    match buffer::import(array).map_err(|mismatch| mismatch.about("the array")) {
        Ok(tensor) if tensor.is_read_only() => Ok(tensor),
        Err(error) if !is_ordinary(array.py(), &error) => Err(error.into()),
        _ => {
            check_has_values(array)?;
            capsule::adopt(protocol::request(array, frame)?, frame, Some(array), force_read_only)
        }
    }
}

/// JAX's own errors for these do not say what is wrong.
fn check_has_values(array: &Obj<'_>) -> Read<()> {
    if optional_attribute(array, "__dlpack__")?.is_none() {
        return Err(Mismatch::wrong_type("an array of numbers", type_name(&class_of(array))));
    }
    if call_method(array, "is_deleted")?.is_truthy().lift(array.py())? {
        return Err(Mismatch::new("ValueError", "is a JAX array that has been deleted or donated"));
    }
    Ok(())
}

/// Whether the axes, in some order, leave neither gaps nor overlaps.
fn is_compact(tensor: &TensorRef) -> bool {
    let mut axes: Vec<_> =
        tensor.strides().iter().zip(tensor.shape()).filter(|(_, size)| **size > 1).collect();
    axes.sort_unstable();
    let step = |expected, (&stride, &size): (&isize, &usize)| {
        (stride == expected).then(|| expected * size as isize)
    };
    !crate::tensor::has_negative_stride(tensor) && axes.into_iter().try_fold(1, step).is_some()
}

fn export<'py>(tensor: &Tensor, class: &PyClass<'py>) -> Result<Option<Obj<'py>>> {
    let (py, dtype) = (class.py(), tensor.dtype());
    let is_wide = dtype.bits() == if dtype.code() == type_code::COMPLEX { 128 } else { 64 };
    if is_wide && !lookup(py, "jax", "config.jax_enable_x64")?.is_truthy().lift(py)? {
        return Err(unfit_for(
            "JAX",
            tensor,
            "it would be narrowed silently; set jax_enable_x64 or use 32 bits",
        ));
    }
    if tensor.pitch() != u32::from(dtype.bits()) * u32::from(dtype.lanes()) {
        return Err(unfit_for("JAX", tensor, "it would read the padded elements as packed"));
    }
    // JAX itself copies what is not aligned to 64 bytes.
    let tensor = copy_unless(is_compact(tensor), tensor, "JAX", "a layout without gaps")?;
    protocol::offer(&lookup(py, "jax.dlpack", "from_dlpack")?, &tensor).map(Some)
}
