//! The loop and context that a callback came from, and those of the task that waits for Rust.

use dlbridge_core::for_python::{Args, Callee, Reply};
use dlbridge_core::{Error, Function, Result};
use pyo3::Python;

use super::shared_layouts::{CalleeWithCaller, Caller, WaitingTask};
use crate::Obj;
use crate::cpython::is_async_def;
use crate::event_loop::{Home, running_loop};
use crate::runtime::DropAttached;
use crate::runtime::borrowed::callbacks;

impl Caller {
    /// The caller that `function` remembers.
    pub fn of(function: &Function) -> Option<&Self> {
        function.downcast::<CalleeWithCaller>()?.caller.as_deref()
    }

    /// The caller of a new callback: the running loop and its context, or else the caller of the
    /// callback that the new one `replaces`.
    ///
    /// Outside a loop this only finds that there is none, so synchronous programs pay no more.
    #[inline]
    pub(super) fn current(
        callable: &Obj<'_>,
        replaces: Option<&Function>,
    ) -> Result<Option<DropAttached<Self>>> {
        let py = callable.py();
        let home = match (running_loop(py)?, replaces.and_then(Self::of)) {
            (None, None) => return Ok(None),
            (None, Some(earlier)) => earlier.home.clone(py),
            (event_loop, _) => Home::on(py, event_loop)?,
        };
        Ok(Some(DropAttached::new(Box::new(Self { home, is_async_def: is_async_def(callable)? }))))
    }
}

impl WaitingTask {
    /// The Python code that is running on this thread. It is of no use while Rust holds no callback.
    pub fn current(py: Python<'_>) -> Result<Option<Function>> {
        let wrap =
            |home| Function::from_shared_callee(Self(DropAttached::new(Box::new(home))), None);
        callbacks::exist().then(|| Home::here(py).map(wrap)).transpose()
    }

    pub fn home(task: &Function) -> Option<&Home> {
        Some(&task.downcast::<Self>()?.0)
    }
}

impl Callee for WaitingTask {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, _: Args<'_>, _: Reply<'_>) -> Result<()> {
        Err(Error::type_error("a task cannot be called"))
    }
}
