//! Another library's backtrace as the frames of a Python traceback.

use std::ffi::CString;

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::types::PyTraceback;

use crate::Obj;
use crate::cpython::{OrError, placeholder_frame};

/// Gives a new `exception` the frames in `backtrace`, which has the call ABI's form.
pub(super) fn attach(exception: &Obj<'_>, backtrace: &str) -> Result<()> {
    let py = exception.py();
    let mut traceback = py.None().into_bound(py);
    let frames = backtrace.lines().take_while(|frame| !is_pythons(frame));
    for (file, line, function) in frames.filter_map(parse) {
        let frame = placeholder_frame(py, &file, line, &function)?;
        // No instruction is named, so Python marks no columns in the line.
        let entry = py.get_type::<PyTraceback>().call1((traceback, frame, -1, line));
        traceback = entry.or_error(py)?;
    }
    exception.setattr("__traceback__", traceback).or_error(py)
}

/// The library follows the stack beyond the call, into the C code of the interpreter.
fn is_pythons(frame: &str) -> bool {
    frame.contains(".c\", ") && (frame.contains("Objects/") || frame.contains("Python/"))
}

/// Reads `File "kernel.cc", line 12, in launch`. A frame without debug information has the line 0,
/// and is left out: most are dlbridge's own, on the way into the library.
fn parse(frame: &str) -> Option<(CString, i32, CString)> {
    let (file, rest) = frame.trim().strip_prefix("File \"")?.split_once("\", line ")?;
    let (line, function) = rest.split_once(", in ")?;
    let line = line.parse().ok().filter(|&line| line > 0)?;
    Some((CString::new(file).ok()?, line, CString::new(function).ok()?))
}
