//! Python subclasses of Rust classes, and Python bases of them.
//!
//! An instance of a subclass is made in two steps, as a Python object is. `__new__` leaves it
//! empty, and `__init__` gives it the struct, so that a subclass can choose its own parameters.

use dlbridge_core::{Error, Function, Result, Value};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::builder::{CONSTRUCTOR, construct, leak_text};
use super::{Definition, into_python, wrapped};
use crate::convert::type_name;
use crate::cpython::{Arguments, OrError, call, call_method, class_of, optional_attribute};
use crate::{Obj, TypeObj, wrapper};

/// The attribute by which a class that has a Python base names the class that has its members.
pub(crate) const NATIVE: &str = "_dlbridge_native";

pub(super) fn define_construction(class: &Definition<'_>, constructor: &Obj<'_>) -> Result<()> {
    class.constructor(|native, arguments| {
        let py = native.py();
        let wanted = arguments.values().first().filter(|wanted| !wanted.is(native));
        let Some(wanted) = wanted else { return construct(native, arguments.without_first()) };
        let object = wrapper::allocate(derived_from(native, wanted)?)?;
        // Without parameters there is nothing to wait for, and `__init__` may well never be called.
        if parameters(native)? == Some("()") {
            let constructor = native.getattr(CONSTRUCTOR).or_error(py)?;
            adopt(&object, &call(&constructor, &[])?)?;
        }
        Ok(object.unbind().into_bound(py))
    })?;
    let list = parameters_of(constructor)?.and_then(|list| list.strip_prefix('(')).unwrap_or(")");
    let doc = format!("__init__($self, /{}{list}\n--\n\n", if list == ")" { "" } else { ", " });
    class.method(c"__init__", leak_text(&doc), |this, arguments| {
        if !wrapper::is_open_class(&class_of(this)) {
            if wrapper::open_instance(this).is_none() || !arguments.values().is_empty() {
                initialise(this, arguments)?;
            }
            initialise_bases(this)?;
        }
        into_python(this.py(), ())
    })
}

/// `class`, if it derives from the open class `native`.
fn derived_from<'a, 'py>(native: &Obj<'py>, class: &'a Obj<'py>) -> Result<&'a TypeObj<'py>> {
    let is_derived =
        |class: &&TypeObj<'_>| wrapper::open_base(class).is_some_and(|it| it.is(native));
    class.cast().ok().filter(is_derived).ok_or_else(|| {
        let name = native.cast().map(type_name).unwrap_or_default();
        Error::type_error(format!("{name}.__new__() takes a subclass of {name} first"))
    })
}

/// The parameter list of the constructor of `class`, if it has one.
pub(super) fn parameters(class: &Obj<'_>) -> Result<Option<&'static str>> {
    optional_attribute(class, CONSTRUCTOR)?.map_or(Ok(None), |it| parameters_of(&it))
}

fn parameters_of(constructor: &Obj<'_>) -> Result<Option<&'static str>> {
    Ok(wrapped::<Function>(constructor)?.summary().map(|it| it.signature_and_doc().0))
}

fn native_class<'py>(object: &Obj<'py>) -> Result<TypeObj<'py>> {
    wrapper::open_base(&class_of(object)).ok_or_else(|| Error::type_error("expected an instance"))
}

fn initialise<'a>(this: &Obj<'a>, arguments: Arguments<'a>) -> Result<()> {
    adopt(this, &construct(native_class(this)?.as_any(), arguments)?)
}

/// Gives `object` the struct of what a constructor has `made`.
pub(super) fn adopt(object: &Obj<'_>, made: &Obj<'_>) -> Result<()> {
    let native = native_class(object)?;
    let instance =
        wrapper::open_instance(made).filter(|_| native_class(made).is_ok_and(|it| it.is(&native)));
    let instance = instance.ok_or_else(|| {
        let (class, got) = (type_name(&native), type_name(&class_of(made)));
        Error::type_error(format!("the constructor of {class} returned {got}"))
    })?;
    wrapper::fill(object, Value::from(instance.clone()))
}

/// Calls the `__init__` that follows the Rust class's, as `super().__init__()` does.
pub(crate) fn initialise_bases(this: &Obj<'_>) -> Result<()> {
    let (py, native) = (this.py(), native_class(this)?);
    let rest = py.import("builtins").and_then(|it| it.call_method1("super", (native, this)));
    call_method(&rest.or_error(py)?, "__init__").map(drop)
}

/// What an error calls `object`, if it is an instance of a subclass that has no struct.
pub(crate) fn describe_if_empty(object: &Obj<'_>) -> Option<String> {
    let native = native_class(object).ok().filter(|_| wrapper::open_instance(object).is_none())?;
    let (class, native) = (type_name(&class_of(object)), type_name(&native));
    Some(format!("a {class} whose __init__ has not called that of {native}"))
}

/// A class of the name of `native` that derives from it, and from the class at `path`.
pub(super) fn with_base<'py>(native: &TypeObj<'py>, path: &str) -> Result<TypeObj<'py>> {
    let py = native.py();
    let make = || {
        let (module, name) = path.rsplit_once('.').unwrap_or_default();
        let bases = PyTuple::new(py, [native.as_any(), &py.import(module)?.getattr(name)?])?;
        let (name, namespace) = (native.name()?, PyDict::new(py));
        for key in ["__module__", "__doc__"] {
            namespace.set_item(key, native.getattr(key)?)?;
        }
        namespace.set_item(NATIVE, native)?;
        let prepared = py.import("types")?.call_method1("prepare_class", (&name, &bases))?;
        prepared.get_item(0)?.call1((name, bases, namespace))?.cast_into().map_err(PyErr::from)
    };
    make().or_error(py)
}

/// Whether dlbridge made `class`, so that calling it runs no user's Python code but its base's.
pub(super) fn is_ours(class: &TypeObj<'_>) -> Result<bool> {
    let own_attributes = class.getattr("__dict__").or_error(class.py())?;
    let is_native = wrapper::is_wrapper_class(class) || wrapper::is_open_class(class);
    Ok(is_native || own_attributes.contains(NATIVE).or_error(class.py())?)
}
