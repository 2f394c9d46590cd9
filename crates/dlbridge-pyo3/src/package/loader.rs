//! A loaded library's functions as real builtins, and its classes, as an extension's would be.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::sync::OnceLock;

use dlbridge_core::internal::{LoadedFunction, NamedClass, Search, Summary};
use dlbridge_core::{Error, Function, Module, Result};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule};
use pyo3::{Borrowed, ffi};

use crate::Obj;
use crate::call::exported::{method_definition, register, resolve};
use crate::classes::function::call_function;
use crate::convert::Frame;
use crate::cpython::arguments::Arguments;
use crate::cpython::owned;
use crate::error::{Exception, OrError, entry};
use crate::runtime::runtime;
use crate::runtime::without_gil;

/// A library that is in the process.
#[pyclass(frozen, module = "dlbridge._native")]
pub(crate) struct Library(Module);

#[pymethods]
impl Library {
    #[new]
    fn load(
        py: Python<'_>,
        path: PathBuf,
        libtvm_ffi: Option<PathBuf>,
        sites: Vec<PathBuf>,
    ) -> Result<Self, Exception> {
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
        let module = leaked(module.name()?.to_str()?)?;
        for info in self.0.class_infos() {
            // SAFETY: the thread is attached, and the entry returns a new reference or raises.
            let class = unsafe { owned(py, (runtime().instance_class)(info, module)) }?;
            members.set_item(info.name(), class)?;
        }
        Ok(members)
    }
}

/// What one builtin calls.
struct Target {
    function: &'static Function,
    hold_gil: bool,
    tensor_class: Option<NamedClass>,
}

/// The `__self__` of a builtin, which stands for its module.
///
/// Python pickles a builtin as an attribute of its receiver, unless that is a real module; then it
/// goes by the module's name, which cannot be imported here.
#[pyclass(frozen, module = "dlbridge", name = "Module")]
struct Receiver {
    target: &'static Target,
    module: Py<PyModule>,
}

#[pymethods]
impl Receiver {
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        self.module.bind(py).call_method0("__reduce__")
    }
}

fn leaked(text: &str) -> Result<*const c_char> {
    Ok(CString::new(text.replace('\0', "")).map_err(Error::from_std)?.into_raw())
}

fn builtin<'py>(
    module: &Bound<'py, PyModule>,
    name: &str,
    entry: &'static LoadedFunction,
    hold_gil: bool,
) -> Result<Obj<'py>> {
    let (py, function) = (module.py(), &entry.function);
    let texts = match function.summary() {
        Some(summary) => summary.c_strings(),
        None => [leaked(name)?, leaked(&format!("{name}(*args)\n--\n\n{}", entry.doc))?],
    };
    let target: &'static Target = Box::leak(Box::new(Target {
        function,
        hold_gil: function.summary().map_or(hold_gil, Summary::hold_gil),
        tensor_class: entry.tensor_class.map(|path| NamedClass(path, OnceLock::new())),
    }));
    let receiver =
        Bound::new(py, Receiver { target, module: module.clone().unbind() }).or_error(py)?;
    let module = module.name().or_error(py)?;
    let definition = Box::leak(Box::new(method_definition(texts, trampoline)));
    // SAFETY: the definition is never freed, and both objects are alive.
    let builtin = unsafe {
        owned(py, ffi::PyCFunction_NewEx(definition, receiver.as_ptr(), module.as_ptr()))
    }?;
    register(&builtin, function.clone())?;
    Ok(builtin)
}

unsafe extern "C" fn trampoline(
    receiver: *mut ffi::PyObject,
    args: *const *mut ffi::PyObject,
    positional: ffi::Py_ssize_t,
    names: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    // SAFETY: Python calls a builtin with the GIL, the receiver that `builtin` gave it, and the
    // arguments of a vectorcall.
    let (py, target, arguments) = unsafe {
        let py = Python::assume_attached();
        let target = Borrowed::from_ptr(py, receiver).cast_unchecked::<Receiver>().get().target;
        (py, target, Arguments::new(py, args, positional as usize, names))
    };
    entry(py, || {
        Frame::with(py, |frame| {
            if let Some(named) = &target.tensor_class {
                frame.note_tensor_class(Some(resolve(py, named)?));
            }
            call_function(py, frame, target.function, arguments, target.hold_gil)
        })
    })
}
