//! The least extension, with and without dlbridge, to see what that adds.

#[cfg(feature = "dlbridge")]
#[dlbridge::export]
fn total(x: dlbridge::TensorView<'_, f32>) -> f32 {
    x.iter().sum()
}

#[pyo3::pymodule]
mod pb_minimal {
    #[cfg(feature = "dlbridge")]
    #[pymodule_export]
    use crate::total;

    #[pyo3::pyfunction]
    fn add(a: i64, b: i64) -> i64 {
        a + b
    }
}
