//! Builds wrapper classes from safe Rust functions.
//!
//! `#[pyclass]` will not do: every copy of dlbridge must know the layout, and a wrapper's memory
//! outlives it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr;

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::{Borrowed, ffi};

use crate::call::exported::method_definition;
use crate::cpython::arguments::Arguments;
use crate::cpython::owned;
use crate::error::{OrError, entry};
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj};

/// A class that is being defined.
pub(super) struct Definition<'py>(TypeObj<'py>);

/// A closure that captures nothing, so that a C function can stand for it.
///
/// # Safety
/// A value of `F` must have existed.
unsafe fn conjure<F: Copy>() -> F {
    const { assert!(size_of::<F>() == 0, "a method cannot capture") };
    // SAFETY: the type has one value, which is `Copy` and is known to be valid.
    unsafe { std::mem::zeroed() }
}

pub(super) trait Method:
    for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy
{
}
impl<F: for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy> Method for F {}

fn leaked_definition<F: Method>(
    name: &'static CStr,
    doc: &'static CStr,
    _: F,
) -> *mut ffi::PyMethodDef {
    unsafe extern "C" fn call<F: Method>(
        this: *mut ffi::PyObject,
        args: *const *mut ffi::PyObject,
        positional: ffi::Py_ssize_t,
        names: *mut ffi::PyObject,
    ) -> *mut ffi::PyObject {
        // SAFETY: Python calls a method with the GIL, a receiver and the arguments of a vectorcall.
        unsafe {
            let py = Python::assume_attached();
            let this = Borrowed::from_ptr(py, this);
            entry(py, || {
                conjure::<F>()(&this, Arguments::new(py, args, positional as usize, names))
            })
        }
    }
    Box::leak(Box::new(method_definition([name.as_ptr(), doc.as_ptr()], call::<F>)))
}

impl<'py> Definition<'py> {
    pub fn root(py: Python<'py>, name: &'static CStr, doc: &CStr) -> Result<Self> {
        wrapper::new_class(py, name, doc, None, Behaviour::Base).map(Self)
    }

    pub fn new(
        base: &TypeObj<'py>,
        name: &'static CStr,
        doc: &CStr,
        behaviour: Behaviour,
    ) -> Result<Self> {
        wrapper::new_class(base.py(), name, doc, Some(base), behaviour).map(Self)
    }

    /// Goes on with a class that is not a wrapper.
    pub fn extend(class: TypeObj<'py>) -> Self {
        Self(class)
    }

    /// Sets an attribute. For a special method, Python fills in the slot.
    pub fn set(&self, name: &str, value: impl IntoPyObject<'py>) -> Result<()> {
        self.0.setattr(name, value).or_error(self.0.py())
    }

    pub fn method(
        &self,
        name: &'static CStr,
        doc: &'static CStr,
        body: impl for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy,
    ) -> Result<()> {
        // SAFETY: the definition is never freed.
        let method = unsafe {
            owned(
                self.0.py(),
                ffi::PyDescr_NewMethod(self.0.as_type_ptr(), leaked_definition(name, doc, body)),
            )
        }?;
        self.set(name.to_str()?, method)
    }

    /// Defines `__new__`. `body` gets the class twice: as its receiver and as the first argument.
    pub fn constructor(
        &self,
        body: impl for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy,
    ) -> Result<()> {
        let definition = leaked_definition(c"__new__", c"", body);
        // SAFETY: the definition is never freed.
        self.set("__new__", unsafe {
            owned(self.0.py(), ffi::PyCFunction_New(definition, self.0.as_ptr()))
        }?)
    }

    pub fn property<F>(&self, name: &'static CStr, doc: &'static CStr, _: F) -> Result<()>
    where
        F: for<'a> Fn(&'a Obj<'a>) -> Result<Obj<'a>> + Copy,
    {
        unsafe extern "C" fn get<F>(this: *mut ffi::PyObject, _: *mut c_void) -> *mut ffi::PyObject
        where
            F: for<'a> Fn(&'a Obj<'a>) -> Result<Obj<'a>> + Copy,
        {
            // SAFETY: Python calls a getter with the GIL and a receiver.
            unsafe {
                let this = Borrowed::from_ptr(Python::assume_attached(), this);
                entry(this.py(), || conjure::<F>()(&this))
            }
        }
        let definition = ffi::PyGetSetDef {
            name: name.as_ptr(),
            get: Some(get::<F>),
            set: None,
            doc: doc.as_ptr(),
            closure: ptr::null_mut(),
        };
        // SAFETY: the definition is never freed.
        let property = unsafe {
            owned(
                self.0.py(),
                ffi::PyDescr_NewGetSet(self.0.as_type_ptr(), Box::leak(Box::new(definition))),
            )
        }?;
        // Straight into the dictionary, since `setattr` would take `__name__` for the class's own.
        // SAFETY: a heap class has a dictionary, and is told of the change.
        unsafe {
            let class = self.0.as_type_ptr();
            let added = Borrowed::from_ptr(self.0.py(), (*class).tp_dict)
                .set_item(name.to_str()?, property);
            ffi::PyType_Modified(class);
            added.or_error(self.0.py())
        }
    }

    /// Makes the class count as the `collections.abc` class `name`, and borrows `methods` from it.
    pub fn mix_in(&self, name: &str, methods: &[&str]) -> Result<()> {
        let py = self.0.py();
        // The home of `collections.abc`, which every interpreter has loaded at start-up.
        let abstract_class =
            py.import("_collections_abc").and_then(|abc| abc.getattr(name)).or_error(py)?;
        for method in methods {
            self.set(method, abstract_class.getattr(method).or_error(py)?)?;
        }
        abstract_class.call_method1("register", (&self.0,)).or_error(py).map(drop)
    }

    pub fn finish(self) -> TypeObj<'py> {
        if wrapper::is_wrapper_class(&self.0) {
            wrapper::freeze(&self.0);
        }
        self.0
    }
}
