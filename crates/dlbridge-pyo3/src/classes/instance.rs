//! The Python classes of Rust structs.

use std::sync::atomic::{AtomicBool, Ordering};

use dlbridge_core::for_macros::ClassInfo;
use dlbridge_core::for_python::{ClassOptions, end_collector_round};
use dlbridge_core::{AnyClass, Function, Result};
use pyo3::prelude::*;

use super::builder::{Blueprint, known_or_built};
use crate::cpython::OrError;
use crate::error::Exception;
use crate::runtime::runtime;
use crate::wrapper::Behaviour;
use crate::{TypeObj, initialize};

/// A Rust class, to be added to a module.
pub struct ModuleClass(fn() -> &'static ClassInfo);

impl ModuleClass {
    /// The class of `T`.
    pub const fn of<T: AnyClass>() -> Self {
        Self(T::info)
    }

    /// Adds the class to `module`. `#[pymodule_export]` calls a method of this name.
    pub fn add_to_module(&self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        initialize(module.py())?;
        let info = self.0();
        module.add(info.name(), runtime().instance_class(info, module).map_err(Exception::from)?)
    }
}

/// The class that `info` describes. If it is made now, its `__module__` is `module`.
pub(crate) fn class_for<'py>(
    py: Python<'py>,
    info: &'static ClassInfo,
    module: &str,
) -> Result<TypeObj<'py>> {
    // A member's summary calls it `Class.member`.
    let named = |kind, function: Function| {
        let name = function.summary().and_then(|summary| summary.name().rsplit('.').next());
        (kind, name.unwrap_or_default(), function)
    };
    known_or_built(py, std::ptr::from_ref(info).addr(), || {
        let ClassOptions { is_base, base, is_collected } = info.options()?;
        if is_collected {
            watch_collections(py).or_error(py)?;
        }
        let is_open = is_base || is_collected;
        Ok(Blueprint {
            path: format!("{module}.{}", info.name()),
            doc: info.doc(),
            base: None,
            python_base: base,
            behaviour: if is_open {
                Behaviour::Open { is_base, is_collected }
            } else {
                Behaviour::None
            },
            members: info.members().map(|member| named(member.kind, (member.function)())).collect(),
        })
    })
}

/// Ends the collector's round with each collection, so that the locks that it has marked can be
/// taken without the GIL.
fn watch_collections(py: Python<'_>) -> PyResult<()> {
    #[pyfunction]
    fn note_collection(_phase: &Bound<'_, PyAny>, _info: &Bound<'_, PyAny>) {
        end_collector_round();
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Ordering::Relaxed) {
        let callback = wrap_pyfunction!(note_collection, py)?;
        py.import("gc")?.getattr("callbacks")?.call_method1("append", (callback,))?;
        IS_WATCHING.store(true, Ordering::Relaxed);
    }
    Ok(())
}
