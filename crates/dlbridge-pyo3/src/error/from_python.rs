//! Exceptions as errors.

use std::borrow::Cow;

use dlbridge_core::for_python::{Object, memory};
use dlbridge_core::{Error, Result, Status};
use pyo3::prelude::*;

use super::status::{status_of, well_known};
use super::{Fallback, original};
use crate::Obj;
use crate::cpython::{OrError, c_name, class_of, sparing_exception, take_exception};
use crate::runtime::{StrongRef, with_python_even_at_exit};

/// Takes the exception that is being raised. Its text is formatted only if someone asks.
#[cold]
pub(super) fn fetch(py: Python<'_>) -> Error {
    let Some(exception) = take_exception(py) else {
        return Error::new("SystemError", "Python failed without raising an exception")
            .with_status(Status::Internal);
    };
    error_of(exception)
}

#[inline(always)]
pub(crate) fn error_of(exception: Obj<'_>) -> Error {
    let (kind, status) = match well_known(&exception) {
        Some((kind, status)) => (Cow::Borrowed(kind), status),
        None => (Cow::Owned(c_name(&class_of(&exception))), status_of(&exception)),
    };
    let payload = StrongRef::opaque(exception).into_object().expect("an opaque value is an object");
    Error::lazy(&kind, status, payload, render)
}

fn render(payload: &Object) -> (String, String) {
    let render = |py: Python<'_>| {
        let Some(exception) = original(py, payload) else { return Default::default() };
        sparing_exception(py, || {
            let message = exception.str().or_error(py).and_then(|text| lossy(&text));
            let message =
                message.ok_for_now(py).unwrap_or_else(|| "<the exception's str() failed>".into());
            (message, backtrace(&exception).ok_for_now(py).unwrap_or_default())
        })
    };
    with_python_even_at_exit(render)
        .unwrap_or_else(|_| ("<lost, because Python has shut down>".into(), String::new()))
}

fn lossy(text: &Obj<'_>) -> Result<String> {
    let bytes = text.call_method1("encode", ("utf-8", "backslashreplace")).or_error(text.py())?;
    let bytes: &[u8] = bytes.extract().or_error(text.py())?;
    // An error's text is copied again when it is given a cause or a status, which cannot fail.
    memory::make_room_for::<[u8; 3]>(bytes.len())?;
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

/// The frames in the ABI's form, innermost first.
fn backtrace(exception: &Obj<'_>) -> Result<String> {
    let py = exception.py();
    let get = |object: &Obj<'_>, path: &[&str]| {
        let found = path.iter().try_fold(object.clone(), |object, name| object.getattr(name));
        lossy(found.and_then(|found| found.str()).or_error(py)?.as_any())
    };
    let mut lines = Vec::new();
    let mut entry = exception.getattr("__traceback__").or_error(py)?;
    while !entry.is_none() {
        let file = get(&entry, &["tb_frame", "f_code", "co_filename"])?;
        let function = get(&entry, &["tb_frame", "f_code", "co_name"])?;
        lines.push(format!(
            "  File \"{file}\", line {}, in {function}\n",
            get(&entry, &["tb_lineno"])?
        ));
        entry = entry.getattr("tb_next").or_error(py)?;
    }
    Ok(lines.into_iter().rev().collect())
}
