//! A loaded library's functions as real builtins, and its classes, as an extension's would be.

use std::path::PathBuf;

use dlbridge_core::for_python::{LoadedFunction, Search, memory};
use dlbridge_core::{Function, Module, Result};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule, PyType};

use crate::Obj;
use crate::call::{Options, call_function, register_builtin};
use crate::classes::builder::leak_text;
use crate::classes::exception;
use crate::convert::read_object;
use crate::cpython::entry::Handler;
use crate::cpython::{Arguments, FunctionDefinition, OrError};
use crate::error::Exception;
use crate::runtime::{runtime, without_gil};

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
    ) -> Result<Bound<'py, PyDict>, Exception> {
        let py = module.py();
        let members = PyDict::new(py);
        for (name, entry) in self.0.entries() {
            members.set_item(name, builtin(module, name, entry, hold_gil)?)?;
        }
        for info in self.0.class_infos() {
            members.set_item(info.name(), runtime().instance_class(info, module)?)?;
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

fn builtin<'py>(
    module: &Bound<'py, PyModule>,
    name: &str,
    loaded: &'static LoadedFunction,
    hold_gil: bool,
) -> Result<Obj<'py>> {
    let (py, function, summary) = (module.py(), &loaded.function, loaded.function.summary());
    let texts = match summary {
        Some(summary) => summary.c_strings(),
        None => [leak_text(name), leak_text(&format!("{name}(*args)\n--\n\n{}", loaded.doc))],
    };
    let hold_gil = summary.map_or(hold_gil, |summary| summary.hold_gil());
    let stated = summary.as_ref().map(Options::of).unwrap_or_default();
    let options = Options { hold_gil, tensor_class: loaded.tensor_class, ..stated };
    let receiver = Bound::new(py, Receiver { function, options, module: module.clone().unbind() })
        .or_error(py)?;
    let definition = Box::leak(Box::new(FunctionDefinition::new::<Receiver>(texts)));
    let builtin = definition.bind(&receiver, Some(module.name().or_error(py)?.as_any()))?;
    register_builtin(&builtin, function.clone())?;
    Ok(builtin)
}
