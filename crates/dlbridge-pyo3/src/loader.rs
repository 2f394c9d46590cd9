//! A loaded library's functions as real builtins, and its classes, as an extension's would be.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;

use dlbridge_core::internal::{Entry, NamedClass, Search, Summary};
use dlbridge_core::{Error, Function, Module, Result};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Obj;
use crate::arguments::Arguments;
use crate::builtin::{method_definition, register, resolve};
use crate::classes::function::call_function;
use crate::convert::Frame;
use crate::cpython::owned;
use crate::exception::{Exception, entry};
use crate::runtime::runtime;
use crate::thread::without_gil;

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

    /// New builtins for the functions, and the classes, by name. They are never freed.
    fn members<'py>(
        &self,
        module: &Obj<'py>,
        hold_gil: bool,
    ) -> Result<Bound<'py, PyDict>, Exception> {
        let py = module.py();
        let members = PyDict::new(py);
        for (name, entry) in self.0.entries() {
            members.set_item(name, builtin(module, name, entry, hold_gil)?)?;
        }
        let module = leaked(module.extract()?)?;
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

fn leaked(text: &str) -> Result<*const c_char> {
    Ok(CString::new(text.replace('\0', "")).map_err(Error::from_std)?.into_raw())
}

fn builtin<'py>(
    module: &Obj<'py>,
    name: &str,
    entry: &'static Entry,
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
    // The receiver carries the target. As a module, it makes Python see a function, not a method.
    let carrier = Box::leak(Box::new(ffi::PyModuleDef {
        m_base: ffi::PyModuleDef_HEAD_INIT,
        m_name: c"dlbridge.library".as_ptr(),
        m_doc: ptr::null(),
        m_size: size_of::<&Target>() as _,
        m_methods: ptr::null_mut(),
        m_slots: ptr::null_mut(),
        m_traverse: None,
        m_clear: None,
        m_free: None,
    }));
    let definition = Box::leak(Box::new(method_definition(texts, trampoline)));
    // SAFETY: both definitions are never freed, and the carrier's state has room for a reference.
    let builtin = unsafe {
        let carrier = owned(py, ffi::PyModule_Create(carrier))?;
        ffi::PyModule_GetState(carrier.as_ptr()).cast::<&Target>().write(target);
        owned(py, ffi::PyCFunction_NewEx(definition, carrier.as_ptr(), module.as_ptr()))
    }?;
    register(&builtin, function.clone())?;
    Ok(builtin)
}

unsafe extern "C" fn trampoline(
    carrier: *mut ffi::PyObject,
    args: *const *mut ffi::PyObject,
    positional: ffi::Py_ssize_t,
    names: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    // SAFETY: Python calls a builtin with the GIL, the receiver that `builtin` gave it, and the
    // arguments of a vectorcall.
    let (py, target, arguments) = unsafe {
        let py = Python::assume_attached();
        let target = ffi::PyModule_GetState(carrier).cast::<&'static Target>().read();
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
