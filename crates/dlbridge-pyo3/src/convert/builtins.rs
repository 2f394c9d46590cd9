//! Arrays and maps as Python's own lists, tuples and dicts.

use std::collections::HashMap;

use dlbridge_abi::call::type_index;
use dlbridge_core::for_python::{Role, Unpacked, memory};
use dlbridge_core::{Result, Sink, Value, ValueRef};
use pyo3::prelude::*;

use super::PySink;
use crate::Obj;
use crate::cpython::new_tuple;
use crate::runtime::check_stack;

/// `value` with a builtin for each immutable container in it, and all else as `sink` makes it.
///
/// A `List` or `Dict` stays one, since writes to a copy would be lost.
#[inline(always)]
pub(super) fn to_builtins<'py>(sink: PySink<'_, 'py>, value: &ValueRef) -> Result<Obj<'py>> {
    if is_immutable_container(value) { convert_container(sink, value) } else { sink.leaf(value) }
}

#[inline(always)]
pub(crate) fn is_immutable_container(value: &ValueRef) -> bool {
    let index = value.as_raw().type_index;
    if index < type_index::OBJECT || index == type_index::TENSOR {
        return false;
    }
    match value.unpack() {
        Unpacked::Array(_) => true,
        Unpacked::Map(map) => map.as_dict().is_none(),
        _ => false,
    }
}

#[inline(never)]
fn convert_container<'py>(sink: PySink<'_, 'py>, value: &ValueRef) -> Result<Obj<'py>> {
    Builder { sink, made: HashMap::new() }.build(value, false)
}

struct Builder<'c, 'py> {
    sink: PySink<'c, 'py>,
    /// The builtins of the containers that may occur again, by address and by whether they are keys.
    /// Without them `x = [x, x]`, repeated, would take exponential time. Each entry keeps its
    /// container alive, so that the address is not reused.
    made: HashMap<(usize, bool), (Value, Obj<'py>)>,
}

impl<'py> Builder<'_, 'py> {
    fn part(&mut self, value: &Value, is_key: bool) -> Result<Obj<'py>> {
        let Some(object) = value.as_object().filter(|_| is_immutable_container(value)) else {
            return self.sink.leaf(value);
        };
        if object.is_unique() {
            return self.build(value, is_key);
        }
        let key = (object.as_raw().addr(), is_key);
        if let Some((_, made)) = self.made.get(&key) {
            return Ok(made.clone());
        }
        let made = self.build(value, is_key)?;
        memory::insert(&mut self.made, key, (value.clone(), made.clone()))?;
        Ok(made)
    }

    fn build(&mut self, container: &ValueRef, is_key: bool) -> Result<Obj<'py>> {
        check_stack()?;
        let sink = self.sink;
        match container.unpack() {
            Unpacked::Array(array) if matches!(array.role(), Role::PATH | Role::TIME_SPAN) => {
                sink.leaf(container)
            }
            Unpacked::Array(array) if array.role() == Role::SET => {
                sink.set(array.iter().map(|member| self.part(member, true)))
            }
            Unpacked::Array(array) => {
                let items = array.iter().map(|item| self.part(item, is_key));
                // A key must be hashable.
                if array.role() == Role::PLAIN && !is_key {
                    return sink.list(items);
                }
                new_tuple(sink.py(), &memory::collect(items)?).map(Bound::into_any)
            }
            Unpacked::Map(map) if !is_key => {
                let entries = map.try_entries()?;
                let entries = entries.iter();
                sink.map(
                    entries
                        .map(|(key, value)| Ok([self.part(key, true)?, self.part(value, false)?])),
                )
            }
            _ => sink.leaf(container),
        }
    }
}
