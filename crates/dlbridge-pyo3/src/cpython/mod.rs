//! Safe forms of the C API calls that PyO3 lacks, or has at a price that the fast path cannot pay.
#![allow(unsafe_code)]

pub mod arguments;
mod call;
mod free_list;

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};
use pyo3::{Borrowed, ffi};

pub use self::call::{CallArgs, call, call_method, call_with};
pub use self::free_list::FreeList;
use crate::error::{OrError, fetch};
use crate::{Obj, TypeObj};

/// Takes over the result of a C API call, or its exception.
///
/// # Safety
/// `result` must be a new reference, or null.
#[inline]
pub unsafe fn owned(py: Python<'_>, result: *mut ffi::PyObject) -> Result<Obj<'_>> {
    // SAFETY: the caller's promise.
    unsafe { Bound::from_owned_ptr_or_opt(py, result) }.ok_or_else(|| fetch(py))
}

/// # Safety
/// `objects` must be valid and not null for `'a`.
#[inline]
pub unsafe fn borrowed_slice<'a>(
    _: Python<'a>,
    objects: *const *mut ffi::PyObject,
    len: usize,
) -> &'a [Obj<'a>] {
    // SAFETY: the caller's promise; `Bound` is transparent over the pointer.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(objects.cast(), len) } }
}

/// The class of `object`, without touching its count.
#[inline]
pub fn class_of<'a, 'py>(object: &'a Obj<'py>) -> Borrowed<'a, 'py, pyo3::types::PyType> {
    // SAFETY: an object has a class, and keeps it alive.
    unsafe {
        let class = object.get_type_ptr();
        std::hint::assert_unchecked(!class.is_null());
        Borrowed::from_ptr(object.py(), class.cast()).cast_unchecked()
    }
}

/// A number that is new whenever the class or a base changes, or 0 if it has none yet.
#[inline]
pub fn version_tag(class: &TypeObj<'_>) -> u32 {
    // SAFETY: the class is alive, and CPython writes this aligned word atomically where it must.
    let tag = unsafe {
        std::sync::atomic::AtomicU32::from_ptr(&raw mut (*class.as_type_ptr()).tp_version_tag)
    };
    tag.load(std::sync::atomic::Ordering::Relaxed)
}

/// Whether `object` has no other strong reference. Without a GIL that cannot be told.
#[inline(always)]
pub fn is_sole_reference(object: &Obj<'_>) -> bool {
    // SAFETY: the object is alive.
    cfg!(not(Py_GIL_DISABLED)) && unsafe { ffi::Py_REFCNT(object.as_ptr()) } == 1
}

pub fn instances_are_callable(class: &TypeObj<'_>) -> bool {
    // SAFETY: the class is alive.
    unsafe { (*class.as_type_ptr()).tp_call.is_some() }
}

pub fn instances_are_buffers(class: &TypeObj<'_>) -> bool {
    // SAFETY: the class is alive, and so are its slot tables.
    unsafe { (*class.as_type_ptr()).tp_as_buffer.as_ref() }
        .is_some_and(|slots| slots.bf_getbuffer.is_some())
}

/// Refuses a Python whose ints [`exact_int`] would misread.
pub fn check_digits(py: Python<'_>) -> Result<()> {
    let info = py.import("sys").and_then(|sys| sys.getattr("int_info"));
    match info.and_then(|info| info.getattr("sizeof_digit")?.extract()).or_error(py)? {
        4usize => Ok(()),
        _ => Err(Error::new("ImportError", "dlbridge needs a Python with 30-bit digits")),
    }
}

/// The value of an exact `int` that fits 64 bits.
#[inline(always)]
pub fn exact_int(object: &Obj<'_>) -> Option<i64> {
    // SAFETY: the object is alive, and is read as an int only once it is known to be one.
    unsafe {
        if ffi::PyLong_CheckExact(object.as_ptr()) == 0 {
            return None;
        }
        // What the header's inline `PyUnstable_Long_CompactValue` does: a tag with the digit
        // count above three bits of which the low two are the sign, and then the digits.
        #[cfg(all(Py_3_12, not(Py_3_15)))]
        {
            let tag = object.as_ptr().add(1).cast::<usize>();
            if *tag < 2 << 3 {
                return Some((1 - (*tag & 3) as i64) * i64::from(*tag.add(1).cast::<u32>()));
            }
        }
        let mut overflow = 0;
        let value = ffi::PyLong_AsLongLongAndOverflow(object.as_ptr(), &raw mut overflow);
        (overflow == 0).then_some(value)
    }
}

/// The text of a `str`, which fails for a lone surrogate.
#[inline]
pub fn utf8<'a>(text: &'a Bound<'_, PyString>) -> Result<&'a str> {
    text.to_str().or_error(text.py())
}

/// The attribute, or `None` if there is no such attribute.
pub fn optional_attribute<'py>(object: &Obj<'py>, name: &str) -> Result<Option<Obj<'py>>> {
    let py = object.py();
    // Interned, because only then does the lookup give a class its version tag.
    let name = PyString::intern(py, name);
    // SAFETY: both objects are alive, and the call returns a new reference or sets an exception.
    unsafe {
        let found = ffi::PyObject_GetAttr(object.as_ptr(), name.as_ptr());
        if found.is_null() && ffi::PyErr_ExceptionMatches(ffi::PyExc_AttributeError) != 0 {
            ffi::PyErr_Clear();
            return Ok(None);
        }
        owned(py, found).map(Some)
    }
}

/// The module, if something has imported it.
pub fn loaded_module<'py>(py: Python<'py>, name: &str) -> Result<Option<Obj<'py>>> {
    // SAFETY: the call returns a new reference, or null with or without an exception.
    let module = unsafe {
        Bound::from_owned_ptr_or_opt(py, ffi::PyImport_GetModule(PyString::new(py, name).as_ptr()))
    };
    if PyErr::occurred(py) { Err(fetch(py)) } else { Ok(module.filter(|module| !module.is_none())) }
}

/// The pointer in `object`, if that is a capsule with this name.
pub fn capsule_pointer(object: &Obj<'_>, name: Option<&CStr>) -> Option<NonNull<c_void>> {
    let name = name.map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: the check accepts any object, and once it has passed the getter cannot fail.
    unsafe {
        let is_valid = ffi::PyCapsule_IsValid(object.as_ptr(), name) != 0;
        is_valid.then(|| NonNull::new(ffi::PyCapsule_GetPointer(object.as_ptr(), name)))?
    }
}

/// A capsule around a static.
pub fn static_capsule<'py, T: Sync>(
    py: Python<'py>,
    value: &'static T,
    name: &'static CStr,
) -> Result<Obj<'py>> {
    // SAFETY: the pointer and the name outlive the capsule.
    unsafe {
        owned(py, ffi::PyCapsule_New(ptr::from_ref(value).cast_mut().cast(), name.as_ptr(), None))
    }
}

/// The exception that is being raised, if any, which this clears.
#[inline]
pub fn take_exception(py: Python<'_>) -> Option<Obj<'_>> {
    #[cfg(Py_3_12)]
    // SAFETY: the call returns a new reference or null.
    return unsafe { Bound::from_owned_ptr_or_opt(py, ffi::PyErr_GetRaisedException()) };
    #[cfg(not(Py_3_12))]
    // SAFETY: the calls leave three new references or nulls.
    unsafe {
        let (mut class, mut value, mut traceback) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        ffi::PyErr_Fetch(&raw mut class, &raw mut value, &raw mut traceback);
        ffi::PyErr_NormalizeException(&raw mut class, &raw mut value, &raw mut traceback);
        if !value.is_null() && !traceback.is_null() {
            ffi::PyException_SetTraceback(value, traceback);
        }
        ffi::Py_XDECREF(class);
        ffi::Py_XDECREF(traceback);
        Bound::from_owned_ptr_or_opt(py, value)
    }
}

/// Raises `exception` again as it is, without chaining it to the one being handled.
pub fn restore_exception(exception: Bound<'_, pyo3::exceptions::PyBaseException>) {
    #[cfg(Py_3_12)]
    // SAFETY: the call takes over a reference to an exception.
    unsafe {
        ffi::PyErr_SetRaisedException(exception.into_ptr());
    }
    #[cfg(not(Py_3_12))]
    // SAFETY: the call takes over references to an exception, its class and its traceback.
    unsafe {
        let traceback = ffi::PyException_GetTraceback(exception.as_ptr());
        ffi::PyErr_Restore(exception.get_type().into_ptr(), exception.into_ptr(), traceback);
    }
}

/// Runs `body` with no exception pending, and then puts back the one that was, if any.
#[inline]
pub fn sparing_exception<R>(py: Python<'_>, body: impl FnOnce() -> R) -> R {
    let pending = take_exception(py);
    let result = body();
    drop(take_exception(py));
    if let Some(pending) = pending {
        // SAFETY: only exceptions are ever raised.
        restore_exception(unsafe { pending.cast_into_unchecked() });
    }
    result
}

/// An element of a list or tuple, or `None` past its end or for any other object.
#[inline(always)]
pub fn item<'py>(sequence: &Obj<'py>, index: usize) -> Option<Obj<'py>> {
    if let Ok(list) = sequence.cast::<PyList>() {
        #[cfg(Py_GIL_DISABLED)]
        return list.get_item(index).or_error(list.py()).ok();
        #[cfg(not(Py_GIL_DISABLED))]
        // SAFETY: the index is in range, and the GIL keeps it so.
        return (index < list.len()).then(|| unsafe { list.get_item_unchecked(index) });
    }
    sequence.cast::<PyTuple>().ok()?.as_slice().get(index).cloned()
}

/// Fills the room in `items` from the leading exact ints of a list, until `convert` refuses one.
///
/// `convert` must not run Python, since the elements are not counted.
#[inline(always)]
pub fn extend_with_ints<T>(list: &Obj<'_>, items: &mut Vec<T>, convert: impl Fn(i64) -> Option<T>) {
    // Without a GIL another thread could free an element that is not counted.
    let Some(list) = list.cast::<PyList>().ok().filter(|_| cfg!(not(Py_GIL_DISABLED))) else {
        return;
    };
    let mut filled = items.len();
    // SAFETY: the GIL keeps the list as it is, and each counted item has just been written.
    unsafe {
        let elements = borrowed_slice(
            list.py(),
            (*list.as_ptr().cast::<ffi::PyListObject>()).ob_item,
            list.len(),
        );
        for (place, element) in items.spare_capacity_mut().iter_mut().zip(elements) {
            let Some(item) = exact_int(element).and_then(&convert) else { break };
            place.write(item);
            filled += 1;
        }
        items.set_len(filled);
    }
}
