//! The arrays in which a library sends what the call ABI has no type for, as Python's own objects.

use std::path::PathBuf;
use std::time::Duration;

use dlbridge_core::for_python::{Role, memory};
use dlbridge_core::{Array, Result, Sink, Value};

use super::PySink;
use crate::Obj;
use crate::cpython::new_tuple;
use crate::runtime::check_stack;

/// What `array` stands for, unless it is just an array.
#[inline(never)]
pub(super) fn stood_for<'py>(sink: PySink<'_, 'py>, array: &Array) -> Result<Option<Obj<'py>>> {
    let part = |part: &Value| sink.leaf(part);
    let parts = || check_stack().map(|()| array.iter().map(part));
    Ok(Some(match (array.role(), &array[..]) {
        (Role::PATH, [text]) => sink.path(&text.get::<PathBuf>()?)?,
        (Role::TIME_SPAN, [seconds, nanoseconds]) => {
            sink.duration(Duration::new(seconds.get()?, nanoseconds.get()?))?
        }
        (Role::SET, _) => sink.set(parts()?)?,
        (Role::HOST_LIST, _) => sink.list(parts()?)?,
        (Role::HOST_TUPLE, _) => new_tuple(sink.py(), &memory::collect(parts()?)?)?.into_any(),
        (Role::HOST_DICT, flat) => {
            check_stack()?;
            sink.map(flat.as_chunks().0.iter().map(|[key, value]| Ok([part(key)?, part(value)?])))?
        }
        _ => return Ok(None),
    }))
}
