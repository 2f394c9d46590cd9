//! Python source that is part of an extension, which runs without the package.

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::Obj;
use crate::cpython::OrError;

/// A function of a module that is run when it is first needed.
///
/// That may be on a thread of ours while the program forks, and the child would wait for ever for any
/// lock held then. So no lock is held, and the module imports only what `asyncio` has imported.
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
        let function = match self.function.get(py) {
            Some(function) => function,
            None => define().map(|new| self.function.get_or_init(py, || new)).or_error(py)?,
        };
        Ok(function.bind(py))
    }
}
