//! dlbridge's column with `hold_gil`, which is what nanobind, pybind11 and PyO3 do here.

#[path = "../rows.rs"]
mod rows;

rows::rows!(hold_gil);

#[cfg(feature = "python")]
#[pymodule(gil_used = false)]
fn pb_dlbridge_hold(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_rows(module)
}
