//! One module per framework. Nothing outside it knows that framework's quirks.

pub(crate) mod arrow;
pub(crate) mod jax;
pub(crate) mod mlx;
pub(crate) mod numpy;
pub(crate) mod tensorflow;
pub(crate) mod torch;
pub(crate) mod tvm_ffi;

use dlbridge_abi::dlpack::FLAG_READ_ONLY;
use dlbridge_core::Result;
use dlbridge_core::for_python::RawDescriptor;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::Obj;
use crate::cpython::OrError;

/// The object at a dotted `path` in `module`, which is imported if need be.
fn lookup<'py>(py: Python<'py>, module: &str, path: &str) -> Result<Obj<'py>> {
    let module = py.import(module).or_error(py)?.into_any();
    path.split('.').try_fold(module, |object, name| object.getattr(name)).or_error(py)
}

/// For frameworks whose tensors are immutable, whatever their capsules say.
fn force_read_only(raw: &mut RawDescriptor) {
    raw.flags |= FLAG_READ_ONLY;
}

/// The contents of `cell`, which `load` fills at first use. `load` runs outside the cell's lock,
/// since it runs Python code that may call dlbridge again.
#[inline]
fn get_or_load<T>(
    py: Python<'_>,
    cell: &'static PyOnceLock<T>,
    load: fn(Python<'_>) -> Result<T>,
) -> Result<&'static T> {
    cell.get(py).map_or_else(|| load(py).map(|loaded| cell.get_or_init(py, || loaded)), Ok)
}
