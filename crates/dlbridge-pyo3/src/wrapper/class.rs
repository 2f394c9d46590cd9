//! The classes of wrappers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;
use std::{array, ptr};

use dlbridge_core::Result;
use dlbridge_core::for_python::Unpacked;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Wrapper;
use crate::TypeObj;
use crate::call::PythonCallee;
use crate::cpython::{OrError, owned};
use crate::runtime::runtime;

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
        let held = match (*object.cast::<Wrapper>()).value.unpack() {
            Unpacked::Function(function) if function.as_object().is_unique() => {
                PythonCallee::of(function).map_or([ptr::null_mut(); 3], PythonCallee::references)
            }
            Unpacked::Tensor(tensor) if tensor.as_object().is_unique() => {
                let is_held = |index| index < usize::from(tensor.origin_references());
                array::from_fn(|index| {
                    if is_held(index) { tensor.origin().cast() } else { ptr::null_mut() }
                })
            }
            _ => return 0,
        };
        let held = held.into_iter().filter(|held| !held.is_null());
        held.map(|held| visit(held, argument)).find(|&outcome| outcome != 0).unwrap_or(0)
    }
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
    let mut slots = vec![
        slot(ffi::Py_tp_dealloc, runtime().wrapper_dealloc as _),
        slot(ffi::Py_tp_doc, doc.as_ptr().cast()),
    ];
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
    }
    members.push(ffi::PyMemberDef::default());
    slots.extend([slot(ffi::Py_tp_members, members.as_ptr().cast()), slot(0, ptr::null())]);
    let mut spec = ffi::PyType_Spec {
        name: name.as_ptr(),
        basicsize: size_of::<Wrapper>() as c_int,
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
