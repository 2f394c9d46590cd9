//! CuPy, which has no read-only arrays and ignores DLPack's flags.

use dlbridge_core::{Result, Tensor};
use pyo3::prelude::*;

use super::{lookup, within};
use crate::convert::{Route, Rule};
use crate::cpython::{OrError, call_method, new_name};
use crate::tensor::allocation::Wanted;
use crate::tensor::{Adapter, dunder};
use crate::{Obj, TypeObj};

pub(crate) static ARRAY: Rule = Rule {
    claims: |class| Ok(class.inherits("cupy", "ndarray")),
    route: Route::Tensor(&Adapter {
        export,
        allocate,
        produces: |_| Ok(true),
        ..Adapter::importing(dunder::import)
    }),
};

fn allocate(like: &Obj<'_>, wanted: &Wanted<'_>) -> Result<Option<Tensor>> {
    let py = like.py();
    // By its name CuPy also knows a dtype that `ml_dtypes` has registered.
    let dtype = new_name(py, &wanted.dtype.to_string())?;
    within(&like.getattr("device").or_error(py)?, || {
        wanted.make_with(&lookup(py, "cupy", "empty")?, &[("dtype", dtype)]).map(Some)
    })
}

fn export<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    let py = class.py();
    tensor.check_unpadded("CuPy")?;
    let shared = dunder::offer(&lookup(py, "cupy", "from_dlpack")?, tensor)?;
    if !tensor.is_read_only() {
        return Ok(Some(shared));
    }
    within(&shared.getattr("device").or_error(py)?, || {
        let copy = call_method(&shared, "copy")?;
        // The producer may reuse the memory as soon as `shared` is gone.
        let stream = lookup(py, "cupy", "cuda.get_current_stream")?.call0().or_error(py)?;
        call_method(&stream, "synchronize")?;
        Ok(Some(copy))
    })
}
