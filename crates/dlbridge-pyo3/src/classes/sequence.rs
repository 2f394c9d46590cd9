//! `dlbridge.Array` and `dlbridge.List`. An element is converted only when it is read.

use dlbridge_core::for_python::{Unpacked, memory};
use dlbridge_core::{Error, List, Result, Value};
use pyo3::exceptions::PyOverflowError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice, PyTuple};

use super::{
    Definition, comparison, discard, element_into_python, into_python, read_object, wrapped,
};
use crate::cpython::{OrError, new_list};
use crate::error::is_builtin;
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj};

fn length(object: &Obj<'_>) -> Option<usize> {
    match wrapper::value_of(object)?.unpack() {
        Unpacked::Array(array) => Some(array.len()),
        Unpacked::List(list) => Some(list.len()),
        _ => None,
    }
}

fn out_of_range() -> Error {
    Error::new("IndexError", "index out of range")
}

fn element<'py>(this: &Obj<'py>, index: usize) -> Result<Obj<'py>> {
    let value = match wrapper::value_of(this).map(|value| value.unpack()) {
        Some(Unpacked::Array(array)) => array.get(index).cloned(),
        _ => wrapped::<List>(this)?.get(index)?,
    };
    element_into_python(this, value.ok_or_else(out_of_range)?)
}

/// The position that `index` means, which counts from the end if it is negative.
fn position(this: &Obj<'_>, index: &Obj<'_>) -> Result<Option<usize>> {
    let index = match index.extract::<isize>().or_error(this.py()) {
        Err(error) if is_builtin::<PyOverflowError>(this.py(), &error, "OverflowError") => {
            return Err(out_of_range());
        }
        index => index?,
    };
    Ok(index.try_into().ok().or_else(|| length(this)?.checked_add_signed(index)))
}

fn builtin_list<'py>(iterable: &Obj<'py>) -> Result<Obj<'py>> {
    iterable.py().get_type::<PyList>().call1((iterable,)).or_error(iterable.py())
}

fn elements_of(iterable: &Obj<'_>) -> Result<Vec<Value>> {
    read_object(&builtin_list(iterable)?, "the iterable")
}

fn define_common(class: &Definition<'_>) -> Result<()> {
    class.method(c"__len__", c"", |this, _| into_python(this.py(), length(this)))?;
    class.method(c"__getitem__", c"", |this, arguments| {
        let ([index], py) = (arguments.exactly()?, this.py());
        let Ok(slice) = index.cast::<PySlice>() else {
            return element(this, position(this, index)?.ok_or_else(out_of_range)?);
        };
        let range = slice.indices(length(this).unwrap_or(0) as isize).or_error(py)?;
        let elements = (0..range.slicelength as isize)
            .map(|count| element(this, (range.start + count * range.step) as usize));
        new_list(py, memory::collect(elements)?)
    })?;
    class.method(c"__eq__", c"", |this, arguments| {
        let ([other], py) = (arguments.exactly()?, this.py());
        let is_sequence = other.is_instance_of::<PyList>()
            || other.is_instance_of::<PyTuple>()
            || length(other).is_some();
        let equal = || {
            // Unequal lengths decide without converting anything, as in `while queue != []`.
            if length(this) != Some(other.len().or_error(py)?) {
                return Ok(false);
            }
            Ok::<_, Error>(
                this.is(other) || builtin_list(this)?.eq(builtin_list(other)?).or_error(py)?,
            )
        };
        comparison(py, is_sequence.then(equal).transpose()?)
    })?;
    class.method(c"__repr__", c"", |this, _| {
        let py = this.py();
        let parts = (this.get_type().name().or_error(py)?, builtin_list(this)?);
        intern!(py, "dlbridge.%s(%r)").rem(parts).or_error(py)
    })?;
    class.mix_in("Sequence", &["__iter__", "__contains__", "__reversed__", "index", "count"])
}

pub(super) fn define_array<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"An immutable sequence that native code holds. It equals a list or tuple of the same elements.";
    let class = Definition::new(base, c"dlbridge.Array", doc, Behaviour::None)?;
    define_common(&class)?;
    super::copying::define_for_immutable(&class)?;
    class.method(c"__hash__", c"", |this, _| {
        let py = this.py();
        into_python(
            py,
            py.get_type::<PyTuple>().call1((this,)).and_then(|tuple| tuple.hash()).or_error(py)?,
        )
    })?;
    Ok(class.finish())
}

/// Changes a slice the way a builtin list does, without converting the elements that stay.
fn edit_slice<'py>(
    this: &Obj<'py>,
    slice: &Bound<'_, PySlice>,
    replacement: Option<&Obj<'_>>,
) -> Result<Obj<'py>> {
    let (py, list) = (this.py(), wrapped::<List>(this)?);
    // The replacement is read before the list, since iterating can run Python that changes the
    // list.
    let replacement = replacement.map(elements_of).transpose()?;
    let range = slice.indices(list.len() as isize).or_error(py)?;
    let (start, count) = (range.start as usize, range.slicelength);
    if range.step == 1 {
        let old = list.splice(start..start + count, replacement.unwrap_or_default())?;
        return discard(py, [old.into()]);
    }
    if let Some(given) = replacement.as_ref().map(Vec::len).filter(|&given| given != count) {
        return Err(Error::value_error(format!(
            "attempt to assign sequence of size {given} to extended slice of size {count}"
        )));
    }
    let old = list.try_to_vec()?;
    let edited = old.iter().enumerate().filter_map(|(index, value)| {
        let distance = index as isize - range.start;
        let place = usize::try_from(distance / range.step).ok();
        match place.filter(|&place| distance % range.step == 0 && place < count) {
            Some(place) => replacement.as_ref().map(|replacement| &replacement[place]),
            None => Some(value),
        }
    });
    list.assign(edited)?;
    discard(py, old)
}

pub(super) fn define_list<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"List(iterable=(), /)\n--\n\nA mutable sequence that Python and native code share.";
    let class = Definition::new(base, c"dlbridge.List", doc, Behaviour::None)?;
    define_common(&class)?;
    super::copying::define_for_mutable(&class)?;
    class.set("__hash__", base.py().None())?;
    class.constructor(|class, arguments| {
        let list = List::new();
        if arguments.values().len() > 1 {
            let [iterable] = arguments.without_first().exactly()?;
            list.assign(elements_of(iterable)?)?;
        }
        into_python(class.py(), list)
    })?;
    class.method(c"__setitem__", c"", |this, arguments| {
        let [index, value] = arguments.exactly()?;
        if let Ok(slice) = index.cast() {
            return edit_slice(this, slice, Some(value));
        }
        let index = position(this, index)?.ok_or_else(out_of_range)?;
        discard(
            this.py(),
            [wrapped::<List>(this)?.set(index, read_object::<Value>(value, "the element")?)?],
        )
    })?;
    class.method(c"__delitem__", c"", |this, arguments| {
        let [index] = arguments.exactly()?;
        if let Ok(slice) = index.cast() {
            return edit_slice(this, slice, None);
        }
        let index = position(this, index)?.ok_or_else(out_of_range)?;
        discard(this.py(), [wrapped::<List>(this)?.remove(index)?])
    })?;
    class.method(
        c"insert",
        c"insert($self, index, value, /)\n--\n\nPuts value before index.",
        |this, arguments| {
            let [index, value] = arguments.exactly()?;
            into_python(
                this.py(),
                wrapped::<List>(this)?.insert(
                    position(this, index)?.unwrap_or(0),
                    read_object::<Value>(value, "the element")?,
                ),
            )
        },
    )?;
    class.method(
        c"append",
        c"append($self, value, /)\n--\n\nPuts value at the end.",
        |this, arguments| {
            let [value] = arguments.exactly()?;
            into_python(
                this.py(),
                wrapped::<List>(this)?.push(read_object::<Value>(value, "the element")?),
            )
        },
    )?;
    class.method(
        c"pop",
        c"pop($self, index=-1, /)\n--\n\nRemoves an element and returns it.",
        |this, arguments| {
            let list = wrapped::<List>(this)?;
            if arguments.values().is_empty() {
                return element_into_python(this, list.pop().ok_or_else(out_of_range)?);
            }
            let [index] = arguments.exactly()?;
            element_into_python(
                this,
                list.remove(position(this, index)?.ok_or_else(out_of_range)?)?,
            )
        },
    )?;
    // `MutableSequence`'s own `clear` and `reverse` would convert every element.
    class.method(
        c"clear",
        c"clear($self, /)\n--\n\nRemoves every element.",
        |this, arguments| {
            let ([], py) = (arguments.exactly()?, this.py());
            edit_slice(this, &PySlice::full(py), None)
        },
    )?;
    class.method(
        c"reverse",
        c"reverse($self, /)\n--\n\nReverses in place.",
        |this, arguments| {
            let ([], list) = (arguments.exactly()?, wrapped::<List>(this)?);
            into_python(this.py(), list.assign(list.try_to_vec()?.into_iter().rev()))
        },
    )?;
    class.mix_in("MutableSequence", &["extend", "remove", "__iadd__"])?;
    Ok(class.finish())
}
