//! Typed values, containers and classes.

mod classes;
mod described;
mod iterators;
mod ordinary;
mod shared;
mod typed;

#[cfg(feature = "python")]
pub fn add_to(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
    classes::add_to(module)?;
    described::add_to(module)?;
    iterators::add_to(module)?;
    ordinary::add_to(module)?;
    shared::add_to(module)?;
    typed::add_to(module)
}
