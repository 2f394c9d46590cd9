//! Builds the Python class of a native class, be it a Rust struct or a class of another library.

use std::ffi::{CStr, CString};

use dlbridge_core::for_macros::MemberKind;
use dlbridge_core::for_python::Unpacked;
use dlbridge_core::{Function, Result};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::{Definition, as_class, classes, inheritance, state};
use crate::call::CallWrapper;
use crate::cpython::entry::Handler;
use crate::cpython::{Arguments, OrError, forward};
use crate::wrapper::Behaviour;
use crate::{Obj, TypeObj, wrapper};

/// The attribute in which a class keeps its constructor.
pub(super) const CONSTRUCTOR: &str = "_dlbridge_new";

/// What a class is built from.
pub(super) struct Blueprint<'py> {
    /// The module, a dot and the class's own name.
    pub path: String,
    pub doc: &'static str,
    /// `None` stands for `dlbridge.Object`.
    pub base: Option<TypeObj<'py>>,
    /// The dotted path of a Python class that it derives from as well.
    pub python_base: Option<String>,
    pub behaviour: Behaviour,
    pub members: Vec<(MemberKind, &'static str, Function)>,
}

/// The class that is known by `key`, which is built from `describe` when it is first needed.
pub(super) fn known_or_built<'py>(
    py: Python<'py>,
    key: impl IntoPyObject<'py> + Copy,
    describe: impl FnOnce() -> Result<Blueprint<'py>>,
) -> Result<TypeObj<'py>> {
    let known = classes(py)?.instances.bind(py).cast::<PyDict>().or_error(py)?;
    let class = match known.get_item(key).or_error(py)? {
        Some(class) => class,
        None => known.call_method1("setdefault", (key, build(py, describe()?)?)).or_error(py)?,
    };
    class.cast_into().or_error(py)
}

/// Leaks `text` as a C string, for a class or a builtin, neither of which is ever freed.
pub(crate) fn leak_text(text: &str) -> &'static CStr {
    Box::leak(CString::new(text.replace('\0', "")).unwrap_or_default().into_boxed_c_str())
}

fn build<'py>(py: Python<'py>, blueprint: Blueprint<'py>) -> Result<TypeObj<'py>> {
    let Blueprint { path, doc, base, python_base, behaviour, members } = blueprint;
    let classes = classes(py)?;
    let base = base.map_or_else(|| as_class(py, &classes.object), Ok)?;
    let class = Definition::new(&base, leak_text(&path), leak_text(doc), behaviour)?;

    let method_class = as_class(py, &classes.method)?;
    let wrap =
        |(kind, name, function)| Ok((kind, name, wrapper::wrap_method(&method_class, function)?));
    let members = members.into_iter().map(wrap).collect::<Result<Vec<_>>>()?;
    let of_kind = |wanted| {
        members
            .iter()
            .filter(move |(kind, ..)| *kind == wanted)
            .map(|(_, name, method)| (*name, method))
    };
    let builtin = |name, arguments: &[&Obj<'py>]| {
        let call = || py.import("builtins")?.call_method1(name, PyTuple::new(py, arguments)?);
        call().or_error(py)
    };

    if matches!(behaviour, Behaviour::Open { .. }) {
        // `dlbridge.Object` may be that of revision 0, which does not know these instances.
        class.set("__hash__", py.get_type::<PyAny>().getattr("__hash__").or_error(py)?)?;
        class.method(c"__reduce_ex__", c"", |this, _| state::reduce(this))?;
    }
    // Equal instances must hash alike, so a class with its own `__eq__` needs its own `__hash__`.
    if of_kind(MemberKind::METHOD).any(|(name, _)| name == "__eq__") {
        class.set("__hash__", py.None())?;
    }
    // Properties come first, since a C++ method hides a field of the same name.
    for (name, getter) in of_kind(MemberKind::GETTER) {
        let setter = of_kind(MemberKind::SETTER).find(|setter| setter.0 == name);
        let accessors: Vec<_> = [getter].into_iter().chain(setter.map(|setter| setter.1)).collect();
        class.set(name, builtin("property", &accessors)?)?;
    }
    for (name, method) in of_kind(MemberKind::METHOD) {
        class.set(name, method)?;
    }
    for (name, method) in of_kind(MemberKind::STATIC) {
        class.set(name, builtin("staticmethod", &[method])?)?;
    }
    let allows_subclasses = matches!(behaviour, Behaviour::Open { is_base: true, .. });
    for (_, constructor) in of_kind(MemberKind::CONSTRUCTOR) {
        class.set(CONSTRUCTOR, constructor)?;
        if allows_subclasses {
            inheritance::define_construction(&class, constructor)?;
            state::define_for_subclasses(&class)?;
        } else {
            class.constructor(|class, arguments| construct(class, arguments.without_first()))?;
        }
    }
    let class = class.finish();
    python_base.map_or(Ok(class.clone()), |path| inheritance::with_base(&class, &path))
}

/// Calls the native constructor of `class`.
pub(super) fn construct<'a>(class: &Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    let constructor = class.getattr(pyo3::intern!(class.py(), CONSTRUCTOR)).or_error(class.py())?;
    // The loader may have given that of a library another handler.
    if is_of_library(&constructor) {
        return forward(&constructor, arguments);
    }
    Ok(CallWrapper::call(&constructor, arguments)?.unbind().into_bound(class.py()))
}

#[inline]
fn is_of_library(method: &Obj<'_>) -> bool {
    let Some(Unpacked::Function(function)) = wrapper::value_of(method).map(|it| it.unpack()) else {
        return false;
    };
    function.summary().is_some_and(|summary| summary.lent_entry().is_some())
}
