//! How wrappers are made and freed, and their identity.
//!
//! An object of ours remembers its wrapper, so that it arrives as the same Python object while
//! that lives. When Python drops the wrapper and the object lives on, the wrapper's memory stays
//! parked with the object, and the next trip revives it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_core::for_python::OrphanedWrapper;
use dlbridge_core::{Result, Value};
use pyo3::ffi;
use pyo3::prelude::*;

use super::Wrapper;
use crate::call::CallWrapper;
use crate::cpython::entry::{attached, vectorcall};
use crate::cpython::{FreeList, owned};
use crate::runtime::{release_value, runtime, when_attached};
use crate::{Obj, TensorClass, TypeObj};

/// Marks an address in a wrapper slot as parked memory rather than a live wrapper.
const PARKED: usize = 1;

/// The memory of dead wrappers that the collector does not know.
static SPARE_MEMORY: FreeList<ffi::PyObject, 16> = FreeList::new();

/// The wrapper that `value` remembers, or else a new one, which it will.
///
/// # Safety
/// `class` must be the wrapper class of `value`.
#[inline(always)]
pub(super) unsafe fn remembered_or_new<'py>(
    class: &TypeObj<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
) -> Result<Obj<'py>> {
    let py = class.py();
    // SAFETY: the caller's promise. Only this module uses the slot, and `free_parked` frees what it
    // leaves there. The slot lasts as long as the value, which the new wrapper keeps.
    unsafe {
        let slot = value.as_object().and_then(|object| object.wrapper_slot());
        let Some(slot) = slot.map(|slot| &*ptr::from_ref(slot)) else {
            return build(class, value, tensor_class, None);
        };
        let memory = match with_slots_locked(|| claim(py, slot)) {
            Ok(live)
                if tensor_class.is_none()
                    || !value.as_object().is_some_and(|native| native.may_hold_tensors())
                    || (*live.as_ptr().cast::<Wrapper>()).tensor_class
                        == tensor_class.map_or(ptr::null_mut(), |class| class.as_ptr()) =>
            {
                return Ok(live);
            }
            // The remembered wrapper would hand out tensors of another class.
            Ok(_) => return build(class, value, tensor_class, None),
            Err(parked) => parked,
        };
        let new = build(class, value, tensor_class, memory)?;
        // Allocating can collect garbage, which can run Python, which can wrap this value.
        let (winner, unused) = with_slots_locked(|| match claim(py, slot) {
            Ok(live) => (Some(live), None),
            Err(parked) => {
                slot.store(new.as_ptr().cast(), Ordering::Release);
                (None, parked)
            }
        });
        unused.inspect(|memory| free(memory.as_ptr().cast()));
        Ok(winner.unwrap_or(new))
    }
}

/// Orders all changes to wrapper slots. With a GIL, that does.
#[inline]
fn with_slots_locked<R>(section: impl FnOnce() -> R) -> R {
    static LOCK: dlbridge_core::for_python::SpinLock = dlbridge_core::for_python::SpinLock::new();
    if cfg!(Py_GIL_DISABLED) { LOCK.with(section) } else { section() }
}

/// The live wrapper in `slot`, or else the memory that was parked there.
///
/// # Safety
/// The slots must be locked.
#[inline]
unsafe fn claim<'py>(
    py: Python<'py>,
    slot: &AtomicPtr<c_void>,
) -> Result<Obj<'py>, Option<NonNull<ffi::PyObject>>> {
    let word = slot.load(Ordering::Acquire).cast::<ffi::PyObject>();
    if word.is_null() {
        return Err(None);
    }
    if word.addr() & PARKED != 0 {
        slot.store(ptr::null_mut(), Ordering::Release);
        return Err(NonNull::new(word.map_addr(|address| address & !PARKED)));
    }
    // SAFETY: a wrapper leaves the slot, under the lock, before its memory goes.
    unsafe {
        #[cfg(Py_GIL_DISABLED)]
        return (ffi::PyUnstable_TryIncRef(word) != 0)
            .then(|| Bound::from_owned_ptr(py, word))
            .ok_or(None);
        // Near the stack's limit, Python puts off the destruction of an object that is already dead.
        #[cfg(not(Py_GIL_DISABLED))]
        (ffi::Py_REFCNT(word) > 0).then(|| Bound::from_borrowed_ptr(py, word)).ok_or(None)
    }
}

/// # Safety
/// `class` must be a wrapper class, and `memory` that of a dead
/// wrapper of `class`.
#[inline(always)]
pub(super) unsafe fn build<'py>(
    class: &TypeObj<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
    memory: Option<NonNull<ffi::PyObject>>,
) -> Result<Obj<'py>> {
    // SAFETY: the caller's promise. Every field is written before the collector sees the object.
    unsafe {
        let (py, class) = (class.py(), class.as_type_ptr());
        let is_collected = ffi::PyType_IS_GC(class) != 0;
        let spare = || if is_collected { None } else { SPARE_MEMORY.pop(py) };
        let object = match memory.or_else(spare) {
            Some(memory) => ffi::PyObject_Init(memory.as_ptr(), class),
            None if is_collected => ffi::PyObject_GC_New(class),
            None => ffi::PyObject_New(class),
        };
        let object = owned(py, object)?;
        let wrapper = object.as_ptr().cast::<Wrapper>();
        (&raw mut (*wrapper).value).write(ManuallyDrop::new(value));
        (*wrapper).tensor_class =
            tensor_class.map_or(ptr::null_mut(), |class| class.to_owned().into_ptr());
        (*wrapper).vectorcall = Some(vectorcall::<CallWrapper>);
        (*wrapper).weak_references = ptr::null_mut();
        #[cfg(Py_GIL_DISABLED)]
        ffi::PyUnstable_EnableTryIncRef(object.as_ptr());
        if is_collected {
            ffi::PyObject_GC_Track(object.as_ptr().cast());
        }
        Ok(object)
    }
}

/// # Safety
/// `memory` must be a dead wrapper's, and the thread attached. Its class is never freed.
#[inline]
unsafe extern "C" fn free(memory: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe {
        if ffi::PyType_IS_GC(ffi::Py_TYPE(memory.cast())) != 0 {
            ffi::PyObject_GC_Del(memory)
        } else if let Some(memory) = NonNull::new(memory.cast())
            && !attached(|py| SPARE_MEMORY.push(py, memory))
        {
            ffi::PyObject_Free(memory.as_ptr().cast())
        }
    }
}

pub(crate) extern "C" fn free_parked(word: OrphanedWrapper) {
    // SAFETY: a live wrapper keeps its object alive, so a dead object's word is parked memory.
    unsafe { when_attached(free, word.into_raw().as_ptr().map_addr(|address| address & !PARKED)) }
}

pub(crate) unsafe extern "C" fn dealloc(object: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, with the GIL, on a wrapper that `build` filled.
    unsafe { attached(|py| destroy(py, object)) }
}

/// # Safety
/// `object` must be a wrapper whose count has fallen to zero.
#[inline(always)]
unsafe fn destroy(py: Python<'_>, object: *mut ffi::PyObject) {
    // SAFETY: the caller's promise.
    unsafe {
        let (class, wrapper) = (ffi::Py_TYPE(object), object.cast::<Wrapper>());
        let (value, tensor_class) =
            (ManuallyDrop::take(&mut (*wrapper).value), (*wrapper).tensor_class);
        let is_tensor = runtime().tensor_class(py).is_some_and(|it| it.as_type_ptr() == class);
        let slot = value.as_object().and_then(|native| {
            if is_tensor { Some(native.own_wrapper_slot()) } else { native.wrapper_slot() }
        });
        let replace = |old: *mut ffi::PyObject, new: *mut ffi::PyObject| {
            slot.is_some_and(|slot| {
                with_slots_locked(|| {
                    let matches = slot.load(Ordering::Acquire) == old.cast();
                    matches.then(|| slot.store(new.cast(), Ordering::Release)).is_some()
                })
            })
        };
        // First of all, since the callbacks of weak references could ask for the wrapper.
        let was_remembered = replace(object, ptr::null_mut());
        if ffi::PyType_IS_GC(class) != 0 {
            ffi::PyObject_GC_UnTrack(object.cast());
        }
        if cfg!(Py_GIL_DISABLED) || !(*wrapper).weak_references.is_null() {
            ffi::PyObject_ClearWeakRefs(object);
        }
        let lives_on =
            was_remembered && value.as_object().is_some_and(|native| native.strong_count() > 1);
        if !(lives_on && replace(ptr::null_mut(), object.map_addr(|address| address | PARKED))) {
            free(object.cast());
        }
        ffi::Py_DECREF(class.cast());
        ffi::Py_XDECREF(tensor_class);
        // A tensor's owner never waits, and most wrappers are of tensors.
        if !is_tensor {
            release_value(py, value);
        }
    }
}
