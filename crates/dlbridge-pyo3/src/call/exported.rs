//! Exported functions as real builtins, whose arguments go straight to their Rust types.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::{ptr, slice};

use dlbridge_core::internal::{Args, Call, Callee, Export, NamedClass, Reply, Role, Signature};
use dlbridge_core::{Function, IntoValue, Result, Value};
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyModule, PyType};
use pyo3::{Borrowed, ffi};

use crate::convert::{Frame, PySink, PySource};
use crate::cpython::arguments::Arguments;
use crate::cpython::{borrowed_slice, owned};
use crate::error::{Exception, OrError, entry};
use crate::runtime::{StrongRef, without_gil};
use crate::runtime::{init, runtime};
use crate::tensor::check_producible;
use crate::{Obj, wrapper};

/// The shared dict from each builtin to its type-erased form.
pub(crate) const REGISTRY: &str = "builtins";

/// The definition of an exported function's builtin.
pub struct Builtin {
    definition: UnsafeCell<ffi::PyMethodDef>,
    erased: extern "C" fn() -> Function,
}

// SAFETY: CPython takes the definition as a mutable pointer, but only reads it.
unsafe impl Sync for Builtin {}

pub(crate) const fn method_definition(
    [name, doc]: [*const std::ffi::c_char; 2],
    entry: ffi::PyCFunctionFastWithKeywords,
) -> ffi::PyMethodDef {
    ffi::PyMethodDef {
        ml_name: name,
        ml_meth: ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: entry },
        ml_flags: ffi::METH_FASTCALL | ffi::METH_KEYWORDS,
        ml_doc: doc,
    }
}

impl Builtin {
    /// The builtin of `E`.
    pub const fn of<E: Export>() -> Self {
        let definition = method_definition(E::SIGNATURE.summary.c_strings(), trampoline::<E>);
        Self { definition: UnsafeCell::new(definition), erased: Function::from_export::<E> }
    }

    /// Adds the function to `module`. `#[pymodule_export]` calls a method of this name.
    pub fn add_to_module(&'static self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        Ok(self.add_to(module).map_err(Exception::from)?)
    }

    fn add_to(&'static self, module: &Bound<'_, PyModule>) -> Result<()> {
        let py = module.py();
        init(py)?;
        let name = module.name().or_error(py)?;
        // SAFETY: the definition is static, and both objects are alive.
        let builtin = unsafe {
            owned(py, ffi::PyCFunction_NewEx(self.definition.get(), module.as_ptr(), name.as_ptr()))
        }?;
        register(&builtin, (self.erased)())?;
        module.add_function(builtin.cast_into().or_error(py)?).or_error(py)
    }
}

/// Records that `erased` is what native code calls when it is given `builtin`.
pub(crate) fn register(builtin: &Obj<'_>, erased: Function) -> Result<()> {
    let (py, summary) = (builtin.py(), erased.summary());
    let erased = Function::from_callee(
        BuiltinCallee { builtin: StrongRef::new(builtin.clone()), erased },
        summary,
    );
    let erased = wrapper::wrap(py, &Value::from(erased), None)?;
    runtime().get(py, REGISTRY)?.set_item(builtin, erased).or_error(py)
}

/// A builtin as a `Function`: Rust calls it without the GIL, and Python gets the builtin back.
#[repr(C)]
pub(crate) struct BuiltinCallee {
    pub builtin: StrongRef,
    erased: Function,
}

impl Callee for BuiltinCallee {
    const ROLE: Role = Role::BUILTIN;
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        self.erased.forward(args, reply)
    }
}

impl BuiltinCallee {
    pub fn of(function: &Function) -> Option<&Self> {
        // SAFETY: every copy of dlbridge gives this role to this layout alone.
        unsafe { function.callee() }
    }

    /// The type-erased form of `callable`, if any copy of dlbridge exported it.
    pub fn find(callable: &Obj<'_>) -> Result<Option<Function>> {
        if !callable.is_exact_instance_of::<PyCFunction>() {
            return Ok(None);
        }
        let py = callable.py();
        let registry = runtime().get(py, REGISTRY)?.cast_into::<PyDict>().or_error(py)?;
        let found = registry.get_item(callable).or_error(py)?;
        found.as_ref().and_then(wrapper::value_of).map(|value| value.get()).transpose()
    }
}

pub(crate) unsafe extern "C" fn trampoline<E: Export>(
    _module: *mut ffi::PyObject,
    args: *const *mut ffi::PyObject,
    positional: ffi::Py_ssize_t,
    names: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    // SAFETY: Python calls a builtin with the GIL.
    let (py, given) = (unsafe { Python::assume_attached() }, positional as usize);
    entry(py, || {
        Frame::with(py, |frame| {
            if let Some(named) = E::tensor_class() {
                frame.note_lasting_tensor_class(resolve(py, named)?);
            }
            let count = E::SIGNATURE.params.len();
            // SAFETY: these are the arguments of a vectorcall. An object is laid out as its
            // `Option` is, and those that bind directly are enough for all parameters.
            let (positional, bound) = unsafe {
                let bound = if names.is_null() && E::SIGNATURE.binds_directly(given) {
                    if count == 0 { &[] } else { slice::from_raw_parts(args.cast(), count) }
                } else {
                    &bind(E::SIGNATURE, Arguments::new(frame.py(), args, given, names), frame)?
                        [..count]
                };
                (borrowed_slice(frame.py(), args, given), bound)
            };
            let export = std::marker::PhantomData;
            let result = E::invoke(PyCall::<E> { frame, positional, bound, export })?;
            Ok(result.unbind().into_bound(py))
        })
    })
}

/// The class that `named` names. Its module is imported at the first call.
#[inline]
pub(crate) fn resolve<'py>(
    py: Python<'py>,
    named: &'static NamedClass,
) -> Result<Borrowed<'static, 'py, PyType>> {
    #[cold]
    fn find(py: Python<'_>, path: &str) -> Result<usize> {
        let (module, name) = path.rsplit_once('.').unwrap_or_default();
        let class = py.import(module).and_then(|module| module.getattr(name)).or_error(py)?;
        Ok(check_producible(&class)?.into_ptr().expose_provenance())
    }
    let class = match named.1.get() {
        Some(class) => class,
        // Found outside the cell's lock, since an import runs Python.
        None => find(py, named.0).map(|found| named.1.get_or_init(|| found))?,
    };
    // SAFETY: only `find` fills the cell, with a class whose reference is never given up.
    Ok(unsafe { Borrowed::from_ptr(py, ptr::with_exposed_provenance_mut(*class)).cast_unchecked() })
}

/// The argument for each parameter, unless it was left out.
#[inline(never)]
fn bind<'a>(
    signature: &Signature,
    arguments: Arguments<'a>,
    frame: &Frame<'a>,
) -> Result<&'a [Option<Obj<'a>>]> {
    let binding = signature.bind(arguments.positional(), arguments.name_texts())?;
    let room = frame.scratch().room::<*mut ffi::PyObject>(binding.len());
    // SAFETY: the room is fresh, fits the binding, and lasts for `'a`, as the arguments do. An
    // `Option` of an object is its address or null.
    unsafe {
        for (parameter, index) in binding.iter().enumerate() {
            let argument = index.map(|index| arguments.values[index as usize].as_ptr());
            room.add(parameter).write(argument.unwrap_or_default());
        }
        Ok(slice::from_raw_parts(room.cast(), binding.len()))
    }
}

struct PyCall<'a, E> {
    frame: &'a Frame<'a>,
    positional: &'a [Obj<'a>],
    bound: &'a [Option<Obj<'a>>],
    export: std::marker::PhantomData<E>,
}

impl<'a, E: Export> Call<'a> for PyCall<'a, E> {
    type Source = PySource<'a, 'a>;
    type Output = Obj<'a>;

    #[inline(always)]
    fn signature(&self) -> &'static Signature {
        E::SIGNATURE
    }

    #[inline(always)]
    fn source(&self, index: usize) -> Option<Self::Source> {
        Some(PySource::argument(self.bound[index].as_ref()?, self.frame))
    }

    fn surplus(&self) -> impl Iterator<Item = Self::Source> {
        let surplus = &self.positional[E::SIGNATURE.surplus(self.positional.len())];
        surplus.iter().map(|object| PySource::argument(object, self.frame))
    }

    #[inline(always)]
    fn run<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        self.frame.hand_over();
        if E::SIGNATURE.summary.hold_gil() { body() } else { without_gil(self.frame.py(), body) }
    }

    #[inline(always)]
    fn finish<R: IntoValue>(self, result: R) -> Result<Obj<'a>> {
        result.into_value(PySink::new(self.frame.py(), self.frame.tensor_class()))
    }
}
