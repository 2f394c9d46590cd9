//! Keeps read-only and padded tensors from consumers that take DLPack's flags and ignore them.

use dlbridge_core::{Result, Tensor};
use pyo3::prelude::*;

use super::copy_unless;
use crate::Obj;
use crate::convert::{Frame, type_name};
use crate::cpython::{OrError, class_of};
use crate::error::Fallback;

/// Runs `export` for a consumer that dlbridge knows nothing about. If the tensor has flags, the
/// result is read back to see whether they survived, and a copy is exported if need be.
pub(super) fn export_checked<'py>(
    tensor: &Tensor,
    export: impl Fn(&Tensor) -> Result<Obj<'py>>,
) -> Result<Obj<'py>> {
    let exported = export(tensor)?;
    if tensor.raw().flags == 0 || tensor.is_empty() {
        return Ok(exported);
    }
    let py = exported.py();
    let read_back = Frame::with(py, |frame| frame.read::<Tensor>(&exported));
    let read_back = read_back.map_err(|mismatch| mismatch.about("the new tensor"));
    let Some(seen) = read_back.unless_failed(py)? else { return Ok(exported) };
    let consumer = type_name(&class_of(&exported));
    if seen.pitch() != tensor.pitch() {
        tensor.check_unpadded(&consumer)?;
    }
    if tensor.is_read_only() && !seen.is_read_only() && seen.data_ptr() == tensor.data_ptr() {
        return export(&copy_unless(false, tensor.clone(), &consumer, "writable memory")?);
    }
    Ok(exported)
}

/// Whether the running Python code is `torch.from_dlpack`, which also serves `torch.as_tensor`.
/// It asks for the flags exactly as those do who heed them, so only its name gives it away.
#[cold]
pub(crate) fn caller_ignores_flags(py: Python<'_>) -> Result<bool> {
    let ask = || {
        let frame = py.import("sys")?.call_method0("_getframe")?;
        frame.getattr("f_globals")?.get_item("__name__")?.eq("torch.utils.dlpack")
    };
    // There may be no Python frame, or one of code without a module.
    Ok(ask().or_error(py).unless_failed(py)? == Some(true))
}
