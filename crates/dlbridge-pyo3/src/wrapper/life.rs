//! How wrappers are made and freed, and their identity.
//!
//! An object of ours remembers its wrapper, so that it arrives as the same Python object while
//! that lives.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_core::for_python::Unpacked;
use dlbridge_core::{Result, Value};
use pyo3::ffi;
use pyo3::prelude::*;

use super::{Wrapper, open};
use crate::call::CallWrapper;
use crate::cpython::entry::{attached, vectorcall};
use crate::cpython::{FreeList, owned};
use crate::runtime::{release_value, runtime};
use crate::{Obj, TensorClass, TypeObj};

/// The memory of dead wrappers, indexed by whether it has the garbage collector's header.
static SPARE_MEMORY: [FreeList<ffi::PyObject, 16>; 2] = [const { FreeList::new() }; 2];

/// The wrapper that `value` remembers, or else a new one, which it will.
///
/// # Safety
/// `build` must make a wrapper of its argument, of that value's class and for `tensor_class`.
#[inline(always)]
pub(super) unsafe fn remembered_or_new<'py>(
    py: Python<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
    build: impl FnOnce(Value) -> Result<Obj<'py>>,
) -> Result<Obj<'py>> {
    // SAFETY: the caller's promise. Only this module uses the slot. The slot lasts as long as the
    // value, which the new wrapper keeps.
    unsafe {
        let slot = value.as_object().and_then(|object| object.wrapper_slot());
        let Some(slot) = slot.map(|slot| &*ptr::from_ref(slot)) else {
            return build(value);
        };
        if let Some(live) = with_slots_locked(|| live_wrapper(py, slot)) {
            let hands_out_that_class = tensor_class.is_none_or(|class| {
                !value.as_object().is_some_and(|native| native.may_hold_tensors())
                    || (*live.as_ptr().cast::<Wrapper>()).tensor_class == class.as_ptr()
            });
            return if hands_out_that_class { Ok(live) } else { build(value) };
        }
        let new = build(value)?;
        // Allocating can collect garbage, which can run Python, which can wrap this value.
        let winner = with_slots_locked(|| {
            live_wrapper(py, slot).or_else(|| {
                slot.store(new.as_ptr().cast(), Ordering::Release);
                None
            })
        });
        Ok(winner.unwrap_or(new))
    }
}

/// Orders all changes to wrapper slots. With a GIL, that does.
#[inline]
pub(super) fn with_slots_locked<R>(section: impl FnOnce() -> R) -> R {
    static LOCK: dlbridge_core::for_python::SpinLock = dlbridge_core::for_python::SpinLock::new();
    if cfg!(Py_GIL_DISABLED) { LOCK.with(section) } else { section() }
}

/// # Safety
/// The slots must be locked.
#[inline]
unsafe fn live_wrapper<'py>(py: Python<'py>, slot: &AtomicPtr<c_void>) -> Option<Obj<'py>> {
    let wrapper = NonNull::new(slot.load(Ordering::Acquire))?.cast::<ffi::PyObject>().as_ptr();
    // SAFETY: a wrapper leaves the slot, under the lock, before its memory goes.
    unsafe {
        #[cfg(Py_GIL_DISABLED)]
        return (ffi::PyUnstable_TryIncRef(wrapper) != 0)
            .then(|| Bound::from_owned_ptr(py, wrapper));
        // Near the stack's limit, Python puts off the destruction of an object that is already dead.
        #[cfg(not(Py_GIL_DISABLED))]
        (ffi::Py_REFCNT(wrapper) > 0).then(|| Bound::from_borrowed_ptr(py, wrapper))
    }
}

/// # Safety
/// `class` must be a wrapper class.
#[inline(always)]
pub(super) unsafe fn build<'py>(
    class: &TypeObj<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
) -> Result<Obj<'py>> {
    let is_wanted = may_be_in_a_cycle(&value);
    // SAFETY: the caller's promise. The new wrapper is complete, and not yet tracked.
    unsafe {
        let wrapper = build_untracked(class, value, tensor_class)?;
        if is_wanted && ffi::PyType_IS_GC(class.as_type_ptr()) != 0 {
            ffi::PyObject_GC_Track(wrapper.as_ptr().cast());
        }
        Ok(wrapper)
    }
}

/// A wrapper that the garbage collector does not know of.
///
/// # Safety
/// `class` must be a wrapper class.
#[inline(always)]
pub(super) unsafe fn build_untracked<'py>(
    class: &TypeObj<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
) -> Result<Obj<'py>> {
    // SAFETY: the caller's promise. All wrappers have one size, so spare memory fits if it has the
    // right header. Every field is written.
    unsafe {
        let (py, class) = (class.py(), class.as_type_ptr());
        let is_collected = ffi::PyType_IS_GC(class) != 0;
        let object = match SPARE_MEMORY[usize::from(is_collected)].pop(py) {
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
        Ok(object)
    }
}

/// Most tensors have no origin, or one that can hold no reference, and the collector skips those.
#[inline(always)]
fn may_be_in_a_cycle(value: &Value) -> bool {
    let Unpacked::Tensor(tensor) = value.unpack() else { return true };
    // SAFETY: a tensor that has references to its origin keeps it alive.
    tensor.origin_references() != 0
        && unsafe { ffi::PyType_IS_GC(ffi::Py_TYPE(tensor.origin().cast())) } != 0
}

pub(crate) unsafe extern "C" fn dealloc<const IS_OPEN: bool>(object: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, with the GIL, on a wrapper that `build` filled.
    unsafe { attached(|py| destroy::<IS_OPEN>(py, object)) }
}

/// # Safety
/// `object` must be a wrapper whose count has fallen to zero.
#[inline(always)]
unsafe fn destroy<const IS_OPEN: bool>(py: Python<'_>, object: *mut ffi::PyObject) {
    // SAFETY: the caller's promise.
    unsafe {
        let (class, wrapper) = (ffi::Py_TYPE(object), object.cast::<Wrapper>());
        let (value, tensor_class) =
            (ManuallyDrop::take(&mut (*wrapper).value), (*wrapper).tensor_class);
        let is_tensor = runtime().tensor_class(py).is_some_and(|it| it.as_type_ptr() == class);
        let slot = value.as_object().and_then(|native| {
            if is_tensor { Some(native.own_wrapper_slot()) } else { native.wrapper_slot() }
        });
        // First of all, since the callbacks of weak references could ask for the wrapper.
        if let Some(slot) = slot {
            with_slots_locked(|| {
                if slot.load(Ordering::Acquire) == object.cast() {
                    slot.store(ptr::null_mut(), Ordering::Release);
                }
            });
        }
        let is_collected = ffi::PyType_IS_GC(class) != 0;
        if is_collected {
            ffi::PyObject_GC_UnTrack(object.cast());
        }
        if cfg!(Py_GIL_DISABLED) || !(*wrapper).weak_references.is_null() {
            ffi::PyObject_ClearWeakRefs(object);
        }
        if IS_OPEN {
            return open::free(py, object, value);
        }
        if !SPARE_MEMORY[usize::from(is_collected)].push(py, NonNull::new_unchecked(object)) {
            let free = if is_collected { ffi::PyObject_GC_Del } else { ffi::PyObject_Free };
            free(object.cast());
        }
        ffi::Py_DECREF(class.cast());
        ffi::Py_XDECREF(tensor_class);
        // Most wrappers are of tensors, whose owners let the GIL go themselves if they may wait.
        if !is_tensor {
            release_value(py, value);
        }
    }
}
