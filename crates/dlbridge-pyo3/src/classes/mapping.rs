//! `dlbridge.Map` and `dlbridge.Dict`. A value is converted only when it is read.

use dlbridge_core::for_python::{KeyCursor, Unpacked, memory};
use dlbridge_core::{Dict, Error, Map, Result, Value};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::{Definition, discard, element_into_python, into_python, read_object, wrapped};
use crate::convert::Route;
use crate::cpython::{OrError, new_list};
use crate::error::{Exception, Fallback, is_ordinary};
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj};

/// The map itself even if it is a dict, where [`wrapped`] would take a snapshot.
fn map_of<'a>(this: &'a Obj<'_>) -> Result<&'a Map> {
    match wrapper::value_of(this).map(|value| value.unpack()) {
        Some(Unpacked::Map(map)) => Ok(map),
        _ => Err(Error::type_error("expected a dlbridge.Map or dlbridge.Dict")),
    }
}

/// Whether native code can tell that a key equals another, without asking Python.
fn compares_natively(key: &Value) -> bool {
    match key.unpack() {
        Unpacked::Array(elements) => elements.iter().all(compares_natively),
        Unpacked::Opaque(_) | Unpacked::Function(_) | Unpacked::Tensor(_) => false,
        _ => true,
    }
}

/// Whether `key` is an object that equals nothing else, so that its address is enough to find it.
fn is_only_itself(key: &Obj<'_>, native: &Value) -> Result<bool> {
    let py = key.py();
    let equality = |class: TypeObj<'_>| {
        class.getattr(intern!(py, "__eq__")).map(|it| it.as_ptr()).or_error(py)
    };
    Ok(matches!(native.unpack(), Unpacked::Opaque(_))
        && equality(key.get_type())? == equality(py.get_type::<PyAny>())?)
}

/// The native key for `key`: one of the map's that Python finds equal, or else a new one.
fn native_key(this: &Obj<'_>, key: &Obj<'_>) -> Result<Value> {
    let (py, map) = (this.py(), map_of(this)?);
    let hash = match key.hash().or_error(py) {
        Ok(hash) => hash,
        // Native code can use keys that Python cannot hash, such as pointers.
        Err(error)
            if is_ordinary(py, &error)
                && matches!(Route::of(key)?, Route::Leaf(_) | Route::Wrapper) =>
        {
            let known: Value = read_object(key, "the key")?;
            return map.get::<()>(&known)?.map(|()| known).ok_or(error);
        }
        Err(error) => return Err(error),
    };
    let new: Value = read_object(key, "the key")?;
    if compares_natively(&new) || is_only_itself(key, &new)? || map.get::<()>(&new)?.is_some() {
        return Ok(new);
    }
    for (known, _) in map.try_entries()?.into_iter().filter(|(known, _)| !compares_natively(known))
    {
        let object = element_into_python(this, &known)?;
        if object.is(key)
            || (object.hash().or_error(py).unless_failed(py)? == Some(hash)
                && object.eq(key).or_error(py)?)
        {
            return Ok(known);
        }
    }
    Ok(new)
}

fn found<'py>(key: &Obj<'py>, value: Option<Value>) -> Result<Value> {
    value.ok_or_else(|| PyKeyError::new_err((key.clone().unbind(),))).or_error(key.py())
}

/// An iterator over the next keys of `mapping`.
fn next_keys<'py>(mapping: &Obj<'py>, cursor: &mut KeyCursor) -> Result<Bound<'py, PyIterator>> {
    let keys = cursor.next_batch(map_of(mapping)?)?;
    element_into_python(mapping, keys)?.try_iter().or_error(mapping.py())
}

/// The iterator of a map that has more than one batch of keys.
#[pyclass(module = "dlbridge")]
struct KeyIterator {
    mapping: Py<PyAny>,
    batch: Py<PyIterator>,
    cursor: KeyCursor,
}

#[pymethods]
impl KeyIterator {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> Result<Option<Obj<'py>>, Exception> {
        loop {
            let key = self.batch.bind(py).clone().next().transpose()?;
            if key.is_some() || self.cursor.is_done() {
                return Ok(key);
            }
            self.batch = next_keys(self.mapping.bind(py), &mut self.cursor)?.unbind();
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.mapping)?;
        visit.call(&self.batch)
    }
}

fn define_common(class: &Definition<'_>, py: Python<'_>) -> Result<()> {
    class.set("__hash__", py.None())?;
    class.method(c"__len__", c"", |this, _| into_python(this.py(), map_of(this)?.try_len()?))?;
    class.method(c"__getitem__", c"", |this, arguments| {
        let [key] = arguments.exactly()?;
        element_into_python(this, found(key, map_of(this)?.get(native_key(this, key)?)?)?)
    })?;
    class.method(c"__contains__", c"", |this, arguments| {
        let [key] = arguments.exactly()?;
        into_python(this.py(), map_of(this)?.get::<()>(native_key(this, key)?)?.is_some())
    })?;
    class.method(c"__iter__", c"", |this, _| {
        let (py, mut cursor) = (this.py(), KeyCursor::START);
        let batch = next_keys(this, &mut cursor)?;
        if cursor.is_done() {
            return Ok(batch.into_any());
        }
        let keys = KeyIterator { mapping: this.clone().unbind(), batch: batch.unbind(), cursor };
        Bound::new(py, keys).map(Bound::into_any).or_error(py)
    })?;
    class.method(c"__repr__", c"", |this, _| {
        // Python puts the text together, since it may be of any length.
        let py = this.py();
        let entry = |(key, value)| {
            let parts = (element_into_python(this, key)?, element_into_python(this, value)?);
            intern!(py, "%r: %r").rem(parts).or_error(py)
        };
        let entries = memory::collect(map_of(this)?.try_entries()?.into_iter().map(entry))?;
        let entries = intern!(py, ", ").call_method1("join", (new_list(py, entries)?,));
        let parts = (this.get_type().name().or_error(py)?, entries.or_error(py)?);
        intern!(py, "dlbridge.%s({%s})").rem(parts).or_error(py)
    })?;
    class.mix_in("Mapping", &["get", "keys", "items", "values", "__eq__", "__reversed__"])
}

pub(super) fn define_map<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"An immutable mapping that native code holds. It equals a dict of the same entries.";
    let class = Definition::new(base, c"dlbridge.Map", doc, Behaviour::None)?;
    define_common(&class, base.py())?;
    super::copying::define_for_immutable(&class)?;
    Ok(class.finish())
}

pub(super) fn define_dict<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc =
        c"Dict(entries=(), /, **named)\n--\n\nA mutable mapping that Python and native code share.";
    let class = Definition::new(base, c"dlbridge.Dict", doc, Behaviour::None)?;
    define_common(&class, base.py())?;
    super::copying::define_for_mutable(&class)?;
    class.constructor(|class, arguments| {
        let (py, dict) = (class.py(), Dict::new());
        let entries = arguments.without_first().pass_to(py.get_type::<PyDict>().as_any())?;
        for (key, value) in read_object::<Map>(&entries, "the dict")?.try_entries()? {
            dict.insert(key, value)?;
        }
        into_python(py, dict)
    })?;
    class.method(c"__setitem__", c"", |this, arguments| {
        let [key, value] = arguments.exactly()?;
        let (key, value) = (native_key(this, key)?, read_object::<Value>(value, "the value")?);
        discard(this.py(), wrapped::<Dict>(this)?.insert(key, value)?)
    })?;
    class.method(c"__delitem__", c"", |this, arguments| {
        let [key] = arguments.exactly()?;
        discard(this.py(), [found(key, wrapped::<Dict>(this)?.remove(native_key(this, key)?)?)?])
    })?;
    class.method(c"clear", c"clear($self, /)\n--\n\nRemoves every entry.", |this, arguments| {
        let ([], dict) = (arguments.exactly()?, wrapped::<Dict>(this)?);
        let entries = dict.try_entries()?;
        entries.iter().try_for_each(|(key, _)| dict.remove(key).map(drop))?;
        discard(this.py(), entries.into_iter().flat_map(<[Value; 2]>::from))
    })?;
    // `MutableMapping.popitem` would remove the first entry, whereas a `dict` removes the last.
    let doc = c"popitem($self, /)\n--\n\nRemoves the last entry and returns it.";
    class.method(c"popitem", doc, |this, arguments| {
        let ([], dict) = (arguments.exactly()?, wrapped::<Dict>(this)?);
        let entry = dict.pop()?.ok_or_else(|| Error::new("KeyError", "the dict is empty"))?;
        element_into_python(this, entry)
    })?;
    class.mix_in("MutableMapping", &["pop", "update", "setdefault", "_MutableMapping__marker"])?;
    Ok(class.finish())
}
