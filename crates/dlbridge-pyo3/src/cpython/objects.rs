//! Reads and makes plain objects, where PyO3 has no way to or its way is too slow for a call.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use dlbridge_core::for_macros::NamedClass;
use dlbridge_core::for_python::{HostObject, memory};
use dlbridge_core::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple, PyType};
use pyo3::{Borrowed, ffi};

use crate::cpython::{AsException, OrError, take_exception};
use crate::{Obj, TypeObj};

/// Takes over the result of a C API call, or its exception.
///
/// # Safety
/// `result` must be a new reference, or null.
#[inline]
pub unsafe fn owned(py: Python<'_>, result: *mut ffi::PyObject) -> Result<Obj<'_>> {
    // SAFETY: the caller's promise.
    unsafe { Bound::from_owned_ptr_or_opt(py, result) }.ok_or_else(|| Error::fetch(py))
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

/// The class of `object`, without changing the class's reference count.
#[inline]
pub fn class_of<'a, 'py>(object: &'a Obj<'py>) -> Borrowed<'a, 'py, PyType> {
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
        // This does what CPython's inline `PyUnstable_Long_CompactValue` does. The object's header
        // is followed by a tag and then the digits. The tag's low two bits give the sign, and the
        // bits from the fourth up give the number of digits, so a tag below `2 << 3` means at most
        // one digit.
        #[cfg(all(Py_3_12, not(Py_3_15)))]
        {
            let tag = object.as_ptr().add(1).cast::<usize>();
            // Most ints have one digit and no sign. The third bit does not bear on the value.
            if *tag & !4 == 1 << 3 {
                return Some(i64::from(*tag.add(1).cast::<u32>()));
            }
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
#[inline(always)]
pub fn utf8<'a>(text: &'a Bound<'_, PyString>) -> Result<&'a str> {
    #[cfg(not(Py_3_14))]
    // SAFETY: the characters of such a string are ASCII, and last unchanged as long as it does.
    unsafe {
        if ffi::PyUnicode_IS_COMPACT_ASCII(text.as_ptr()) != 0 {
            let start = text.as_ptr().cast::<ffi::PyASCIIObject>().add(1).cast();
            let length = ffi::PyUnicode_GET_LENGTH(text.as_ptr()) as usize;
            return Ok(str::from_utf8_unchecked(std::slice::from_raw_parts(start, length)));
        }
    }
    encoded(text)
}

#[inline(never)]
fn encoded<'a>(text: &'a Bound<'_, PyString>) -> Result<&'a str> {
    text.to_str().or_error(text.py())
}

/// The attribute, or `None` if there is no such attribute.
pub fn optional_attribute<'py>(object: &Obj<'py>, name: &str) -> Result<Option<Obj<'py>>> {
    let py = object.py();
    // Interned, because only then does the lookup give a class its version tag.
    let name = new_name(py, name)?;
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
    if PyErr::occurred(py) {
        Err(Error::fetch(py))
    } else {
        Ok(module.filter(|module| !module.is_none()))
    }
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

/// Appends a list's leading exact ints to `items`, until its capacity is used up or `convert`
/// refuses one.
///
/// `convert` must not run Python, since this holds no references to the elements.
#[inline(always)]
pub fn extend_with_ints<T>(list: &Obj<'_>, items: &mut Vec<T>, convert: impl Fn(i64) -> Option<T>) {
    let mut filled = items.len();
    // SAFETY: no Python runs. The first `filled` items were there before or have just been written.
    unsafe {
        for (place, element) in items.spare_capacity_mut().iter_mut().zip(steady_elements(list)) {
            let Some(item) = exact_int(element).and_then(&convert) else { break };
            place.write(item);
            filled += 1;
        }
        items.set_len(filled);
    }
}

/// Like [`extend_with_ints`], from the element at `start` on. It says how many it has written.
#[cfg(feature = "package")]
#[inline(always)]
pub fn fill_with_ints(list: &Obj<'_>, start: usize, room: &mut [i64]) -> usize {
    // SAFETY: no Python runs.
    let elements = unsafe { steady_elements(list) }.get(start..).unwrap_or_default();
    let places = room.iter_mut().zip(elements);
    places.map_while(|(place, element)| exact_int(element).map(|int| *place = int)).count()
}

/// The elements of a list, with no references taken, and nothing for any other object.
///
/// # Safety
/// No Python may run while they are in use.
#[inline(always)]
unsafe fn steady_elements<'a, 'py>(list: &'a Obj<'py>) -> &'a [Obj<'py>] {
    // Without a GIL, another thread could free an element while it is being read.
    let Some(list) = list.cast::<PyList>().ok().filter(|_| cfg!(not(Py_GIL_DISABLED))) else {
        return &[];
    };
    // SAFETY: the GIL is held and no Python runs, so the list does not change.
    unsafe {
        borrowed_slice(list.py(), (*list.as_ptr().cast::<ffi::PyListObject>()).ob_item, list.len())
    }
}

/// Whether `object` is an instance of `class`, without asking `__instancecheck__`.
#[inline]
pub fn is_instance(object: &Obj<'_>, class: &TypeObj<'_>) -> bool {
    // SAFETY: both are alive.
    unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), class.as_type_ptr()) != 0 }
}

/// The last part of the name that C sees. Unlike `__name__`, reading it runs no Python.
pub fn c_name(class: &TypeObj<'_>) -> String {
    // SAFETY: the class is alive, and no Python runs before the name has been copied.
    let name = unsafe { CStr::from_ptr((*class.as_type_ptr()).tp_name) }.to_string_lossy();
    name.rsplit('.').next().unwrap_or_default().to_owned()
}

/// The attribute, found without a class's own `__getattr__` or `__getattribute__`.
pub fn generic_attribute<'py>(object: &Obj<'py>, name: &Bound<'py, PyString>) -> Option<Obj<'py>> {
    // SAFETY: both objects are alive, and the call returns a new reference or raises.
    let found = unsafe {
        Bound::from_owned_ptr_or_opt(
            object.py(),
            ffi::PyObject_GenericGetAttr(object.as_ptr(), name.as_ptr()),
        )
    };
    drop(take_exception(object.py()));
    found
}

/// Whether there is such an attribute. A missing one costs no `AttributeError`, as it does in PyO3.
pub fn has_attribute(object: &Obj<'_>, name: &Bound<'_, PyString>) -> bool {
    // SAFETY: both objects are alive, and the call leaves no exception.
    unsafe { ffi::PyObject_HasAttr(object.as_ptr(), name.as_ptr()) != 0 }
}

/// A new `int`.
#[inline(always)]
pub fn new_int(py: Python<'_>, value: i64) -> Result<Obj<'_>> {
    // SAFETY: the call returns a new reference or raises.
    unsafe { owned(py, ffi::PyLong_FromLongLong(value)) }
}

/// A new `float`.
#[inline(always)]
pub fn new_float(py: Python<'_>, value: f64) -> Result<Obj<'_>> {
    // SAFETY: the call returns a new reference or raises.
    unsafe { owned(py, ffi::PyFloat_FromDouble(value)) }
}

/// A new `str`, or a `UnicodeDecodeError` if `text` is not UTF-8.
pub fn new_str<'py>(py: Python<'py>, text: &[u8]) -> Result<Obj<'py>> {
    // SAFETY: the call checks and copies the bytes, and returns a new reference or raises.
    unsafe { owned(py, ffi::PyUnicode_FromStringAndSize(text.as_ptr().cast(), text.len() as _)) }
}

// PyO3's own constructors of the next five types panic when there is no memory.

/// A new interned `str`.
pub fn new_name<'py>(py: Python<'py>, name: &str) -> Result<Obj<'py>> {
    let mut name = new_str(py, name.as_bytes())?.into_ptr();
    // SAFETY: the call swaps our reference to a `str` for another.
    unsafe {
        ffi::PyUnicode_InternInPlace(&raw mut name);
        owned(py, name)
    }
}

/// A new `bytes`.
pub fn new_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> Result<Obj<'py>> {
    // SAFETY: the call copies the bytes, and returns a new reference or raises.
    unsafe { owned(py, ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as _)) }
}

/// A new, empty `dict`.
pub fn new_dict(py: Python<'_>) -> Result<Bound<'_, PyDict>> {
    // SAFETY: the call returns a new reference to a dict, or raises.
    unsafe { Ok(owned(py, ffi::PyDict_New())?.cast_into_unchecked()) }
}

/// A new `list`.
pub fn new_list<'py>(py: Python<'py>, items: Vec<Obj<'py>>) -> Result<Obj<'py>> {
    // SAFETY: every place of the new list takes over one reference before any Python can run.
    unsafe {
        let list = owned(py, ffi::PyList_New(items.len() as _))?;
        for (index, item) in (0..).zip(items) {
            ffi::PyList_SET_ITEM(list.as_ptr(), index, item.into_ptr());
        }
        Ok(list)
    }
}

/// A new `tuple`.
pub fn new_tuple<'py>(py: Python<'py>, items: &[Obj<'py>]) -> Result<Bound<'py, PyTuple>> {
    // SAFETY: as in `new_list`.
    unsafe {
        let tuple = owned(py, ffi::PyTuple_New(items.len() as _))?;
        for (index, item) in (0..).zip(items) {
            ffi::PyTuple_SET_ITEM(tuple.as_ptr(), index, item.clone().into_ptr());
        }
        Ok(tuple.cast_into_unchecked())
    }
}

/// `str(object)` for a name or a message, cut short if it is very long.
///
/// Never format an object with `Display` or `Debug`. Those swallow a Ctrl-C, even for a `str`.
pub fn text_of<T>(object: &Bound<'_, T>) -> Result<String> {
    let (object, py) = (object.as_any(), object.py());
    let text = object.str().or_error(py)?;
    match utf8(&text) {
        Err(error) if error.kind() == "UnicodeEncodeError" => {
            Ok(memory::brief(text.to_string_lossy()))
        }
        text => text.map(memory::brief),
    }
}

/// `operator.index(object)`, which is an exact `int`.
pub fn index<'py>(object: &Obj<'py>) -> Result<Obj<'py>> {
    // SAFETY: the call returns a new reference or raises.
    unsafe { owned(object.py(), ffi::PyNumber_Index(object.as_ptr())) }
}

/// The Python object that an opaque value carries.
pub fn host_object<'py>(py: Python<'py>, object: HostObject<'_>) -> Obj<'py> {
    // SAFETY: a `HostObject` is null or a live Python object.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, object.as_ptr().cast()) }
        .unwrap_or_else(|| py.None().into_bound(py))
}

/// The class that `named` names. The first use looks it up with `find`, and caches it for good.
#[inline]
pub fn named_class<'py>(
    py: Python<'py>,
    named: &NamedClass,
    find: fn(Python<'py>, &str) -> Result<TypeObj<'py>>,
) -> Result<Borrowed<'static, 'py, PyType>> {
    let class = match named.found() {
        Some(class) => class,
        None => {
            let class = NonNull::new(find(py, named.path())?.into_ptr().cast())
                .expect("an object is not null");
            // SAFETY: it is a class, whose reference is never given up.
            unsafe { named.remember(class) };
            class
        }
    };
    // SAFETY: whoever remembered the address promised a class that is never freed.
    Ok(unsafe { Borrowed::from_ptr(py, class.as_ptr().cast()).cast_unchecked() })
}

/// The dict in which extensions keep their state for this interpreter.
pub fn interpreter_dict(py: Python<'_>) -> Result<Obj<'_>> {
    // SAFETY: the thread is attached, and the interpreter keeps its dictionary.
    let dict = unsafe {
        Bound::from_borrowed_ptr_or_opt(
            py,
            ffi::PyInterpreterState_GetDict(ffi::PyInterpreterState_Get()),
        )
    };
    dict.ok_or_else(|| Error::new("MemoryError", ""))
}

/// The dict in which extensions keep their state for this thread.
pub fn thread_dict(py: Python<'_>) -> Result<Bound<'_, PyDict>> {
    // SAFETY: the thread is attached, and its state keeps its dictionary.
    let dict = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyThreadState_GetDict()) };
    dict.ok_or_else(|| Error::new("MemoryError", ""))?.cast_into().or_error(py)
}

/// Refuses a subinterpreter. dlbridge's classes, threads and exit are the whole process's.
pub fn check_main_interpreter(_: Python<'_>) -> Result<()> {
    // SAFETY: the thread is attached.
    if unsafe { ffi::PyInterpreterState_Get() == ffi::PyInterpreterState_Main() } {
        return Ok(());
    }
    Err(Error::new("ImportError", "dlbridge works only in the main interpreter"))
}

/// A capsule without a name around the address of a C function.
#[cfg(feature = "package")]
pub fn function_capsule(py: Python<'_>, function: *const ()) -> Result<Obj<'_>> {
    // SAFETY: a capsule with no name or destructor borrows nothing, and never follows its pointer.
    unsafe { owned(py, ffi::PyCapsule_New(function.cast_mut().cast(), ptr::null(), None)) }
}

/// What `threading.get_ident` gives on this thread, where that is known without Python.
#[cfg(feature = "logging")]
pub fn thread_ident() -> Option<usize> {
    #[cfg(unix)]
    // SAFETY: the call works on any thread at any time.
    return Some(unsafe { libc::pthread_self() } as usize);
    #[cfg(not(unix))]
    None
}
