//! One module per framework. Nothing outside it knows that framework's quirks.

pub(crate) mod arrow;
pub(crate) mod common;
pub(crate) mod jax;
pub(crate) mod mlx;
pub(crate) mod numpy;
pub(crate) mod tensorflow;
pub(crate) mod torch;
pub(crate) mod tvm_ffi;

use dlbridge_abi::dlpack::FLAG_READ_ONLY;
use dlbridge_core::Result;
use dlbridge_core::internal::Spec;
use pyo3::prelude::*;

use crate::Obj;
use crate::exception::Lift;

/// The object at a dotted `path` in `module`, which is imported if need be.
fn lookup<'py>(py: Python<'py>, module: &str, path: &str) -> Result<Obj<'py>> {
    let module = py.import(module).lift(py)?.into_any();
    path.split('.').try_fold(module, |object, name| object.getattr(name)).lift(py)
}

/// For frameworks whose tensors are immutable, whatever their capsules say.
fn force_read_only(spec: &mut Spec) {
    spec.flags |= FLAG_READ_ONLY;
}
