//! `dlbridge.Map` and `dlbridge.Dict`. A value is converted only when it is read.

use dlbridge_core::for_python::Unpacked;
use dlbridge_core::{Dict, Error, Map, Result, Value};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Definition, discard, element_into_python, into_python, read_object, wrapped};
use crate::convert::Route;
use crate::cpython::OrError;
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

/// The native key for `key`: one of the map's that Python finds equal, or else a new one.
fn native_key(this: &Obj<'_>, key: &Obj<'_>) -> Result<Value> {
    let (py, map) = (this.py(), map_of(this)?);
    let hash = match key.hash().or_error(py) {
        Ok(hash) => hash,
        // Native code can use keys that Python cannot hash, such as pointers.
        Err(error) if matches!(Route::of(key)?, Route::Leaf(_) | Route::Wrapper) => {
            let known: Value = read_object(key, "the key")?;
            return map.get::<()>(&known)?.map(|()| known).ok_or(error);
        }
        Err(error) => return Err(error),
    };
    let new: Value = read_object(key, "the key")?;
    if compares_natively(&new) || map.get::<()>(&new)?.is_some() {
        return Ok(new);
    }
    for (known, _) in map.entries().into_iter().filter(|(known, _)| !compares_natively(known)) {
        let object = element_into_python(this, &known)?;
        if object.is(key)
            || (object.hash().or_error(py).ok() == Some(hash) && object.eq(key).or_error(py)?)
        {
            return Ok(known);
        }
    }
    Ok(new)
}

fn found<'py>(key: &Obj<'py>, value: Option<Value>) -> Result<Value> {
    value.ok_or_else(|| PyKeyError::new_err((key.clone().unbind(),))).or_error(key.py())
}

fn define_common(class: &Definition<'_>, py: Python<'_>) -> Result<()> {
    class.set("__hash__", py.None())?;
    class.method(c"__len__", c"", |this, _| into_python(this.py(), map_of(this)?.len()))?;
    class.method(c"__getitem__", c"", |this, arguments| {
        let [key] = arguments.exactly()?;
        element_into_python(this, found(key, map_of(this)?.get(native_key(this, key)?)?)?)
    })?;
    class.method(c"__contains__", c"", |this, arguments| {
        let [key] = arguments.exactly()?;
        into_python(this.py(), map_of(this)?.get::<()>(native_key(this, key)?)?.is_some())
    })?;
    class.method(c"__iter__", c"", |this, _| {
        let keys: Vec<_> = map_of(this)?.entries().into_iter().map(|(key, _)| key).collect();
        Ok(element_into_python(this, keys)?.try_iter().or_error(this.py())?.into_any())
    })?;
    class.method(c"__repr__", c"", |this, _| {
        let py = this.py();
        let text = |value| element_into_python(this, value)?.repr().or_error(py);
        let entry = |(key, value)| Ok(format!("{}: {}", text(key)?, text(value)?));
        let entries = map_of(this)?.entries().into_iter().map(entry).collect::<Result<Vec<_>>>()?;
        into_python(
            py,
            format!(
                "dlbridge.{}({{{}}})",
                this.get_type().name().or_error(py)?,
                entries.join(", ")
            ),
        )
    })?;
    class.mix_in("Mapping", &["get", "keys", "items", "values", "__eq__", "__reversed__"])
}

pub(super) fn define_map<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"An immutable mapping that native code holds. It equals a dict of the same entries.";
    let class = Definition::new(base, c"dlbridge.Map", doc, Behaviour::None)?;
    define_common(&class, base.py())?;
    Ok(class.finish())
}

pub(super) fn define_dict<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc =
        c"Dict(entries=(), /, **named)\n--\n\nA mutable mapping that Python and native code share.";
    let class = Definition::new(base, c"dlbridge.Dict", doc, Behaviour::None)?;
    define_common(&class, base.py())?;
    class.constructor(|class, arguments| {
        let (py, dict) = (class.py(), Dict::new());
        let entries = arguments.without_first().pass_to(py.get_type::<PyDict>().as_any())?;
        for (key, value) in read_object::<Map>(&entries, "the dict")?.entries() {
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
        let entries = dict.entries();
        entries.iter().try_for_each(|(key, _)| dict.remove(key).map(drop))?;
        discard(this.py(), entries.into_iter().flat_map(<[Value; 2]>::from))
    })?;
    // `MutableMapping.popitem` would remove the first entry, whereas a `dict` removes the last.
    let doc = c"popitem($self, /)\n--\n\nRemoves the last entry and returns it.";
    class.method(c"popitem", doc, |this, arguments| {
        let ([], dict) = (arguments.exactly()?, wrapped::<Dict>(this)?);
        while let Some((key, _)) = dict.entries().pop() {
            // Another thread may have removed the entry meanwhile.
            if let Some(value) = dict.remove(&key)? {
                return element_into_python(this, (key, value));
            }
        }
        Err(Error::new("KeyError", "the dict is empty"))
    })?;
    class.mix_in("MutableMapping", &["pop", "update", "setdefault", "_MutableMapping__marker"])?;
    Ok(class.finish())
}
