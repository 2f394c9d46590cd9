//! Python source that is part of an extension, which runs without the package.

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::Obj;
use crate::cpython::OrError;

/// A function of a module that is run when it is first needed.
pub(super) struct Embedded {
    source: &'static str,
    name: &'static str,
    function: PyOnceLock<Py<PyAny>>,
}

impl Embedded {
    pub const fn new(source: &'static str, name: &'static str) -> Self {
        Self { source, name, function: PyOnceLock::new() }
    }

    pub fn get<'py>(&self, py: Python<'py>) -> Result<&Obj<'py>> {
        let define = || {
            let (builtins, globals) = (py.import("builtins")?, PyDict::new(py));
            globals.set_item("__name__", "dlbridge")?;
            let code = builtins.call_method1("compile", (self.source, "<dlbridge>", "exec"))?;
            builtins.call_method1("exec", (code, &globals))?;
            globals.as_any().get_item(self.name).map(Bound::unbind)
        };
        Ok(self.function.get_or_try_init(py, define).or_error(py)?.bind(py))
    }
}
