//! PyArrow.

use dlbridge_core::{Result, Tensor};

use super::lookup;
use crate::convert::{Lineage, Route, Rule};
use crate::tensor::{Adapter, copy_unless, has_negative_stride, protocol};
use crate::{Obj, PyClass};

pub(crate) static ARRAY: Rule = Rule {
    claims: |class| Ok(class.inherits("pyarrow", "Array") || class.inherits("pyarrow", "Tensor")),
    route: Route::Tensor(&ADAPTER),
};

static ADAPTER: Adapter = Adapter {
    export,
    produces: |class| {
        let lineage = Lineage::of(class);
        Ok(lineage.is("pyarrow", "Array") || lineage.is("pyarrow", "Tensor"))
    },
    ..Adapter::importing(protocol::import)
};

/// An `Array` is contiguous and has one axis, so any other rank comes out as a `Tensor`.
fn export<'py>(tensor: &Tensor, class: &PyClass<'py>) -> Result<Option<Obj<'py>>> {
    let as_array = tensor.rank() == 1 && Lineage::of(class).inherits("pyarrow", "Array");
    // It checks the stride even of a single element.
    let fits = if as_array { tensor.strides() == [1] } else { !has_negative_stride(tensor) };
    let tensor = copy_unless(fits, tensor.clone(), "Arrow", "other strides")?;
    let from_dlpack = lookup(
        class.py(),
        "pyarrow",
        if as_array { "Array.from_dlpack" } else { "Tensor.from_dlpack" },
    )?;
    protocol::offer(&from_dlpack, &tensor).map(Some)
}
