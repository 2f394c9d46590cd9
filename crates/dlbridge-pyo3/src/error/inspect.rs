//! Answers what the core asks about Python's exceptions.

use std::collections::HashSet;

use dlbridge_core::for_python::{ExceptionHooks, Object, StrRef, catch_panic};
use dlbridge_core::{Error, Result};
use pyo3::exceptions::{PyBaseException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use super::{Fallback, exception_in, from_python, original, to_python};
use crate::cpython::{
    OrError, class_of, loaded_module, new_str, optional_attribute, sparing_exception, text_of,
};
use crate::runtime::with_python_even_at_exit;
use crate::{Obj, TypeObj};

pub(crate) const EXCEPTION_HOOKS: ExceptionHooks =
    ExceptionHooks { cause_of, is_instance, add_note };

/// The result of `question`, unless that fails or Python has shut down.
fn ask<T>(question: impl FnOnce(Python<'_>) -> Result<T>) -> Option<T> {
    let ask =
        |py: Python<'_>| sparing_exception(py, || catch_panic(|| question(py)).ok_for_now(py));
    with_python_even_at_exit(ask).ok()?
}

/// Reads the whole chain at once, so that one that leads back to itself can be cut there.
extern "C" fn cause_of(payload: &Object) -> Option<Error> {
    ask(|py| {
        let Some(outermost) = original(py, payload) else { return Ok(None) };
        // The slot is read directly, since a subclass may hide the attribute.
        let slot = py.get_type::<PyBaseException>().getattr("__dict__");
        let slot = slot.and_then(|members| members.get_item("__cause__")).or_error(py)?;
        let mut seen = HashSet::from([outermost.as_ptr()]);
        let mut causes = Vec::new();
        loop {
            let effect = causes.last().unwrap_or(outermost.as_any());
            let cause = slot.call_method1("__get__", (effect,)).or_error(py)?;
            if !cause.is_instance_of::<PyBaseException>() || !seen.insert(cause.as_ptr()) {
                break;
            }
            causes.push(cause);
        }
        let link = |cause, effect| Some(from_python::error_of(effect).with_known_cause(cause));
        Ok(causes.into_iter().rev().fold(None, link))
    })?
}

extern "C" fn is_instance(error: &Error, name: StrRef<'_>, answer: &mut bool) -> bool {
    let found = ask(|py| {
        let class = match exception_in(py, error) {
            Some(exception) => Some(class_of(&exception).to_owned()),
            None => to_python::class_for(py, error)?,
        };
        derives_from(&class.unwrap_or_else(|| py.get_type::<PyRuntimeError>()), name.get())
    });
    found.map(|found| *answer = found).is_some()
}

fn derives_from(class: &TypeObj<'_>, path: &str) -> Result<bool> {
    let py = class.py();
    let (module, name) = path.rsplit_once('.').unwrap_or(("builtins", path));
    if let Some(module) = loaded_module(py, module)?
        && let Some(named) = optional_attribute(&module, name)?
        && named.is_instance_of::<PyType>()
    {
        return Ok(class.mro().iter().any(|base| base.is(&named)));
    }
    // A library's classes, and those that are defined in a function, are in no imported module.
    let has_path = |base: &Obj<'_>| {
        let text = |attribute| text_of(&base.getattr(attribute).or_error(py)?);
        let own_path = format!("{}.{}", text("__module__")?, text("__qualname__")?);
        Ok::<_, Error>(own_path == path || text("__name__")? == path)
    };
    class.mro().iter().try_fold(false, |found, base| Ok(found || has_path(&base)?))
}

/// Does what `add_note` does, which Python 3.10 lacks and a frozen dataclass refuses.
extern "C" fn add_note(payload: &Object, note: StrRef<'_>) {
    ask(|py| {
        let Some(exception) = original(py, payload) else { return Ok(()) };
        let note = new_str(py, note.get().as_bytes())?;
        let add = || {
            let empty = ("__notes__", PyList::empty(py));
            let notes = exception.getattr("__dict__")?.call_method1("setdefault", empty)?;
            notes.call_method1("append", (note,)).map(drop)
        };
        add().or_error(py)
    });
}
