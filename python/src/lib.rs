//! The extension module of the `dlbridge` package.

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    dlbridge_pyo3::fill_package(module)?;
    // PyO3 lists every name there, but the package chooses which are public.
    module.delattr("__all__")
}
