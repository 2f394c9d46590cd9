//! MLX.

use dlbridge_core::element::Complex;
use dlbridge_core::{DataType, Result, Tensor};

use super::lookup;
use crate::convert::{Lineage, Route, Rule};
use crate::tensor::{Adapter, copy_unless, dunder, has_negative_stride, unfit_for};
use crate::{Obj, TypeObj};

pub(crate) static ARRAY: Rule =
    Rule { claims: |class| Ok(class.inherits("mlx", "array")), route: Route::Tensor(&ADAPTER) };

static ADAPTER: Adapter = Adapter {
    package: Some("mlx"),
    export,
    produces: |class| Ok(Lineage::of(class).is("mlx", "array")),
    ..Adapter::importing(dunder::import)
};

fn export<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    if [DataType::of::<f64>(), DataType::of::<Complex<f64>>()].contains(&tensor.dtype()) {
        return Err(unfit_for("MLX", tensor, "it would be narrowed silently; use 32 bits"));
    }
    // MLX asks for a legacy capsule, which cannot mark a tensor as read-only.
    let fits = !tensor.is_read_only() && !has_negative_stride(tensor);
    let tensor =
        copy_unless(fits, tensor.clone(), "MLX", "writable memory without negative strides")?;
    dunder::offer(&lookup(class.py(), "mlx.core", "from_dlpack")?, &tensor).map(Some)
}
