//! Builtin functions, methods and properties that run safe Rust.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr;

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::{Borrowed, ffi};

use super::entry::{Handler, argument, fastcall, returning_object};
use super::{Arguments, OrError, owned};
use crate::{Obj, TypeObj};

/// The name, documentation and entry of a builtin whose receiver is an `R`.
pub struct FunctionDefinition<R>(UnsafeCell<ffi::PyMethodDef>, PhantomData<fn(R)>);

// SAFETY: CPython takes the definition as a mutable pointer, but only reads it.
unsafe impl<R> Sync for FunctionDefinition<R> {}

impl<R> FunctionDefinition<R> {
    pub const fn new<H: Handler<Receiver = R>>([name, doc]: [&'static CStr; 2]) -> Self {
        let definition = ffi::PyMethodDef {
            ml_name: name.as_ptr(),
            ml_meth: ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: fastcall::<H> },
            ml_flags: ffi::METH_FASTCALL | ffi::METH_KEYWORDS,
            ml_doc: doc.as_ptr(),
        };
        Self(UnsafeCell::new(definition), PhantomData)
    }

    /// A builtin function that is bound to `receiver`, with `module` as its `__module__`.
    pub fn bind<'py>(
        &'static self,
        receiver: &Bound<'py, R>,
        module: Option<&Obj<'py>>,
    ) -> Result<Obj<'py>> {
        let module = module.map_or(ptr::null_mut(), Bound::as_ptr);
        // SAFETY: the definition is static, the objects are alive, and the receiver has the class
        // that the entry expects.
        unsafe {
            owned(receiver.py(), ffi::PyCFunction_NewEx(self.0.get(), receiver.as_ptr(), module))
        }
    }
}

/// Stands for a closure of type `F` that captures nothing. A C function has no place for a
/// closure's value, so it is generic over this type and recreates the value with `get`.
///
/// For `get` to be sound, this type must only be used where a value of `F` was passed in.
struct Stateless<F>(PhantomData<F>);

impl<F: Copy> Stateless<F> {
    fn get() -> F {
        const { assert!(size_of::<F>() == 0, "a method cannot capture") };
        // SAFETY: `F` has no bytes, so it has at most one value. That value exists, since it was
        // passed in, and `F` is `Copy`, so making it again is the same as copying it.
        unsafe { std::mem::zeroed() }
    }
}

impl<F: for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy> Handler for Stateless<F> {
    type Receiver = PyAny;

    fn call<'a>(this: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
        Self::get()(this, arguments)
    }
}

fn leaked_definition<F>(texts: [&'static CStr; 2], _: F) -> &'static FunctionDefinition<PyAny>
where
    Stateless<F>: Handler<Receiver = PyAny>,
{
    Box::leak(Box::new(FunctionDefinition::new::<Stateless<F>>(texts)))
}

/// A method for `class`, given its name and documentation. `body` must capture nothing.
pub fn new_method<'py>(
    class: &TypeObj<'py>,
    texts: [&'static CStr; 2],
    body: impl for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy,
) -> Result<Obj<'py>> {
    let definition = leaked_definition(texts, body).0.get();
    // SAFETY: the definition is never freed, and its entry takes any receiver.
    let method =
        unsafe { owned(class.py(), ffi::PyDescr_NewMethod(class.as_type_ptr(), definition)) }?;
    // `inspect.signature` binds `__init__` to the class itself, which a plain descriptor refuses.
    #[cfg(unix)]
    if texts[0] == c"__init__" {
        return binding_to_anything(&method);
    }
    Ok(method)
}

/// Wraps `method` so that its receiver is checked when it is called, and not when it is bound.
///
/// PyO3 does not declare the function, and on Windows only what it declares is sure to be linked.
#[cfg(unix)]
fn binding_to_anything<'py>(method: &Obj<'py>) -> Result<Obj<'py>> {
    unsafe extern "C" {
        fn PyInstanceMethod_New(function: *mut ffi::PyObject) -> *mut ffi::PyObject;
    }
    // SAFETY: the method is alive, and the call returns a new reference or raises.
    unsafe { owned(method.py(), PyInstanceMethod_New(method.as_ptr())) }
}

/// Like [`new_method`], for one whose receiver is the class or subclass that it is called on.
pub fn new_class_method<'py>(
    class: &TypeObj<'py>,
    texts: [&'static CStr; 2],
    body: impl for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy,
) -> Result<Obj<'py>> {
    let definition = leaked_definition(texts, body).0.get();
    // SAFETY: the definition is never freed, and its entry takes any receiver.
    unsafe { owned(class.py(), ffi::PyDescr_NewClassMethod(class.as_type_ptr(), definition)) }
}

/// Like [`new_method`], for one whose receiver is always the class.
pub fn new_static_method<'py>(
    class: &TypeObj<'py>,
    texts: [&'static CStr; 2],
    body: impl for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy,
) -> Result<Obj<'py>> {
    leaked_definition(texts, body).bind(class.as_any(), None)
}

/// Gives a class that dlbridge has just made a read-only property. `F` must capture nothing.
pub fn add_property<F>(class: &TypeObj<'_>, [name, doc]: [&'static CStr; 2], _: F) -> Result<()>
where
    F: for<'a> Fn(&'a Obj<'a>) -> Result<Obj<'a>> + Copy,
{
    unsafe extern "C" fn get<F>(this: *mut ffi::PyObject, _: *mut c_void) -> *mut ffi::PyObject
    where
        F: for<'a> Fn(&'a Obj<'a>) -> Result<Obj<'a>> + Copy,
    {
        // SAFETY: Python calls a getter with the GIL and a live receiver.
        unsafe { returning_object(|py| Stateless::<F>::get()(argument(py, &this))) }
    }
    let definition = Box::leak(Box::new(ffi::PyGetSetDef {
        name: name.as_ptr(),
        get: Some(get::<F>),
        set: None,
        doc: doc.as_ptr(),
        closure: ptr::null_mut(),
    }));
    let (py, class) = (class.py(), class.as_type_ptr());
    // The property goes straight into the class's dictionary, since `setattr` of `__name__` would
    // try to rename the class.
    // SAFETY: the definition is never freed, and `PyType_Modified` tells Python that the dictionary
    // has changed.
    unsafe {
        let property = owned(py, ffi::PyDescr_NewGetSet(class, definition))?;
        let dict =
            Borrowed::from_ptr_or_opt(py, (*class).tp_dict).expect("a heap class has a dictionary");
        let added = dict.set_item(name.to_str()?, property);
        ffi::PyType_Modified(class);
        added.or_error(py)
    }
}
