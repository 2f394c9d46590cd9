//! Takes an instance of a Rust class apart for `pickle` and `copy`, without the `dlbridge` package.
//!
//! The struct is made by its constructor, from `__getnewargs__`, and then gets `__getstate__`. An
//! instance of a subclass also has attributes. Stored pickles hold [`REBUILD`] and [`BOTH`].

use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::builder::CONSTRUCTOR;
use super::inheritance::{adopt, is_ours, parameters};
use super::{Definition, into_python};
use crate::convert::type_name;
use crate::cpython::{OrError, call, call_method, class_of, loaded_module, optional_attribute};
use crate::{Obj, TypeObj, wrapper};

/// The class method that makes an instance of a subclass without calling its `__init__`. It takes
/// the constructor's arguments, and the struct's state or `None`.
const REBUILD: &std::ffi::CStr = c"_dlbridge_rebuild";
/// The first item of a state whose other two are the struct's state and the attributes.
const BOTH: &str = "dlbridge.state";
/// Where a class that may be subclassed keeps the `__setstate__` of its struct.
const SET_STATE: &str = "_dlbridge_setstate";

/// Adds what the subclasses of `class` need, once it has its members.
pub(super) fn define_for_subclasses(class: &Definition<'_>) -> Result<()> {
    class.class_method(REBUILD, |class, arguments| {
        let ([arguments, state], py) = (arguments.exactly()?, class.py());
        let object = wrapper::allocate(class.cast().or_error(py)?)?;
        let made = class.getattr(CONSTRUCTOR).and_then(|it| it.call1(arguments.cast::<PyTuple>()?));
        adopt(&object, &made.or_error(py)?)?;
        set_struct_state(&object, state)?;
        Ok(object)
    })?;
    let Some(set_state) = class.get("__setstate__")? else { return Ok(()) };
    class.set(SET_STATE, set_state)?;
    let doc = c"__setstate__($self, state, /)\n--\n\nRestores a pickled or copied instance.";
    class.method(c"__setstate__", doc, |this, arguments| {
        let ([state], py) = (arguments.exactly()?, this.py());
        let is_both = |tag: &Obj<'_>| tag.cast_exact::<PyString>().is_ok_and(|tag| tag == BOTH);
        match state.cast_exact::<PyTuple>().map(PyTupleMethods::as_slice) {
            Ok([tag, of_struct, attributes]) if is_both(tag) => {
                set_struct_state(this, of_struct)?;
                set_attributes(this, attributes).or_error(py)?;
            }
            _ => drop(call(&this.getattr(SET_STATE).or_error(py)?, &[state])?),
        }
        into_python(py, ())
    })
}

fn set_struct_state(this: &Obj<'_>, state: &Obj<'_>) -> Result<()> {
    if !state.is_none() {
        this.call_method1(SET_STATE, (state,)).or_error(this.py())?;
    }
    Ok(())
}

/// What Python pickles of an ordinary object: its `__dict__`, and its slots if it has any.
fn attributes<'py>(this: &Obj<'py>) -> Result<Obj<'py>> {
    let (py, slots) = (this.py(), PyDict::new(this.py()));
    let names =
        py.import("copyreg").and_then(|it| it.call_method1("_slotnames", (class_of(this),)));
    for name in names.and_then(|names| names.extract::<Vec<String>>()).or_error(py)? {
        if let Some(value) = optional_attribute(this, &name)? {
            slots.set_item(name, value).or_error(py)?;
        }
    }
    let dict = optional_attribute(this, "__dict__")?.unwrap_or_else(|| py.None().into_bound(py));
    if slots.is_empty() { Ok(dict) } else { tuple(py, &[&dict, &slots]) }
}

fn set_attributes(this: &Obj<'_>, state: &Obj<'_>) -> PyResult<()> {
    let (dict, slots) = match state.cast::<PyTuple>().map(PyTupleMethods::as_slice) {
        Ok([dict, slots]) => (dict, slots.cast::<PyDict>().ok()),
        _ => (state, None),
    };
    if !dict.is_none() {
        this.getattr("__dict__")?.call_method1("update", (dict,))?;
    }
    slots.into_iter().flatten().try_for_each(|(name, value)| this.setattr(name.cast()?, value))
}

fn tuple<'py>(py: Python<'py>, items: &[&Obj<'py>]) -> Result<Obj<'py>> {
    PyTuple::new(py, items).map(Bound::into_any).or_error(py)
}

/// The attribute `name` of `class`, unless it is the one that every class has.
fn defined<'py>(class: &TypeObj<'py>, name: &str) -> Result<Option<Obj<'py>>> {
    let default = optional_attribute(class.py().get_type::<PyAny>().as_any(), name)?;
    Ok(optional_attribute(class, name)?.filter(|it| default.is_none_or(|default| !it.is(default))))
}

fn refusal(class: &TypeObj<'_>, why: &str) -> Error {
    Error::type_error(format!("cannot pickle or copy a {}, {why}", type_name(class)))
}

/// The arguments from which the constructor makes the struct of `this` again.
fn constructor_arguments<'py>(this: &Obj<'py>, native: &TypeObj<'py>) -> Result<Obj<'py>> {
    let (py, class) = (this.py(), class_of(this));
    let (has_arguments, parameters) =
        (defined(&class, "__getnewargs__")?.is_some(), parameters(native)?);
    let first = parameters.and_then(|list| list.split(['(', ',', ')']).nth(1)).unwrap_or_default();
    let needs_arguments = !(first.is_empty() || first.contains(['=', '*']));
    let why = match (defined(native, "__getstate__")?, defined(native, "__setstate__")?) {
        (None, _) if !has_arguments => {
            "whose state is native; a Rust class can allow it with `__getstate__` and \
             `__setstate__`, or a `__getnewargs__` that returns its constructor's arguments"
        }
        (Some(get_state), None) => {
            // It may be there to refuse in words of its own.
            call(&get_state, &[this])?;
            "which has `__getstate__` but no `__setstate__`"
        }
        _ if parameters.is_none() => "which has no `#[new]` to make it again",
        _ if has_arguments => {
            let arguments = call_method(this, "__getnewargs__")?;
            return py.get_type::<PyTuple>().call1((arguments,)).or_error(py);
        }
        _ if needs_arguments => "whose constructor needs arguments; give it a `__getnewargs__`",
        _ => return tuple(py, &[]),
    };
    Err(refusal(&class, why))
}

/// Whether `object` is an instance of a Rust class.
pub(crate) fn is_instance(object: &Obj<'_>) -> bool {
    wrapper::open_base(&class_of(object)).is_some()
        || wrapper::object_of(object).and_then(dlbridge_core::for_python::class_of).is_some()
}

/// The `__reduce_ex__` of an instance of a Rust class.
pub(crate) fn reduce<'py>(this: &Obj<'py>) -> Result<Obj<'py>> {
    let (py, class) = (this.py(), class_of(this).to_owned());
    if defined(&class, "__reduce__")?.is_some() {
        return call_method(this, "__reduce__");
    }
    let native = wrapper::open_base(&class).unwrap_or_else(|| class.clone());
    let (arguments, none) = (constructor_arguments(this, &native)?, py.None().into_bound(py));
    let get_state = defined(&native, "__getstate__")?;
    let of_struct = get_state.as_ref().map_or(Ok(none.clone()), |get| call(get, &[this]))?;

    // A subclass with its own pair of methods knows nothing of the struct, which then goes ahead.
    let (mut ahead, mut state) = (none, of_struct);
    if !class.is(&native) {
        let replaced = |name| {
            let own = defined(&native, name)?;
            Ok::<_, Error>(defined(&class, name)?.filter(|it| own.is_none_or(|own| !it.is(own))))
        };
        let (own_get, own_set) = (replaced("__getstate__")?, replaced("__setstate__")?);
        let attributes =
            own_get.as_ref().map_or_else(|| attributes(this), |it| call(it, &[this]))?;
        if get_state.is_none() || (own_get.is_some() && own_set.is_some()) {
            ahead = std::mem::replace(&mut state, attributes);
        } else {
            state = tuple(py, &[&PyString::new(py, BOTH), &state, &attributes])?;
        }
    }
    if is_ours(&class)? {
        let [make, arguments] = call_of(&class, &arguments)?;
        return tuple(py, &[&make, &arguments, &state]);
    }
    let rebuild = class.getattr(REBUILD.to_str()?).or_error(py)?;
    tuple(py, &[&rebuild, &tuple(py, &[&arguments, &ahead])?, &state])
}

/// A callable and its arguments that call `class`. That of a loaded library cannot be imported, so
/// the package, which has loaded it, says where it is.
fn call_of<'py>(class: &TypeObj<'py>, arguments: &Obj<'py>) -> Result<[Obj<'py>; 2]> {
    let py = class.py();
    let plain = [class.clone().into_any(), arguments.clone()];
    if loaded_module(py, "dlbridge._module")?.is_none() {
        return Ok(plain);
    }
    let located = || {
        let format = super::pickling::format(py)?;
        let (library, name): (Obj<'_>, Obj<'_>) =
            format.call_method1("_locate", (class,))?.extract()?;
        if library.is_none() {
            return Ok(plain);
        }
        format.call_method1("record", ("instance", library, name, arguments))?.extract()
    };
    located().or_error(py)
}
