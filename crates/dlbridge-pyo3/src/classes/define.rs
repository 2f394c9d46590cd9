//! Builds wrapper classes from safe Rust functions.
//!
//! `#[pyclass]` cannot be used: every copy of dlbridge must know a wrapper's layout, and the memory
//! of a dead wrapper is kept for reuse.

use std::ffi::CStr;

use dlbridge_core::Result;
use pyo3::prelude::*;

use crate::cpython::{
    Arguments, OrError, add_property, new_class_method, new_method, new_static_method,
    optional_attribute,
};
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj};

/// A class that is being defined.
pub(super) struct Definition<'py>(TypeObj<'py>);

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

    /// Adds to an existing class that is not a wrapper class.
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
        self.set(name.to_str()?, new_method(&self.0, [name, doc], body)?)
    }

    /// Defines `__new__`. `body` gets the class twice: as its receiver and as the first argument.
    pub fn constructor(
        &self,
        body: impl for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy,
    ) -> Result<()> {
        self.set("__new__", new_static_method(&self.0, [c"__new__", c""], body)?)
    }

    pub fn class_method(
        &self,
        name: &'static CStr,
        body: impl for<'a> Fn(&'a Obj<'a>, Arguments<'a>) -> Result<Obj<'a>> + Copy,
    ) -> Result<()> {
        self.set(name.to_str()?, new_class_method(&self.0, [name, c""], body)?)
    }

    pub fn get(&self, name: &str) -> Result<Option<Obj<'py>>> {
        optional_attribute(&self.0, name)
    }

    pub fn property(
        &self,
        name: &'static CStr,
        doc: &'static CStr,
        body: impl for<'a> Fn(&'a Obj<'a>) -> Result<Obj<'a>> + Copy,
    ) -> Result<()> {
        add_property(&self.0, [name, doc], body)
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
        if wrapper::is_wrapper_class(&self.0) || wrapper::is_open_class(&self.0) {
            wrapper::freeze(&self.0);
        }
        self.0
    }
}
