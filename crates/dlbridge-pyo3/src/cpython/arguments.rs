//! The arguments of a vectorcall.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::slice;

use dlbridge_core::for_macros::{Param, Signature, Summary};
use dlbridge_core::for_python::{Scratch, memory};
use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use pyo3::{Borrowed, PyTraverseError, PyVisit, ffi};
use smallvec::SmallVec;

use crate::Obj;
use crate::cpython::{OrError, borrowed_slice, call_with, utf8};

#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub py: Python<'a>,
    /// The positional arguments, and then one for each name.
    first: *const *mut ffi::PyObject,
    positional: usize,
    names: Option<Borrowed<'a, 'a, PyTuple>>,
}

/// Arguments that outlive their vectorcall.
pub struct OwnedArguments {
    values: SmallVec<[Py<PyAny>; 4]>,
    positional: usize,
    names: Option<Py<PyTuple>>,
}

impl OwnedArguments {
    pub fn bind<'a>(&'a self, py: Python<'a>) -> Arguments<'a> {
        let names = self.names.as_ref().map(|names| names.bind_borrowed(py));
        Arguments { py, first: self.values.as_ptr().cast(), positional: self.positional, names }
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.values.iter().try_for_each(|value| visit.call(value))
    }
}

/// A parameter that defaults to `None`.
pub const fn optional(name: &'static str) -> Param {
    Param { name, optional: true }
}

/// The signature of one of our own methods, of which the first `positional` need no keyword.
pub const fn signature(
    name: &'static CStr,
    params: &'static [Param],
    positional: usize,
) -> Signature {
    Signature { summary: Summary::new(name, c"", true), params, positional, rest: None }
}

impl<'a> Arguments<'a> {
    /// # Safety
    /// These must be the arguments of a vectorcall that lasts for `'a`.
    #[inline(always)]
    pub unsafe fn new(
        py: Python<'a>,
        args: *const *mut ffi::PyObject,
        positional: usize,
        names: *mut ffi::PyObject,
    ) -> Self {
        // SAFETY: `names` is null or a tuple.
        let names =
            unsafe { Borrowed::from_ptr_or_opt(py, names).map(|names| names.cast_unchecked()) };
        Self { py, first: args, positional, names }
    }

    /// The positional arguments, and then those with [`Arguments::names`].
    #[inline]
    pub fn values(self) -> &'a [Obj<'a>] {
        // SAFETY: a vectorcall has a value for each name after the positional ones.
        unsafe { borrowed_slice(self.py, self.first, self.positional + self.names().len()) }
    }

    #[inline]
    pub fn names(self) -> &'a [Obj<'a>] {
        // SAFETY: the tuple lives for `'a`, and a tuple's elements never change.
        self.names.map_or(&[], |names| unsafe {
            borrowed_slice(self.py, names.as_slice().as_ptr().cast(), names.len())
        })
    }

    #[inline]
    pub fn positional(self) -> usize {
        self.positional
    }

    pub fn to_owned(self) -> Result<OwnedArguments> {
        memory::make_room_for_arguments(self.values().len())?;
        Ok(OwnedArguments {
            values: self.values().iter().map(|value| value.clone().unbind()).collect(),
            positional: self.positional,
            names: self.names.map(|names| names.to_owned().unbind()),
        })
    }

    /// The three last arguments of a vectorcall.
    pub(super) fn into_raw(self) -> (*const *mut ffi::PyObject, usize, *mut ffi::PyObject) {
        (
            self.first,
            self.positional,
            self.names.map_or(std::ptr::null_mut(), |names| names.as_ptr()),
        )
    }

    pub fn name_texts(self) -> impl Iterator<Item = Result<&'a str>> {
        self.names().iter().map(|name| utf8(name.cast::<PyString>().or_error(name.py())?))
    }

    /// The arguments after the first positional one, such as the class that `__new__` gets.
    pub fn without_first(self) -> Self {
        let skipped = self.positional.min(1);
        Self {
            first: self.first.wrapping_add(skipped),
            positional: self.positional - skipped,
            ..self
        }
    }

    /// Exactly `N` positional arguments.
    pub fn exactly<const N: usize>(self) -> Result<&'a [Obj<'a>; N]> {
        let exact = self.values().try_into().ok().filter(|_| self.names().is_empty());
        exact.ok_or_else(|| {
            Error::type_error(format!("expected {N} positional arguments and no keywords"))
        })
    }

    /// The argument for each parameter of `signature`, unless it is missing or `None`.
    pub fn unless_none<const N: usize>(
        self,
        signature: &Signature,
    ) -> Result<[Option<&'a Obj<'a>>; N]> {
        let binding = signature.bind(self.positional(), self.name_texts())?;
        Ok(std::array::from_fn(|index| {
            Some(&self.values()[binding[index]? as usize]).filter(|value| !value.is_none())
        }))
    }

    /// The argument for each parameter of `signature`, unless it was left out.
    #[inline(always)]
    pub fn bind(
        self,
        signature: &Signature,
        scratch: &'a Scratch,
    ) -> Result<&'a [Option<Obj<'a>>]> {
        let count = signature.params.len();
        if self.names.is_none() && signature.binds_directly(self.positional) {
            return Ok(if count == 0 {
                &[]
            } else {
                // SAFETY: an object is laid out as its `Option` is, and each parameter has one.
                unsafe { slice::from_raw_parts(self.first.cast(), count) }
            });
        }
        // A copy that is made only here, so that the arguments otherwise stay in registers.
        let Self { py, first, positional, names } = self;
        Ok(&Self { py, first, positional, names }.bind_by_name(signature, scratch)?[..count])
    }

    #[inline(never)]
    fn bind_by_name(
        self,
        signature: &Signature,
        scratch: &'a Scratch,
    ) -> Result<&'a [Option<Obj<'a>>]> {
        let binding = signature.bind(self.positional(), self.name_texts())?;
        let room = scratch.room::<*mut ffi::PyObject>(binding.len());
        // SAFETY: `room` is unused memory for one pointer per parameter, and lasts for `'a`, as the
        // arguments do. The loop fills all of it. An `Option<Obj>` is the object's address, or null
        // for `None`.
        unsafe {
            for (parameter, index) in binding.iter().enumerate() {
                let argument = index.map(|index| self.values()[index as usize].as_ptr());
                room.add(parameter).write(argument.unwrap_or_default());
            }
            Ok(slice::from_raw_parts(room.cast(), binding.len()))
        }
    }

    pub fn pass_to(self, callable: &Obj<'a>) -> Result<Obj<'a>> {
        let (positional, named) = self.values().split_at(self.positional());
        let keywords = self.name_texts().zip(named).map(|(name, value)| Ok((name?, value.clone())));
        call_with(
            callable,
            &memory::collect(positional.iter().map(Ok))?,
            &memory::collect(keywords)?,
        )
    }
}
