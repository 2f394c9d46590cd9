//! Checks a result that was declared as text: one string, or strings of some shape.

use std::fmt::{self, Display};

use dlbridge_core::for_python::{MAX_RANK, Read, memory};
use dlbridge_core::{Array, Mismatch, Result, Value};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use super::outputs::{sequence_length, write_shaped};
use crate::Obj;
use crate::convert::equivalent::list_of;
use crate::convert::{Frame, type_name};
use crate::cpython::{class_of, item};
use crate::tensor::frameworks::columns;

/// What `Spec(str, shape)` or `Spec(bytes, shape)` declares.
///
/// DLPack has no dtype for text, so each axis becomes an [`Array`], and the strings stay whole.
pub(super) struct Text {
    pub is_bytes: bool,
    pub shape: Vec<Option<usize>>,
}

impl Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shape[..] {
            [] => f.write_str(self.one()),
            _ => write_shaped(f, self.name(), &self.shape),
        }
    }
}

fn is_string(object: &Obj<'_>) -> bool {
    object.is_instance_of::<PyString>() || object.is_instance_of::<PyBytes>()
}

/// The elements of one axis, as a list or tuple.
fn as_list<'py>(object: &Obj<'py>) -> Result<Option<Obj<'py>>> {
    match sequence_length(object) {
        Some(_) => Ok(Some(object.clone())),
        None if is_string(object) => Ok(None),
        None => list_of(object),
    }
}

impl Text {
    pub fn name(&self) -> &'static str {
        if self.is_bytes { "bytes" } else { "str" }
    }

    fn one(&self) -> &'static str {
        if self.is_bytes { "bytes" } else { "a str" }
    }

    /// Whether the list `result` is this output itself, and not a list of one output.
    pub fn is_whole_of(&self, result: &Obj<'_>) -> Result<bool> {
        if self.shape.is_empty() || sequence_length(result) != Some(1) {
            return Ok(!self.shape.is_empty());
        }
        let mut first = Some(result.clone());
        for _ in &self.shape {
            let Some(outer) = first.as_ref().filter(|first| !is_string(first)) else { break };
            first = as_list(outer)?.and_then(|list| item(&list, 0));
        }
        Ok(first.is_some_and(|first| is_string(&first)))
    }

    pub fn convert<'a>(&self, object: &Obj<'_>, frame: &'a Frame<'a>) -> Read<Value> {
        if self.shape.len() > MAX_RANK {
            return Err(Mismatch::new("ValueError", format_args!("has over {MAX_RANK} axes")));
        }
        self.convert_axes(object, &mut self.shape.clone(), frame)
    }

    /// An open size in `sizes` becomes that of the first row, so that all others must match it.
    fn convert_axes<'a>(
        &self,
        object: &Obj<'_>,
        sizes: &mut [Option<usize>],
        frame: &'a Frame<'a>,
    ) -> Read<Value> {
        let Some((size, inner)) = sizes.split_first_mut() else {
            return self.convert_string(object, frame);
        };
        let first_axis = self.shape.len() - inner.len() - 1;
        let axes = || Self { shape: self.shape[first_axis..].into(), ..*self };
        let list = as_list(object)?;
        let Some((length, list)) = list.as_ref().and_then(sequence_length).zip(list) else {
            return Err(Mismatch::wrong_type(axes(), type_name(&class_of(object))));
        };
        let wanted = *size.get_or_insert(length);
        if length != wanted {
            let expected = format_args!("{} of length {wanted}", axes());
            return Err(Mismatch::wrong_value(expected, format_args!("length {length}")));
        }
        let mut values = memory::with_capacity(length)?;
        for index in 0..length {
            let shrank = || Mismatch::new("ValueError", "shrank while it was being read");
            let value = self.convert_axes(&item(&list, index).ok_or_else(shrank)?, inner, frame);
            memory::push(&mut values, value.map_err(|mismatch| mismatch.at(index.into()))?)?;
        }
        Ok(Array::new(values)?.into())
    }

    fn convert_string<'a>(&self, object: &Obj<'_>, frame: &'a Frame<'a>) -> Read<Value> {
        // The list of a 0-d array is its one element.
        let is_array = !is_string(object) && columns::holds_text(object)?;
        let element = if is_array { columns::to_list(object)? } else { None };
        match element.as_ref().unwrap_or(object) {
            string if is_string(string) && string.is_instance_of::<PyBytes>() == self.is_bytes => {
                frame.read(string)
            }
            _ => Err(Mismatch::wrong_type(self.one(), type_name(&class_of(object)))),
        }
    }
}
