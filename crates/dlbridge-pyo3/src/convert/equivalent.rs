//! The builtins that Python's other sequences, mappings, sets, enums and time spans stand for.

use dlbridge_core::for_python::{Equivalent, Read, Reader, memory};
use dlbridge_core::{Error, FromValue, Result, Source, Tensor, Value};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::source::Found;
use super::{Frame, PySource, to_object};
use crate::Obj;
use crate::cpython::{
    OrError, class_of, loaded_module, new_dict, new_int, new_list, new_tuple, optional_attribute,
};
use crate::error::{Fallback, is_refusal};
use crate::tensor::frameworks::{columns, dtypes};

impl<'a> PySource<'_, 'a> {
    /// The body of `Source::equivalent`.
    #[cold]
    pub(super) fn read_equivalent<T: FromValue<'a>>(&self, wanted: Equivalent) -> Read<Option<T>> {
        match self.find_equivalent(wanted)? {
            Found::Builtin(builtin) => builtin.map(|builtin| self.child(&builtin)).transpose(),
            Found::Native(reader) => reader.equivalent(wanted),
        }
    }

    pub(super) fn find_equivalent(&self, wanted: Equivalent) -> Read<Found<'a>> {
        let (object, frame) = (self.object(), self.frame());
        frame.anchor_all()?;
        self.check_not_within_itself()?;
        if !matches!(wanted, Equivalent::LIST | Equivalent::LENGTH) {
            return Ok(Found::Builtin(equivalent(object, wanted)?));
        }
        if let Some(reader) = self.native()?
            && reader.tensor_ref()?.is_some()
        {
            return Ok(Found::Native(reader));
        }
        if self.route()?.adapter().is_none() {
            return Ok(Found::Builtin(equivalent(object, wanted)?));
        }
        // The parameter is no tensor, so it must not decide the call's tensor class. A frame of its
        // own sees to that.
        match Frame::with(frame.py(), |own| own.read::<Tensor>(object)) {
            Ok(tensor) => {
                Ok(Found::Native(Reader::new(frame.keep_value(tensor.into()), frame.scratch())))
            }
            Err(refusal) if is_refusal(frame.py(), &refusal) && columns::is_column(object) => {
                Ok(Found::Builtin(Some(equivalent(object, wanted)?.ok_or(refusal)?)))
            }
            Err(refusal) => Err(refusal),
        }
    }
}

fn equivalent<'py>(object: &Obj<'py>, wanted: Equivalent) -> Result<Option<Obj<'py>>> {
    let py = object.py();
    match wanted {
        Equivalent::LIST => list_of(object),
        Equivalent::LENGTH => {
            length_of(object)?.map(|length| new_int(py, length as i64)).transpose()
        }
        Equivalent::MEMBERS if is_a(object, "_collections_abc", "Set")? => {
            first_items(object, object.len().or_error(py)?).map(Some)
        }
        Equivalent::KEYS if is_mapping(object)? => {
            first_items(object, object.len().or_error(py)?).map(Some)
        }
        Equivalent::DICT if is_mapping(object)? => {
            let dict = new_dict(py)?;
            dict.call_method1("update", (object,)).or_error(py)?;
            Ok(Some(dict.into_any()))
        }
        Equivalent::VALUE_AND_NAME if is_a(object, "enum", "Enum")? => {
            let text = |name| -> Result<_> {
                let text = optional_attribute(object, name)?;
                let text = text.filter(|text| text.is_instance_of::<PyString>());
                Ok(text.unwrap_or_else(|| py.None().into_bound(py)))
            };
            Ok(Some(new_tuple(py, &[text("_value_")?, text("_name_")?])?.into_any()))
        }
        Equivalent::NANOSECONDS => nanoseconds(object),
        Equivalent::DTYPE => {
            dtypes::of(object)?.map(|dtype| to_object(py, &Value::from(dtype), None)).transpose()
        }
        _ => Ok(None),
    }
}

pub(super) fn is_mapping(object: &Obj<'_>) -> Result<bool> {
    is_a(object, "_collections_abc", "Mapping")
}

/// Whether `object` is an instance of a class of `module`. It is not unless that has been imported.
pub(super) fn is_a(object: &Obj<'_>, module: &str, class: &str) -> Result<bool> {
    let py = object.py();
    let Some(module) = loaded_module(py, module)? else { return Ok(false) };
    optional_attribute(&module, class)?.map_or(Ok(false), |it| object.is_instance(&it).or_error(py))
}

/// The elements of any sequence but a string, as a list.
pub(crate) fn list_of<'py>(object: &Obj<'py>) -> Result<Option<Obj<'py>>> {
    let Some(length) = length_of(object)? else { return Ok(None) };
    memory::make_room_for::<usize>(length)?;
    columns::to_list(object)?.map_or_else(|| first_items(object, length), Ok).map(Some)
}

/// The length of any sequence but a string.
fn length_of(object: &Obj<'_>) -> Result<Option<usize>> {
    let is_sequence = !object.is_instance_of::<PyString>()
        && !is_a(object, "collections", "UserString")?
        && (is_a(object, "_collections_abc", "Sequence")? || acts_as_sequence(object)?);
    is_sequence.then(|| object.len().or_error(object.py())).transpose()
}

/// Many sequences are not registered as such, and mappings and tables have the same methods.
fn acts_as_sequence(object: &Obj<'_>) -> Result<bool> {
    let has = |method| Ok::<_, Error>(optional_attribute(&class_of(object), method)?.is_some());
    if !has("__len__")? || !has("__getitem__")? {
        return Ok(false);
    }
    let Some(shape) = optional_attribute(object, "shape")? else { return Ok(!has("keys")?) };
    // A table's items are its columns or their names, and never its rows.
    let is_table = has("columns")?;
    Ok(!is_table && shape.len().or_error(object.py()).unless_failed(object.py())? != Some(0))
}

/// A list of what iteration gives. It stops at `count`, since not every `__getitem__` has an end.
fn first_items<'py>(object: &Obj<'py>, count: usize) -> Result<Obj<'py>> {
    let py = object.py();
    let mut items = memory::with_capacity(count)?;
    for item in object.try_iter().or_error(py)?.take(count) {
        memory::push(&mut items, item.or_error(py)?)?;
        if items.len() % 4096 == 0 {
            py.check_signals().or_error(py)?;
        }
    }
    new_list(py, items)
}

fn nanoseconds<'py>(span: &Obj<'py>) -> Result<Option<Obj<'py>>> {
    let py = span.py();
    if is_a(span, "numpy", "timedelta64")? {
        let unit = |name| span.get_type().call1((1, name));
        let whole = |quotient: Obj<'_>| quotient.extract::<i128>();
        let count = || {
            // Only NaT differs from itself. Whole seconds come first, so that nothing overflows.
            if span.ne(span)? {
                return Ok(None);
            }
            let seconds = whole(span.floor_div(unit("s")?)?)?;
            let rest = whole(span.rem(unit("s")?)?.floor_div(unit("ns")?)?)?;
            (seconds * 1_000_000_000 + rest).into_bound_py_any(py).map(Some)
        };
        return count().or_error(py);
    }
    if !is_a(span, "datetime", "timedelta")? {
        return Ok(None);
    }
    let mut total = 0;
    // Only pandas' subclass has the last part.
    for (part, per_previous) in
        [("days", 1), ("seconds", 86_400), ("microseconds", 1_000_000), ("nanoseconds", 1000)]
    {
        let count = optional_attribute(span, part)?.map_or(Ok(0), |count| count.extract::<i64>());
        total = total * per_previous + i128::from(count.or_error(py)?);
    }
    total.into_bound_py_any(py).or_error(py).map(Some)
}
