//! The classes of wrappers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;
use std::{array, ptr};

use dlbridge_core::for_python::{Object, Unpacked};
use dlbridge_core::{Result, ValueRef};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Wrapper;
use super::open::{self, OpenWrapper};
use crate::TypeObj;
use crate::call::PythonCallee;
use crate::cpython::{OrError, owned};
use crate::runtime::{open_classes, runtime};

/// Reports the Python objects of a callback or a tensor to the garbage collector, but only if this
/// wrapper holds the sole reference to it. Otherwise native code may still use it, and the collector
/// must not take those objects for garbage.
unsafe extern "C" fn traverse(
    object: *mut ffi::PyObject,
    visit: ffi::visitproc,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: Python passes a live wrapper, and a visitor that takes any object.
    unsafe {
        let value = &(*object.cast::<Wrapper>()).value;
        if !value.as_object().is_some_and(Object::is_unique) {
            return 0;
        }
        visit_all(references(value), visit, argument)
    }
}

/// The Python objects that `value`, which dlbridge made, owns a reference to; or nulls.
pub(super) fn references(value: &ValueRef) -> [*mut ffi::PyObject; 5] {
    let repeat = |object: *mut c_void, count: u8| {
        array::from_fn(|index| if index < count.into() { object.cast() } else { ptr::null_mut() })
    };
    match value.unpack() {
        Unpacked::Function(function) => {
            PythonCallee::references(function).unwrap_or([ptr::null_mut(); 5])
        }
        Unpacked::Tensor(tensor) => repeat(tensor.origin(), tensor.origin_references()),
        Unpacked::Opaque(object) => repeat(object.as_ptr(), 1),
        _ => [ptr::null_mut(); 5],
    }
}

/// # Safety
/// `visit` and `argument` must be those of a `tp_traverse`, and each object null or alive.
pub(super) unsafe fn visit_all(
    objects: impl IntoIterator<Item = *mut ffi::PyObject>,
    visit: ffi::visitproc,
    argument: *mut c_void,
) -> c_int {
    let objects = objects.into_iter().filter(|object| !object.is_null());
    // SAFETY: the caller's promise.
    objects.map(|object| unsafe { visit(object, argument) }).find(|&code| code != 0).unwrap_or(0)
}

/// What a wrapper class does beyond holding its value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Behaviour {
    None,
    /// Other wrapper classes derive from it.
    Base,
    Call,
    /// It can be called with its receiver first, so that Python need not bind it.
    Method,
    /// It exports a buffer, and shows its origin to the garbage collector.
    Tensor,
    /// Its instances are [open](super::open).
    Open {
        is_base: bool,
        is_collected: bool,
    },
    /// It stands for what the struct of an open instance holds.
    Contents,
}

/// A new wrapper class, which is never freed. Its methods are added as attributes.
pub(crate) fn new_class<'py>(
    py: Python<'py>,
    name: &'static CStr,
    doc: &CStr,
    base: Option<&TypeObj<'py>>,
    behaviour: Behaviour,
) -> Result<TypeObj<'py>> {
    let offset = |name: &'static CStr, offset: usize| ffi::PyMemberDef {
        name: name.as_ptr(),
        type_code: ffi::Py_T_PYSSIZET,
        offset: offset as _,
        flags: ffi::Py_READONLY,
        doc: ptr::null(),
    };
    let slot = |slot, pfunc: *const ()| ffi::PyType_Slot { slot, pfunc: pfunc.cast_mut().cast() };
    let mut members = vec![offset(c"__weaklistoffset__", offset_of!(Wrapper, weak_references))];
    let (size, dealloc) = match behaviour {
        Behaviour::Open { .. } | Behaviour::Contents => {
            (size_of::<OpenWrapper>(), open_classes().dealloc)
        }
        _ => (size_of::<Wrapper>(), runtime().wrapper_dealloc),
    };
    let mut slots =
        vec![slot(ffi::Py_tp_dealloc, dealloc as _), slot(ffi::Py_tp_doc, doc.as_ptr().cast())];
    let mut flags = ffi::Py_TPFLAGS_DEFAULT | ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION;
    match behaviour {
        Behaviour::None => {}
        Behaviour::Base => flags |= ffi::Py_TPFLAGS_BASETYPE,
        Behaviour::Call | Behaviour::Method => {
            if behaviour == Behaviour::Method {
                flags |= ffi::Py_TPFLAGS_METHOD_DESCRIPTOR;
            }
            flags |= ffi::Py_TPFLAGS_HAVE_GC | ffi::Py_TPFLAGS_HAVE_VECTORCALL;
            members.push(offset(c"__vectorcalloffset__", offset_of!(Wrapper, vectorcall)));
            slots.extend([
                slot(ffi::Py_tp_call, ffi::PyVectorcall_Call as _),
                slot(ffi::Py_tp_traverse, traverse as _),
            ]);
        }
        Behaviour::Tensor => {
            flags |= ffi::Py_TPFLAGS_HAVE_GC;
            slots.extend([
                slot(ffi::Py_bf_getbuffer, crate::tensor::buffer::get_buffer as _),
                slot(ffi::Py_bf_releasebuffer, crate::tensor::buffer::release_buffer as _),
                slot(ffi::Py_tp_traverse, traverse as _),
            ]);
        }
        Behaviour::Open { is_base, is_collected } => {
            if is_base {
                flags |= ffi::Py_TPFLAGS_BASETYPE;
            }
            if is_collected {
                flags |= ffi::Py_TPFLAGS_HAVE_GC;
                slots.push(slot(ffi::Py_tp_traverse, open::traverse as _));
            }
        }
        Behaviour::Contents => {
            flags |= ffi::Py_TPFLAGS_HAVE_GC;
            slots.extend([
                slot(ffi::Py_tp_traverse, open::traverse as _),
                slot(ffi::Py_tp_finalize, open::finalize as _),
                slot(ffi::Py_tp_clear, open::clear as _),
            ]);
        }
    }
    members.push(ffi::PyMemberDef::default());
    slots.extend([slot(ffi::Py_tp_members, members.as_ptr().cast()), slot(0, ptr::null())]);
    let mut spec = ffi::PyType_Spec {
        name: name.as_ptr(),
        basicsize: size as c_int,
        itemsize: 0,
        flags: flags as _,
        slots: slots.as_mut_ptr(),
    };
    let bases = base.map(|base| PyTuple::new(py, [base])).transpose().or_error(py)?;
    // SAFETY: the spec is complete, its name is static, and Python copies the rest.
    let class = unsafe {
        owned(
            py,
            ffi::PyType_FromSpecWithBases(
                &raw mut spec,
                bases.as_ref().map_or(ptr::null_mut(), Bound::as_ptr),
            ),
        )
    }?;
    std::mem::forget(class.clone());
    class.cast_into().or_error(py)
}

/// Makes `class` immutable, which also forbids assigning to its instances' `__class__`.
pub(crate) fn freeze(class: &TypeObj<'_>) {
    // SAFETY: nothing else has seen the class yet, and the flag only makes Python refuse more.
    unsafe {
        let flags = (&raw mut (*class.as_type_ptr()).tp_flags).cast::<std::ffi::c_ulong>();
        *flags |= ffi::Py_TPFLAGS_IMMUTABLETYPE;
    }
}
