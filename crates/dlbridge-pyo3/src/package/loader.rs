//! A loaded library's functions as real builtins, and its classes, as an extension's would be.

use std::path::PathBuf;

use dlbridge_core::for_python::{LoadedFunction, Search, memory};
use dlbridge_core::{Function, Module, Result};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyModule, PyType};

use super::with_builtins::wrap_callable;
use crate::call::{CallWithBuiltins, Options, call_function, call_lent, register_builtin};
use crate::classes::builder::leak_text;
use crate::classes::exception;
use crate::classes::inheritance::NATIVE;
use crate::convert::{WrapCallback, read_object};
use crate::cpython::entry::Handler;
use crate::cpython::{Arguments, FunctionDefinition, OrError, optional_attribute};
use crate::error::Exception;
use crate::runtime::{runtime, without_gil};
use crate::{Obj, wrapper};

/// A library that is in the process.
#[pyclass(frozen, module = "dlbridge._native")]
pub(crate) struct Library(Module);

#[pymethods]
impl Library {
    #[new]
    fn load(
        py: Python<'_>,
        path: &Obj<'_>,
        libtvm_ffi: Option<PathBuf>,
        sites: Vec<PathBuf>,
    ) -> Result<Self, Exception> {
        let path: PathBuf = read_object(path, "load_module(): argument 'path'")?;
        // The loader copies the path several times, to resolve it and to quote it.
        memory::make_room_for::<[u8; 8]>(path.as_os_str().len())?;
        let search = Search { stated: libtvm_ffi, sites: Some(sites) };
        Ok(Self(without_gil(py, || Module::load_with(&path, &search))?))
    }

    /// The path by which it was first loaded, which identifies it.
    #[getter]
    fn path(&self) -> &std::ffi::OsStr {
        self.0.path().as_os_str()
    }

    /// The JSON in which a function that is not ours describes its types, or nothing.
    fn metadata(&self, name: &str) -> &'static str {
        self.0.entries().get(name).map_or("", |entry| &entry.metadata)
    }

    /// New builtins for the functions, and the classes, by name. They are never freed.
    fn members<'py>(
        &self,
        module: &Bound<'py, PyModule>,
        hold_gil: bool,
        builtins: bool,
    ) -> Result<Bound<'py, PyDict>, Exception> {
        let py = module.py();
        let members = PyDict::new(py);
        let asked = Options { hold_gil, builtins, ..Options::default() };
        for (name, entry) in self.0.entries() {
            members.set_item(name, builtin(module, name, entry, asked)?)?;
        }
        for info in self.0.class_infos() {
            let class = runtime().instance_class(info, module)?;
            if builtins {
                give_builtins(&class)?;
            }
            members.set_item(info.name(), class)?;
        }
        Ok(members)
    }

    /// The exception classes, by name. Those that are made now are instances of `metaclass`.
    fn exceptions<'py>(
        &self,
        module: &Bound<'py, PyModule>,
        metaclass: &Bound<'py, PyType>,
    ) -> Result<Bound<'py, PyDict>, Exception> {
        let classes = PyDict::new(module.py());
        for info in self.0.exception_infos().iter().flat_map(|info| info.lineage()) {
            classes.set_item(info.name(), exception::class_for(info, module, metaclass)?)?;
        }
        Ok(classes)
    }
}

/// Has the members of `class` take and return values as an extension's do.
///
/// A struct has one class in the process, which an earlier load may have made, so they are changed
/// in place.
fn give_builtins(class: &Obj<'_>) -> Result<()> {
    let (py, native) = (class.py(), optional_attribute(class, NATIVE)?);
    let attributes = native.as_ref().unwrap_or(class).getattr("__dict__");
    for member in attributes.and_then(|all| all.cast::<PyMapping>()?.values()).or_error(py)? {
        wrapper::redirect_method::<CallWithBuiltins>(&member)?;
        // A property or a static method holds the methods.
        for name in ["fget", "fset", "__func__"] {
            if let Some(method) = optional_attribute(&member, name)? {
                wrapper::redirect_method::<CallWithBuiltins>(&method)?;
            }
        }
    }
    Ok(())
}

/// The `__self__` of a builtin, which stands for its module.
///
/// Python pickles a builtin as an attribute of its receiver, unless that is a real module; then it
/// goes by the module's name, which cannot be imported here.
#[pyclass(frozen, module = "dlbridge", name = "Module")]
struct Receiver {
    function: &'static Function,
    options: Options,
    module: Py<PyModule>,
}

#[pymethods]
impl Receiver {
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        self.module.bind(py).call_method0("__reduce__")
    }
}

impl Handler for Receiver {
    type Receiver = Self;

    #[inline(always)]
    fn call<'a>(this: &'a Bound<'a, Self>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
        call_function(this.get().function, this.get().options, arguments)
    }
}

/// The commonest case of a [`Receiver`]. Alone in its handler, it keeps a call's state in registers.
enum Lending {}

impl Handler for Lending {
    type Receiver = Receiver;

    #[inline(always)]
    fn call<'a>(this: &'a Bound<'a, Receiver>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
        let Options { hold_gil, hold_gil_below, tensor_class, lent_entry, .. } = this.get().options;
        let entry = lent_entry.expect("only a function with this entry gets this handler");
        call_lent(
            entry,
            Options { hold_gil, hold_gil_below, tensor_class, ..Options::default() },
            arguments,
        )
    }
}

fn builtin<'py>(
    module: &Bound<'py, PyModule>,
    name: &str,
    loaded: &'static LoadedFunction,
    asked: Options,
) -> Result<Obj<'py>> {
    let (py, function, summary) = (module.py(), &loaded.function, loaded.function.summary());
    let texts = match summary {
        Some(summary) => summary.c_strings(),
        None => [leak_text(name), leak_text(&format!("{name}(*args)\n--\n\n{}", loaded.doc))],
    };
    // A Rust function decides about the GIL, and by its types about its callbacks' arguments.
    let wrap_callback = asked.builtins.then_some(wrap_callable as WrapCallback);
    let stated = summary.as_ref().map_or(Options { wrap_callback, ..asked }, Options::of);
    let options = Options { builtins: asked.builtins, tensor_class: loaded.tensor_class, ..stated };
    let receiver = Bound::new(py, Receiver { function, options, module: module.clone().unbind() })
        .or_error(py)?;
    let definition = match options.builtins && options.lent_entry.is_some() && !options.is_async {
        true => FunctionDefinition::new::<Lending>(texts),
        false => FunctionDefinition::new::<Receiver>(texts),
    };
    let definition = Box::leak(Box::new(definition));
    let builtin = definition.bind(&receiver, Some(module.name().or_error(py)?.as_any()))?;
    register_builtin(&builtin, function.clone())?;
    Ok(builtin)
}
