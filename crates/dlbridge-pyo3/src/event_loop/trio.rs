//! Lets a coroutine sleep under trio, by waiting for a descriptor of its own.

use dlbridge_core::Result;
use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;

use super::alarm::Alarm;
use super::bell::Bell;
use super::inbox::Signal;
use crate::Obj;
use crate::cpython::{OrError, call_method, loaded_module};
use crate::error::Fallback;

pub(super) struct Sleep {
    /// The coroutine of `wait_readable`.
    waiting: Py<PyAny>,
    _keeps_descriptor_open: Bell,
}

impl Sleep {
    /// A sleep until `alarm` rings, if this thread is running a task of trio.
    pub fn new(py: Python<'_>, alarm: &Alarm) -> Result<Option<Self>> {
        let Some(trio) = loaded_module(py, "trio.lowlevel")? else { return Ok(None) };
        let task = call_method(&trio, "current_task").unless_failed(py)?;
        let Some((bell, descriptor)) = task.and_then(|_| Bell::with_descriptor()).transpose()?
        else {
            return Ok(None);
        };
        let waiting = trio.call_method1("wait_readable", (descriptor,)).or_error(py)?.unbind();
        let to_ring = bell.clone();
        alarm.set(move || to_ring.raise());
        Ok(Some(Self { waiting, _keeps_descriptor_open: bell }))
    }

    /// Passes on what trio has sent. This gives what to yield to trio, unless the sleep is over.
    pub fn send<'py>(&self, value: &Obj<'py>) -> Result<Option<Obj<'py>>> {
        let py = value.py();
        match self.waiting.bind(py).call_method1("send", (value,)) {
            Err(end) if end.is_instance_of::<PyStopIteration>(py) => Ok(None),
            yielded => yielded.map(Some).or_error(py),
        }
    }
}
