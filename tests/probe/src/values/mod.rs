//! Typed values, containers and classes.

mod classes;
mod collected;
mod described;
mod iterators;
mod mutable;
mod ordinary;
mod shared;
mod typed;

#[cfg(feature = "python")]
pub fn add_to(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
    classes::add_to(module)?;
    collected::add_to(module)?;
    mutable::add_to(module)?;
    described::add_to(module)?;
    iterators::add_to(module)?;
    ordinary::add_to(module)?;
    shared::add_to(module)?;
    typed::add_to(module)
}
