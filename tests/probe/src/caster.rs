//! Tensors in plain `#[pyfunction]`s.

use dlbridge::layout::COrder;
use dlbridge::python::{
    Exception, OrRaise, PyTensor, PyTensorMut, PyTensorView, extract, to_python,
};
use dlbridge::{Callback, Tensor, place};
use pyo3::prelude::*;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(plain_sum, module)?)?;
    module.add_function(wrap_pyfunction!(plain_double_into, module)?)?;
    module.add_function(wrap_pyfunction!(plain_negated, module)?)?;
    module.add_function(wrap_pyfunction!(plain_echo, module)?)?;
    module.add_function(wrap_pyfunction!(plain_as, module)?)?;
    module.add_function(wrap_pyfunction!(plain_capsule, module)?)?;
    module.add_function(wrap_pyfunction!(plain_call, module)?)?;
    module.add_function(wrap_pyfunction!(plain_list, module)?)?;
    module.add_function(wrap_pyfunction!(plain_either_error, module)?)?;
    module.add_function(wrap_pyfunction!(plain_stream, module)?)
}

#[pyfunction]
fn plain_sum(x: PyTensorView<f32>) -> f32 {
    x.iter().sum()
}

#[pyfunction]
fn plain_double_into(py: Python<'_>, x: PyTensorView<f32>, mut out: PyTensorMut<f32>) {
    py.detach(|| out.iter_mut().zip(x.iter()).for_each(|(out, x)| *out = 2.0 * x));
}

#[pyfunction]
fn plain_negated(x: PyTensorView<f32, 1, COrder>) -> Result<PyTensor, Exception> {
    let negated: Vec<f32> = x.as_slice().iter().map(|element| -element).collect();
    Ok(x.same_kind(Tensor::from_slice(&negated, x.shape())?))
}

#[pyfunction]
fn plain_echo(x: Option<PyTensor>) -> Option<PyTensor> {
    x
}

/// `x` as `class`, or without one as a `dlbridge.Tensor`.
#[pyfunction]
fn plain_as(x: PyTensor, class: Option<&Bound<'_, PyAny>>) -> PyResult<PyTensor> {
    match class {
        Some(class) => PyTensor::with_class(x.into_inner(), class),
        None => Ok(x.into_inner().into()),
    }
}

#[pyfunction]
fn plain_capsule(py: Python<'_>, x: PyTensor, versioned: bool) -> PyResult<Bound<'_, PyAny>> {
    if versioned { x.into_capsule(py) } else { x.into_legacy_capsule(py) }
}

#[pyfunction]
fn plain_list<'py>(tensors: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    to_python(tensors.py(), extract::<Vec<Tensor>>(tensors)?)
}

#[pyfunction]
fn plain_stream(x: PyTensorView<f32, 1, COrder, place::Anywhere>) -> usize {
    x.stream().as_raw().addr()
}

/// Sends whatever fails through each of the three error types.
#[pyfunction]
fn plain_either_error(f: &Bound<'_, PyAny>) -> PyResult<usize> {
    fn with_exception(text: &Bound<'_, PyAny>) -> Result<Tensor, Exception> {
        let size: usize = text.cast::<pyo3::types::PyString>()?.to_str()?.parse()?;
        Ok(Tensor::zeros::<f32>([size])?)
    }
    fn with_error(f: &Bound<'_, PyAny>) -> dlbridge::Result<Tensor> {
        Ok(with_exception(&f.call0().or_raise()?)?)
    }
    Ok(with_error(f).or_raise()?.shape()[0])
}

/// Returns `f` and `f((1, 2), ["a"])`, called without the GIL.
#[pyfunction]
fn plain_call(py: Python<'_>, f: Callback) -> Result<(Callback, String), Exception> {
    let text = py.detach(|| f.call(((1, 2), vec!["a"])))?;
    Ok((f, text))
}
