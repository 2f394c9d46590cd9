//! `dlbridge.Array` and `dlbridge.List`. An element is converted only when it is read.

use dlbridge_core::for_python::Unpacked;
use dlbridge_core::{Error, List, Result, Value};
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice, PyTuple};

use super::{
    Definition, comparison, discard, element_into_python, into_python, read_object, wrapped,
};
use crate::cpython::OrError;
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
        Err(error) if error.kind() == "OverflowError" => return Err(out_of_range()),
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
        Ok(PyList::new(py, elements.collect::<Result<Vec<_>>>()?).or_error(py)?.into_any())
    })?;
    class.method(c"__eq__", c"", |this, arguments| {
        let ([other], py) = (arguments.exactly()?, this.py());
        let is_sequence = other.is_instance_of::<PyList>()
            || other.is_instance_of::<PyTuple>()
            || length(other).is_some();
        let equal = || {
            Ok::<_, Error>(
                this.is(other) || builtin_list(this)?.eq(builtin_list(other)?).or_error(py)?,
            )
        };
        comparison(py, is_sequence.then(equal).transpose()?)
    })?;
    class.method(c"__repr__", c"", |this, _| {
        let py = this.py();
        into_python(
            py,
            format!(
                "dlbridge.{}({})",
                this.get_type().name().or_error(py)?,
                builtin_list(this)?.repr().or_error(py)?
            ),
        )
    })?;
    class.mix_in("Sequence", &["__iter__", "__contains__", "__reversed__", "index", "count"])
}

pub(super) fn define_array<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"An immutable sequence that native code holds. It equals a list or tuple of the same elements.";
    let class = Definition::new(base, c"dlbridge.Array", doc, Behaviour::None)?;
    define_common(&class)?;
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
    slice: &Obj<'_>,
    replacement: Option<&Obj<'_>>,
) -> Result<Obj<'py>> {
    let (py, list) = (this.py(), wrapped::<List>(this)?);
    // The replacement is read before the list, since iterating can run Python that changes the
    // list.
    let replacement = replacement.map(elements_of).transpose()?;
    let mut values = list.to_vec();
    let order = PyList::new(py, 0..values.len()).or_error(py)?.into_any();
    match replacement {
        Some(replacement) => {
            let kept = values.len();
            values.extend(replacement);
            order.set_item(slice, PyList::new(py, kept..values.len()).or_error(py)?)
        }
        None => order.del_item(slice),
    }
    .or_error(py)?;
    list.assign(
        order.extract::<Vec<usize>>().or_error(py)?.into_iter().map(|index| &values[index]),
    )?;
    discard(py, values)
}

pub(super) fn define_list<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"List(iterable=(), /)\n--\n\nA mutable sequence that Python and native code share.";
    let class = Definition::new(base, c"dlbridge.List", doc, Behaviour::None)?;
    define_common(&class)?;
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
        if index.is_instance_of::<PySlice>() {
            return edit_slice(this, index, Some(value));
        }
        let index = position(this, index)?.ok_or_else(out_of_range)?;
        discard(
            this.py(),
            [wrapped::<List>(this)?.set(index, read_object::<Value>(value, "the element")?)?],
        )
    })?;
    class.method(c"__delitem__", c"", |this, arguments| {
        let [index] = arguments.exactly()?;
        if index.is_instance_of::<PySlice>() {
            return edit_slice(this, index, None);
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
            into_python(this.py(), list.assign(list.to_vec().into_iter().rev()))
        },
    )?;
    class.mix_in("MutableSequence", &["extend", "remove", "__iadd__"])?;
    Ok(class.finish())
}
