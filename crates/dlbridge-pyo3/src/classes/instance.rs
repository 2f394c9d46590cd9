//! The Python classes of Rust structs, each built when it is first needed.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};

use dlbridge_core::internal::{ClassInfo, Member, MemberKind};
use dlbridge_core::{Class, Function, Result};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule};

use super::{Definition, as_class, classes, function};
use crate::cpython::arguments::Arguments;
use crate::cpython::owned;
use crate::error::{Exception, OrError, entry};
use crate::runtime::{init, runtime};
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj};

/// The attribute in which a class keeps its constructor.
const CONSTRUCTOR: &str = "_dlbridge_new";

/// A Rust class, to be added to a module.
pub struct ModuleClass(fn() -> &'static ClassInfo);

impl ModuleClass {
    /// The class of `T`.
    pub const fn of<T: Class>() -> Self {
        Self(T::info)
    }

    /// Adds the class to `module`. `#[pymodule_export]` calls a method of this name.
    pub fn add_to_module(&self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        let (py, info) = (module.py(), self.0());
        let name = CString::new(module.name()?.to_str()?)?;
        // SAFETY: the thread is attached, and the entry returns a new reference or raises.
        let class = init(py)
            .and_then(|()| unsafe { owned(py, (runtime().instance_class)(info, name.as_ptr())) });
        module.add(info.name(), class.map_err(Exception::from)?)
    }
}

/// # Safety
/// The thread must be attached, and `module` must be a C string.
pub(crate) unsafe extern "C" fn class_entry(
    info: &'static ClassInfo,
    module: *const c_char,
) -> *mut ffi::PyObject {
    // SAFETY: the caller's promise.
    let (py, module) = unsafe { (Python::assume_attached(), CStr::from_ptr(module)) };
    entry(py, || Ok(class_for(py, info, module.to_str()?)?.into_any()))
}

/// The class that `info` describes. If it is new, it says that it lives in `module`.
pub(super) fn class_for<'py>(
    py: Python<'py>,
    info: &'static ClassInfo,
    module: &str,
) -> Result<TypeObj<'py>> {
    let known = classes(py)?.instances.bind(py).cast::<PyDict>().or_error(py)?;
    let key = std::ptr::from_ref(info).addr();
    let class = match known.get_item(key).or_error(py)? {
        Some(class) => class,
        None => known.call_method1("setdefault", (key, define(py, info, module)?)).or_error(py)?,
    };
    class.cast_into().or_error(py)
}

fn define<'py>(py: Python<'py>, info: &ClassInfo, module: &str) -> Result<TypeObj<'py>> {
    let classes = classes(py)?;
    let c_string = |text: String| CString::new(text).map_err(dlbridge_core::Error::from_std);
    let name = Box::leak(c_string(format!("{module}.{}", info.name()))?.into_boxed_c_str());
    let class = Definition::new(
        &as_class(py, &classes.object)?,
        name,
        &c_string(info.doc().into())?,
        Behaviour::None,
    )?;

    let short_name = |function: &Function| {
        function.summary().and_then(|it| it.name().rsplit('.').next()).unwrap_or_default()
    };
    let method =
        |function: Function| wrapper::wrap_method(&as_class(py, &classes.method)?, function);
    let functions = |kind| {
        info.members()
            .iter()
            .filter(move |member| member.kind == kind)
            .map(|member: &Member| (member.function)())
    };
    let builtin = |name, arguments: &[Obj<'py>]| {
        py.import("builtins")
            .and_then(|builtins| {
                builtins.call_method1(name, pyo3::types::PyTuple::new(py, arguments)?)
            })
            .or_error(py)
    };
    // Equal instances must hash alike, so a class with its own `__eq__` needs its own `__hash__`.
    if functions(MemberKind::METHOD).any(|function| short_name(&function) == "__eq__") {
        class.set("__hash__", py.None())?;
    }
    for function in functions(MemberKind::METHOD) {
        class.set(short_name(&function), method(function)?)?;
    }
    for function in functions(MemberKind::STATIC) {
        class.set(short_name(&function), builtin("staticmethod", &[method(function)?])?)?;
    }
    for getter in functions(MemberKind::GETTER) {
        let name = short_name(&getter);
        let setter = functions(MemberKind::SETTER).find(|setter| short_name(setter) == name);
        let accessors =
            [getter].into_iter().chain(setter).map(method).collect::<Result<Vec<_>>>()?;
        class.set(name, builtin("property", &accessors)?)?;
    }
    for function in functions(MemberKind::CONSTRUCTOR) {
        class.set(CONSTRUCTOR, method(function)?)?;
        class.constructor(construct)?;
    }
    Ok(class.finish())
}

fn construct<'a>(class: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    function::call(&class.getattr(CONSTRUCTOR).or_error(class.py())?, arguments.without_first())
}
