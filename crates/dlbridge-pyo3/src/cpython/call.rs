//! Calls Python by the vectorcall protocol, with the arguments on the stack.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use dlbridge_core::Result;
use dlbridge_core::for_python::memory;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use super::{Arguments, borrowed_slice, new_dict, new_name, new_tuple, owned};
use crate::Obj;
use crate::cpython::OrError;

/// Owned references to the arguments of a vectorcall.
///
/// They follow one spare slot, which `PY_VECTORCALL_ARGUMENTS_OFFSET` lets the called object
/// overwrite during the call, for example to put `self` first without copying the rest.
pub struct CallArgs<'room, 'py> {
    room: &'room mut [MaybeUninit<*mut PyObject>],
    count: usize,
    objects: PhantomData<Obj<'py>>,
}

impl<'py> CallArgs<'_, 'py> {
    /// Lends `body` an empty list with room for `capacity` arguments, on the stack if they are few.
    #[inline(always)]
    pub fn with<R>(capacity: usize, body: impl FnOnce(&mut CallArgs<'_, 'py>) -> R) -> R {
        let (mut inline, mut heap) = ([const { MaybeUninit::uninit() }; 16], Vec::new());
        let room = if capacity < inline.len() {
            &mut inline[..]
        } else {
            heap.reserve_exact(capacity + 1);
            heap.spare_capacity_mut()
        };
        room[0].write(ptr::null_mut());
        body(&mut CallArgs { room, count: 0, objects: PhantomData })
    }

    #[inline(always)]
    pub fn push(&mut self, argument: Obj<'py>) {
        self.room[self.count + 1].write(argument.into_ptr());
        self.count += 1;
    }

    #[inline(always)]
    pub fn pop(&mut self, py: Python<'py>) -> Option<Obj<'py>> {
        self.count = self.count.checked_sub(1)?;
        // SAFETY: `push` left an owned reference here. `count` now excludes it, so `drop` will not
        // release it again.
        Some(unsafe { Bound::from_owned_ptr(py, self.room[self.count + 1].assume_init()) })
    }

    /// Calls `callable` with the arguments, the last of which have `names`.
    #[inline(always)]
    pub fn pass_to(
        &mut self,
        callable: &Obj<'py>,
        names: Option<&Bound<'py, PyTuple>>,
    ) -> Result<Obj<'py>> {
        let positional = self
            .count
            .checked_sub(names.map_or(0, |names| names.len()))
            .expect("a value for each name");
        let (py, first) =
            (callable.py(), self.room.as_mut_ptr().wrapping_add(1).cast::<*mut PyObject>());
        // SAFETY: `count` live objects follow the spare slot. A class with the flag keeps its
        // entry, or null, at the stated offset, and that entry is a C function of this signature.
        unsafe {
            let class = callable.get_type_ptr();
            let has_entry = ffi::PyType_HasFeature(class, ffi::Py_TPFLAGS_HAVE_VECTORCALL) != 0;
            let place = || callable.as_ptr().byte_offset((*class).tp_vectorcall_offset);
            let Some(entry) =
                has_entry.then(|| place().cast::<Option<ffi::vectorcallfunc>>().read()).flatten()
            else {
                return call_with_tuple(
                    callable,
                    borrowed_slice(py, first, self.count).split_at(positional),
                    names,
                );
            };
            let (count, names) = (
                positional | ffi::PY_VECTORCALL_ARGUMENTS_OFFSET,
                names.map_or(ptr::null_mut(), Bound::as_ptr),
            );
            owned(py, entry(callable.as_ptr(), first, count, names))
        }
    }
}

impl Drop for CallArgs<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        for place in 1..self.count + 1 {
            // SAFETY: `push` left a reference here, and `'py` says that the thread is attached.
            unsafe { ffi::Py_DECREF(self.room.get_unchecked(place).assume_init()) }
        }
    }
}

#[inline(never)]
fn call_with_tuple<'py>(
    callable: &Obj<'py>,
    (positional, named): (&[Obj<'py>], &[Obj<'py>]),
    names: Option<&Bound<'py, PyTuple>>,
) -> Result<Obj<'py>> {
    let py = callable.py();
    let (positional, keywords) = (new_tuple(py, positional)?, new_dict(py)?);
    for (name, value) in names.into_iter().flatten().zip(named) {
        keywords.set_item(name, value).or_error(py)?;
    }
    callable.call(positional, Some(&keywords)).or_error(py)
}

/// Calls `callable` with positional `args`.
#[inline(never)]
pub fn call<'py>(callable: &Obj<'py>, args: &[&Obj<'py>]) -> Result<Obj<'py>> {
    CallArgs::with(args.len(), |list| {
        args.iter().for_each(|&argument| list.push(argument.clone()));
        list.pass_to(callable, None)
    })
}

/// Calls `callable` with positional `args` and `keywords`.
pub fn call_with<'py>(
    callable: &Obj<'py>,
    args: &[&Obj<'py>],
    keywords: &[(&str, Obj<'py>)],
) -> Result<Obj<'py>> {
    let py = callable.py();
    let names = memory::collect(keywords.iter().map(|(name, _)| new_name(py, name)))?;
    let names = new_tuple(py, &names)?;
    memory::make_room_for_arguments(args.len() + keywords.len())?;
    CallArgs::with(args.len() + keywords.len(), |list| {
        let values = args.iter().copied().chain(keywords.iter().map(|(_, value)| value));
        values.for_each(|value| list.push(value.clone()));
        list.pass_to(callable, Some(&names).filter(|names| !names.is_empty()))
    })
}

/// Calls `callable` with the arguments of another call.
pub fn forward<'a>(callable: &Obj<'_>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    let (args, positional, names) = arguments.into_raw();
    // SAFETY: these are a vectorcall's arguments, and the result is a new reference or an error.
    unsafe {
        owned(arguments.py, ffi::PyObject_Vectorcall(callable.as_ptr(), args, positional, names))
    }
}

/// Calls the method `name` without arguments.
pub fn call_method<'py>(object: &Obj<'py>, name: &str) -> Result<Obj<'py>> {
    // A name that is not interned would fill Python's cache of attributes with copies of itself.
    let name = new_name(object.py(), name)?;
    call(&object.getattr(name.cast::<PyString>().or_error(name.py())?).or_error(name.py())?, &[])
}
