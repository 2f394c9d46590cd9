//! Keeps an array's memory alive through `resize` and `__setstate__`.
//!
//! An array that owns its memory frees it through a handler, which is a capsule (NEP 49). The first
//! anchor puts one of ours in front of it. Ours passes everything on, except that it frees the
//! array's block only when the capsule dies. A reference to that capsule is thus an anchor.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use dlbridge_core::{Result, TensorRef};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyBytes, PyMemoryView};

use super::Readable;
use super::layout::{Array, Handler, OWNS_DATA};
use crate::convert::Lineage;
use crate::cpython::entry::{argument, attached};
use crate::cpython::{OrError, capsule_pointer, class_of, optional_attribute, owned};
use crate::runtime::borrowed::Anchorable;
use crate::runtime::{Anchor, StrongRef};
use crate::tensor::frameworks::{lookup, torch};
use crate::{Obj, wrapper};

const NAME: &CStr = c"mem_handler";
/// The context of our capsules. By it any copy of dlbridge knows them, and adds no second one.
const OURS: *mut c_void = ptr::without_provenance_mut(0xD1B);

/// NumPy's arrays, of any subclass.
pub(in crate::tensor) enum Arrays {}

impl Anchorable for Arrays {
    #[inline]
    fn anchor(array: &Obj<'_>) -> Result<Anchor> {
        let (py, mut owner) = (array.py(), array.clone());
        while let Some(readable) = Readable::proven(&owner) {
            if readable.fields().flags & OWNS_DATA != 0 {
                // SAFETY: it is an array that owns its data.
                let keeper = with_critical_section(&owner, || unsafe { keeper_of(&owner) });
                return keeper.map(Anchor::object);
            }
            // Without a base, the memory is some C library's.
            owner = base_of(py, readable)?.unwrap_or_else(|| py.None().into_bound(py));
        }
        anchor_foreign(owner)
    }
}

/// The base of `array`. It skips the plain object that `as_strided` and `sliding_window_view` put
/// between an array and the one that it views.
#[inline]
fn base_of<'py>(py: Python<'py>, array: Readable<'_, '_>) -> Result<Option<Obj<'py>>> {
    // SAFETY: an array keeps its base alive.
    let base = unsafe { Bound::from_borrowed_ptr_or_opt(py, array.fields().base) };
    let Some(base) = base else { return Ok(None) };
    // SAFETY: the class is alive, and every class has a name.
    let name = unsafe { CStr::from_ptr((*base.get_type_ptr()).tp_name) };
    if name == c"DummyArray" && Lineage::of(&class_of(&base)).is("numpy", "DummyArray") {
        return Ok(optional_attribute(&base, "base")?.filter(|it| !it.is_none()).or(Some(base)));
    }
    Ok(Some(base))
}

/// Anchors the memory of an array's last base, which is no array of a known layout.
#[inline(never)]
fn anchor_foreign(base: Obj<'_>) -> Result<Anchor> {
    // SAFETY: the object is alive.
    let is_buffer = unsafe { ffi::PyObject_CheckBuffer(base.as_ptr()) } != 0;
    let is_steady = base.is_instance_of::<PyBytes>() || wrapper::is_wrapper_class(&class_of(&base));
    if is_steady {
        Ok(Anchor::object(base))
    } else if torch::is_tensor(&base)? {
        torch::Tensors::anchor(&base)
    } else if is_buffer {
        // NumPy keeps no export, so it lets an `mmap` be closed and a `bytearray` be resized.
        Ok(Anchor::object(PyMemoryView::from(&base).or_error(base.py())?.into_any()))
    } else {
        Ok(Anchor::object(base))
    }
}

/// Whether the memory that the bases of `array` have now still holds `tensor`. A view keeps its
/// address when its base is given other memory, so that address proves nothing.
#[inline]
pub(super) fn bases_have(array: &Obj<'_>, tensor: &TensorRef) -> Result<bool> {
    let (py, mut last) = (array.py(), array.clone());
    while !tensor.is_empty()
        && let Some(readable) = Readable::proven(&last)
        && readable.fields().flags & OWNS_DATA == 0
        && let Some(base) = base_of(py, readable)?
    {
        match Readable::proven(&base) {
            Some(_) => last = base,
            None if torch::is_tensor(&base)? => return torch::storage_has(&base, tensor),
            None => break,
        }
    }
    Ok(last.is(array) || spans(&last, tensor.data_ptr().addr())?)
}

/// Whether `address` lies between the lowest and the highest byte of `array`.
fn spans(array: &Obj<'_>, address: usize) -> Result<bool> {
    let Some(readable) = Readable::proven(array) else { return Ok(false) };
    let &Array { data, rank, shape, strides, .. } = readable.fields();
    let (mut lowest, mut highest) = (data.addr(), data.addr());
    for axis in 0..rank as usize {
        // SAFETY: both arrays have `rank` entries.
        let (size, stride) = unsafe { (*shape.add(axis), *strides.add(axis)) };
        if size == 0 {
            return Ok(false);
        }
        let end = if stride < 0 { &mut lowest } else { &mut highest };
        *end = end.wrapping_add_signed(stride.wrapping_mul(size - 1));
    }
    // Asking is slow, and only a field of the last element needs it.
    let item_size = || number(array, "ndarray.itemsize.__get__");
    Ok(lowest <= address && (address <= highest || address - highest < item_size()?))
}

/// What a capsule of ours points at.
#[repr(C)]
struct Keeper {
    /// Its context is this struct.
    handler: Handler,
    inner: NonNull<Handler>,
    inner_capsule: StrongRef,
    /// It is alive for as long as it uses this handler.
    array: *mut Array,
    block: *mut c_void,
    /// The size of the block, once the array has given it up.
    abandoned: Cell<Option<usize>>,
}

/// The capsule of ours that frees the memory of `array`, which gets one if it has none.
///
/// # Safety
/// `array` must be an array that owns its data, and be locked.
#[inline]
unsafe fn keeper_of<'py>(array: &Obj<'py>) -> Result<Obj<'py>> {
    // SAFETY: the caller's promise. A handler is null or a capsule.
    unsafe {
        let handler = (*array.as_ptr().cast::<Array>()).memory_handler;
        match Bound::from_borrowed_ptr_or_opt(array.py(), handler) {
            Some(ours) if ffi::PyCapsule_GetContext(handler) == OURS => Ok(ours),
            Some(inner) => install_keeper(array, inner),
            // C code has set the flag by hand. NumPy then refuses to resize the array.
            None => Ok(array.clone()),
        }
    }
}

/// # Safety
/// As for [`keeper_of`], and `inner_capsule` must be the array's handler.
#[inline(never)]
unsafe fn install_keeper<'py>(array: &Obj<'py>, inner_capsule: Obj<'py>) -> Result<Obj<'py>> {
    let Some(inner) = capsule_pointer(&inner_capsule, Some(NAME)) else { return Ok(array.clone()) };
    let (inner, fields) = (inner.cast::<Handler>(), array.as_ptr().cast::<Array>());
    // SAFETY: a capsule of that name holds a handler. The new capsule owns the box, and nothing
    // sees it before it is complete. The array's reference to the inner capsule is given up, and
    // the keeper has another.
    unsafe {
        let keeper = Box::into_raw(Box::new(Keeper {
            handler: Handler { version: 1, malloc, calloc, realloc, free, ..inner.read() },
            inner,
            inner_capsule: StrongRef::new(inner_capsule),
            array: fields,
            block: (*fields).data,
            abandoned: Cell::new(None),
        }));
        (*keeper).handler.context = keeper.cast();
        let capsule = ffi::PyCapsule_New(keeper.cast(), NAME.as_ptr(), Some(destroy));
        let capsule = owned(array.py(), capsule).inspect_err(|_| drop(Box::from_raw(keeper)))?;
        ffi::PyCapsule_SetContext(capsule.as_ptr(), OURS);
        ffi::Py_DECREF(ptr::replace(&raw mut (*fields).memory_handler, capsule.clone().into_ptr()));
        Ok(capsule)
    }
}

/// The keeper that NumPy passes to a handler's functions, and the handler behind it.
///
/// # Safety
/// `context` must be that of a keeper that lives for `'a`.
unsafe fn parts<'a>(context: *mut c_void) -> (&'a Keeper, &'a Handler) {
    // SAFETY: the caller's promise. The keeper keeps the inner handler's capsule alive.
    unsafe {
        let keeper = &*context.cast::<Keeper>();
        (keeper, keeper.inner.as_ref())
    }
}

// NumPy also takes temporary buffers from an array's handler, with or without the GIL.
unsafe extern "C" fn malloc(context: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: NumPy passes the handler's context.
    unsafe {
        let (_, inner) = parts(context);
        (inner.malloc)(inner.context, size)
    }
}

unsafe extern "C" fn calloc(context: *mut c_void, count: usize, size: usize) -> *mut c_void {
    // SAFETY: as in `malloc`.
    unsafe {
        let (_, inner) = parts(context);
        (inner.calloc)(inner.context, count, size)
    }
}

unsafe extern "C" fn free(context: *mut c_void, block: *mut c_void, size: usize) {
    // SAFETY: as in `malloc`. An array that frees its own block drops its handler right after.
    unsafe {
        match parts(context) {
            (keeper, _) if block == keeper.block => keeper.abandoned.set(Some(size)),
            (_, inner) => (inner.free)(inner.context, block, size),
        }
    }
}

/// The array's own block is copied and not moved, and the array gets its first handler back.
unsafe extern "C" fn realloc(context: *mut c_void, block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: as in `malloc`. Only the array resizes its own block. It does so with the GIL, and
    // while it still has its old shape. Dropping its handler can free the keeper, so that is last.
    unsafe {
        let (keeper, inner) = parts(context);
        if block != keeper.block {
            return (inner.realloc)(inner.context, block, size);
        }
        attached(|py| {
            let array = keeper.array;
            let Ok(old_size) = number(argument(py, &array.cast()), "ndarray.nbytes.__get__") else {
                return ptr::null_mut();
            };
            let new = (inner.malloc)(inner.context, size);
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, size.min(old_size));
                keeper.abandoned.set(Some(old_size.max(1)));
                let first = keeper.inner_capsule.bind(py).clone().into_ptr();
                ffi::Py_DECREF(ptr::replace(&raw mut (*array).memory_handler, first));
            }
            new
        })
    }
}

/// What NumPy's own `getter` says of `array`, whatever a subclass says.
fn number(array: &Obj<'_>, getter: &str) -> Result<usize> {
    let getter = lookup(array.py(), "numpy", getter)?;
    getter.call1((array,)).and_then(|size| size.extract()).or_error(array.py())
}

unsafe extern "C" fn destroy(capsule: *mut PyObject) {
    // SAFETY: the capsule owns its keeper, and an abandoned block is the keeper's to free.
    unsafe {
        let keeper =
            Box::from_raw(ffi::PyCapsule_GetPointer(capsule, NAME.as_ptr()).cast::<Keeper>());
        if let Some(size) = keeper.abandoned.get() {
            let inner = keeper.inner.as_ref();
            (inner.free)(inner.context, keeper.block, size);
        }
    }
}
