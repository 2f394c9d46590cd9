//! Finds the parts of lists, tuples, mappings and objects with fields.

use dlbridge_core::for_python::{MappingKind, Read, Reader, Segment, memory};
use dlbridge_core::{Error, FromValue, Mismatch, Result, Source};
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::SmallVec;

use super::PySource;
use crate::Obj;
use crate::convert::equivalent::is_mapping;
use crate::cpython::{OrError, new_str, optional_attribute, text_of};
use crate::error::Fallback;

/// Where a part of an object is.
pub(in crate::convert) enum Found<'a> {
    Builtin(Option<Obj<'a>>),
    /// In a native value, which the core reads.
    Native(Reader<'a>),
}

pub(in crate::convert) type DictItems<'a> = SmallVec<[(Obj<'a>, Obj<'a>); 16]>;

impl<'a> PySource<'_, 'a> {
    #[inline(always)]
    pub(super) fn sequence_length(&self) -> Read<Option<usize>> {
        if let Ok(list) = self.object.cast::<PyList>() {
            return self.check_not_within_itself().map(|()| Some(list.len()));
        }
        if let Ok(tuple) = self.object.cast::<PyTuple>() {
            return self.check_not_within_itself().map(|()| Some(tuple.len()));
        }
        self.native_length()
    }

    #[inline(never)]
    fn native_length(&self) -> Read<Option<usize>> {
        self.native()?.map_or(Ok(None), |reader| reader.length())
    }

    #[inline(never)]
    pub(super) fn native_element<T: FromValue<'a>>(&self, index: usize) -> Read<T> {
        self.native_sequence()?.element(index)
    }

    /// The reader of a sequence in which Python has not found an element.
    pub(in crate::convert) fn native_sequence(&self) -> Read<Reader<'a>> {
        let shrunk = || Error::value_error("a list shrank while it was being read").into();
        self.native()?.filter(|_| !self.object.is_instance_of::<PyList>()).ok_or_else(shrunk)
    }

    /// Lists the entries of `dict`, since reading a value can run Python, which can change the dict.
    #[inline]
    pub(in crate::convert) fn snapshot(
        &self,
        dict: &Bound<'a, PyDict>,
        items: &mut DictItems<'a>,
    ) -> Read<()> {
        let py = self.frame.py();
        self.check_not_within_itself()?;
        // A subclass such as `OrderedDict` may keep an order of its own.
        if dict.is_exact_instance_of::<PyDict>() {
            reserve(items, dict.len())?;
            with_critical_section(dict, || dict.iter().for_each(|item| items.push(item)));
        } else {
            self.frame.anchor_before_converting(dict)?;
            let pairs = dict.as_mapping().items().or_error(py)?;
            reserve(items, pairs.len())?;
            for item in pairs {
                items.push(item.extract().or_error(py)?);
            }
        }
        Ok(())
    }

    pub(in crate::convert) fn find_entry(&self, name: &str) -> Read<Option<Obj<'a>>> {
        let (py, key) = (self.frame.py(), new_str(self.frame.py(), name.as_bytes())?);
        self.frame.anchor_before_converting(self.object)?;
        // Asking first keeps a mapping with defaults from making up a value.
        if !self.object.contains(&key).or_error(py)? {
            return Ok(None);
        }
        Ok(Some(self.object.get_item(key).or_error(py)?))
    }

    #[inline]
    pub(in crate::convert) fn find_field(&self, name: &str) -> Read<Found<'a>> {
        Ok(match self.object.cast::<PyDict>() {
            Ok(dict) => Found::Builtin(dict.get_item(name).or_error(self.frame.py())?),
            Err(_) => match self.native()? {
                Some(reader) => Found::Native(reader),
                None => Found::Builtin(optional_attribute(self.object, name)?),
            },
        })
    }

    pub(super) fn visit_entries<K: FromValue<'a>, V: FromValue<'a>>(
        &self,
        mut visit: impl FnMut(K, V) -> Result<()>,
    ) -> Read<bool> {
        let Ok(dict) = self.object.cast::<PyDict>() else {
            return self.native()?.map_or(Ok(false), |reader| reader.entries(visit));
        };
        let mut items = DictItems::new();
        self.snapshot(dict, &mut items)?;
        for (index, (key, value)) in items.iter().enumerate() {
            memory::pace(index)?;
            visit(
                self.child(key).map_err(Mismatch::in_key)?,
                self.child(value).map_err(|mismatch| at_key(mismatch, key))?,
            )?;
        }
        Ok(true)
    }

    pub(super) fn kind_of_mapping(&self) -> Read<MappingKind> {
        if self.object.is_instance_of::<PyDict>() {
            return self.check_not_within_itself().map(|()| MappingKind::Dict);
        }
        if let Some(reader) = self.native()? {
            return reader.mapping_kind();
        }
        self.frame.anchor_all()?;
        Ok(if is_mapping(self.object)? { MappingKind::Other } else { MappingKind::None })
    }
}

fn reserve<A: smallvec::Array>(items: &mut SmallVec<A>, count: usize) -> Result<()> {
    memory::make_room_for::<A::Item>(count).map(|()| items.reserve_exact(count))
}

/// Records that the value of `mismatch` lies under `key`.
#[cold]
fn at_key(mismatch: Mismatch, key: &Obj<'_>) -> Mismatch {
    if mismatch.is_passed_on() {
        return mismatch;
    }
    match key.repr().or_error(key.py()).and_then(|repr| text_of(&repr)).unless_failed(key.py()) {
        Ok(key) => mismatch.at(Segment(format!("[{}]", key.unwrap_or_default()))),
        Err(interrupt) => interrupt.into(),
    }
}
