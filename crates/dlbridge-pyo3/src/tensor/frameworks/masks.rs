//! Subclasses that add a mask to an array. They inherit its `__dlpack__`, which drops the mask.

use dlbridge_core::Mismatch;
use dlbridge_core::for_python::Read;
use pyo3::prelude::*;

use crate::Obj;
use crate::cpython::optional_attribute;

/// Where NumPy, astropy and their imitators keep a mask, and where `torch.masked` does.
const ATTRIBUTES: [&str; 3] = ["mask", "_mask", "_masked_mask"];

/// The instance is asked, and not its class, since a mask may be set in `__array_finalize__`.
#[cold]
pub(super) fn refuse_masked(array: &Obj<'_>) -> Read<()> {
    for name in ATTRIBUTES {
        // A method of that name, as pandas has, is no mask.
        if optional_attribute(array, name)?.is_some_and(|it| !it.is_none() && !it.is_callable()) {
            return Err(Mismatch::new(
                "TypeError",
                "is a masked array, whose mask would be lost; pass `.filled()` or its bare data",
            ));
        }
    }
    Ok(())
}
