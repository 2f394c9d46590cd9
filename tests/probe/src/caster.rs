//! Tensors in plain `#[pyfunction]`s.

use dlbridge::python::PyTensorView;
use pyo3::prelude::*;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(plain_sum, module)?)
}

#[pyfunction]
fn plain_sum(x: PyTensorView<f32>) -> f32 {
    x.iter().sum()
}
