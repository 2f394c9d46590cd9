//! The test extension, written on the public, safe API alone.
//!
//! With the `library` feature instead of `python`, it is a plain shared library.
#![forbid(unsafe_code)]

mod awaited;
mod awaiting;
mod callbacks;
mod calls;
#[cfg(feature = "python")]
mod caster;
mod devices;
mod engine;
mod errors;
mod gil;
mod holding;
mod interop;
mod logging;
mod misuse;
mod opaque;
mod ops;
mod parts;
mod shaped_ops;
mod signatures;
mod streams;
mod tensors;
mod threads;
mod values;

#[cfg(feature = "python")]
#[pyo3::pymodule(gil_used = false)]
fn _probe(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
    awaited::add_to(module)?;
    awaiting::add_to(module)?;
    callbacks::add_to(module)?;
    calls::add_to(module)?;
    caster::add_to(module)?;
    devices::add_to(module)?;
    engine::add_to(module)?;
    errors::add_to(module)?;
    gil::add_to(module)?;
    holding::add_to(module)?;
    interop::add_to(module)?;
    logging::add_to(module)?;
    misuse::add_to(module)?;
    opaque::add_to(module)?;
    ops::add_to(module)?;
    parts::add_to(module)?;
    shaped_ops::add_to(module)?;
    signatures::add_to(module)?;
    streams::add_to(module)?;
    tensors::add_to(module)?;
    threads::add_to(module)?;
    values::add_to(module)
}

/// Defines the `add_to` of a module of exported functions and classes.
macro_rules! members {
    ($($name:ident),* $(,)?) => {
        #[cfg(feature = "python")]
        pub fn add_to(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
            dlbridge::add_to_module!(module, $($name),*)
        }
    };
}
use members;
