//! What the package's `op` needs from native code.

use dlbridge_abi::xla::Handler;
use dlbridge_core::for_python::{Kernel, xla};
use dlbridge_core::{DataType, Function, Tensor};
use pyo3::prelude::*;

use crate::convert::read_object;
use crate::cpython::function_capsule;
use crate::error::Exception;
use crate::{Obj, PyTensor, extract, to_python};

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(op_kernel, module)?)?;
    module.add_function(wrap_pyfunction!(op_output, module)?)?;
    module.add_function(wrap_pyfunction!(op_result, module)?)?;
    module.add_function(wrap_pyfunction!(is_capturable, module)?)?;
    module.add_function(wrap_pyfunction!(xla_bind, module)?)?;
    module.add_function(wrap_pyfunction!(xla_take_back, module)?)?;
    module.add_function(wrap_pyfunction!(xla_handlers, module)?)
}

fn kernel(function: &Obj<'_>) -> Result<Kernel, Exception> {
    Ok(Kernel::new(read_object(function, "op(): argument 'fn'")?))
}

/// A Function that takes inputs, outputs, the number of inputs, and attributes by keyword.
#[pyfunction]
fn op_kernel<'py>(function: &Obj<'py>, mutates: Vec<usize>) -> PyResult<Obj<'py>> {
    to_python(function.py(), kernel(function)?.mutating(mutates).into_function())
}

/// A new Tensor on the host, for a framework whose own cannot be written.
#[pyfunction]
fn op_output(dtype: &Obj<'_>, shape: &Obj<'_>) -> Result<PyTensor, Exception> {
    Ok(Tensor::zeros_of(extract::<DataType>(dtype)?, extract::<Vec<usize>>(shape)?)?.into())
}

/// `output` as a tensor of the same kind as `input`.
#[pyfunction]
fn op_result(output: PyTensor, input: PyTensor) -> PyTensor {
    input.same_kind(output.into_inner())
}

/// Makes `key`, in XLA's programs, stand for `function` with `attributes`: for good, or if it is
/// `lent`, until it is taken back.
#[pyfunction]
fn xla_bind(
    key: i64,
    function: &Obj<'_>,
    mutates: Vec<usize>,
    attributes: &Obj<'_>,
    lent: bool,
) -> PyResult<()> {
    let site = xla::Site::new(kernel(function)?.mutating(mutates), extract(attributes)?);
    (if lent { xla::Site::lend } else { xla::Site::keep })(site, key);
    Ok(())
}

#[pyfunction]
fn xla_take_back(key: i64) {
    xla::take_back(key);
}

/// The name of each of XLA's platforms, and a capsule of the handler for it.
#[pyfunction]
fn xla_handlers(py: Python<'_>, capturable: bool) -> PyResult<[(&'static str, Obj<'_>); 2]> {
    let capsule =
        |handler: Handler| function_capsule(py, handler as *const ()).map_err(Exception::from);
    let on_cuda = if capturable { xla::CAPTURABLE_CUDA_HANDLER } else { xla::CUDA_HANDLER };
    Ok([("cpu", capsule(xla::CPU_HANDLER)?), ("CUDA", capsule(on_cuda)?)])
}

/// Whether `function` was exported as `capturable`.
#[pyfunction]
fn is_capturable(function: &Obj<'_>) -> Result<bool, Exception> {
    let summary = read_object::<Function>(function, "the function")?.summary();
    Ok(summary.is_some_and(|summary| summary.is_capturable()))
}
