//! The arguments of a vectorcall.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::slice;

use dlbridge_core::for_macros::{Param, Signature, Summary};
use dlbridge_core::for_python::Scratch;
use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use pyo3::{Borrowed, ffi};

use crate::Obj;
use crate::cpython::{OrError, borrowed_slice, call_with, utf8};

#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub py: Python<'a>,
    /// The positional ones, and then those with `names`.
    pub values: &'a [Obj<'a>],
    pub names: &'a [Obj<'a>],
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
        // SAFETY: `names` is null or a tuple, and `args` holds a value for each after the rest.
        unsafe {
            let names = Borrowed::from_ptr_or_opt(py, names).map_or(&[][..], |names| {
                let names = names.cast_unchecked::<PyTuple>();
                borrowed_slice(py, names.as_slice().as_ptr().cast(), names.len())
            });
            Self { py, values: borrowed_slice(py, args, positional + names.len()), names }
        }
    }

    #[inline]
    pub fn positional(self) -> usize {
        self.values.len() - self.names.len()
    }

    pub fn name_texts(self) -> impl Iterator<Item = Result<&'a str>> {
        self.names.iter().map(|name| utf8(name.cast::<PyString>().or_error(name.py())?))
    }

    /// The arguments after the first positional one, such as the class that `__new__` gets.
    pub fn without_first(self) -> Self {
        Self { values: &self.values[self.positional().min(1)..], ..self }
    }

    /// Exactly `N` positional arguments.
    pub fn exactly<const N: usize>(self) -> Result<&'a [Obj<'a>; N]> {
        let exact = self.values.try_into().ok().filter(|_| self.names.is_empty());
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
            Some(&self.values[binding[index]? as usize]).filter(|value| !value.is_none())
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
        if self.names.is_empty() && signature.binds_directly(self.values.len()) {
            // SAFETY: an object is laid out as its `Option` is, and there is one for each parameter.
            return Ok(unsafe { slice::from_raw_parts(self.values.as_ptr().cast(), count) });
        }
        Ok(&self.bind_by_name(signature, scratch)?[..count])
    }

    #[inline(never)]
    fn bind_by_name(
        self,
        signature: &Signature,
        scratch: &'a Scratch,
    ) -> Result<&'a [Option<Obj<'a>>]> {
        let binding = signature.bind(self.positional(), self.name_texts())?;
        let room = scratch.room::<*mut ffi::PyObject>(binding.len());
        // SAFETY: the room is fresh, fits the binding, and lasts for `'a`, as the arguments do. An
        // `Option` of an object is its address or null.
        unsafe {
            for (parameter, index) in binding.iter().enumerate() {
                let argument = index.map(|index| self.values[index as usize].as_ptr());
                room.add(parameter).write(argument.unwrap_or_default());
            }
            Ok(slice::from_raw_parts(room.cast(), binding.len()))
        }
    }

    pub fn pass_to(self, callable: &Obj<'a>) -> Result<Obj<'a>> {
        let (positional, named) = self.values.split_at(self.positional());
        let keywords = self.name_texts().zip(named).map(|(name, value)| Ok((name?, value.clone())));
        call_with(
            callable,
            &positional.iter().collect::<Vec<_>>(),
            &keywords.collect::<Result<Vec<_>>>()?,
        )
    }
}
