//! The Python classes of Rust structs.

use dlbridge_core::for_macros::ClassInfo;
use dlbridge_core::{Class, Function, Result};
use pyo3::prelude::*;

use super::builder::{Blueprint, known_or_built};
use crate::error::Exception;
use crate::runtime::runtime;
use crate::{TypeObj, initialize};

/// A Rust class, to be added to a module.
pub struct ModuleClass(fn() -> &'static ClassInfo);

impl ModuleClass {
    /// The class of `T`.
    pub const fn of<T: Class>() -> Self {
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
        Ok(Blueprint {
            path: format!("{module}.{}", info.name()),
            doc: info.doc(),
            base: None,
            is_base: false,
            members: info
                .members()
                .iter()
                .map(|member| named(member.kind, (member.function)()))
                .collect(),
        })
    })
}
