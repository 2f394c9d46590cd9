//! Open instances: those of Rust classes that Python may derive from, or that its collector sees
//! into.
//!
//! For an instance of a subclass, or one that is collected, Rust gets a proxy, which holds the Python
//! object. That keeps the object's identity and attributes. It also leaves it the one owner of the
//! native instance, and so the one that shows the collector what is inside.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use dlbridge_core::for_python::{Holdings, Object, clear_instance};
use dlbridge_core::{Error, Result, Value};
use pyo3::Borrowed;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use super::Wrapper;
use super::class::{references, visit_all};
use super::life::with_slots_locked;
use crate::cpython::entry::attached;
use crate::cpython::{class_of, owned, sparing_exception};
use crate::runtime::{StrongRef, open_classes, release_value, runtime, without_gil_for};
use crate::{Obj, TypeObj, classes};

/// The layout of an open instance, and of its `Contents`. Other copies read up to `contents`.
#[repr(C)]
pub(super) struct OpenWrapper {
    wrapper: Wrapper,
    /// Whether the wrapper has its value. An instance of a subclass gets it in `__init__`.
    is_filled: AtomicBool,
    /// The `Contents` of an instance that the collector sees into; owned, or null.
    ///
    /// It is an object of its own so that a subclass's `__del__` cannot replace its finalizer.
    contents: *mut PyObject,
    /// In a `Contents`, its instance for as long as that lives; not owned.
    instance: *mut OpenWrapper,
}

/// Whether `class` is the class of a Rust struct and is open. Its subclasses are not.
#[inline]
pub(crate) fn is_open_class(class: &TypeObj<'_>) -> bool {
    // SAFETY: the class is alive.
    let dealloc = unsafe { (*class.as_type_ptr()).tp_dealloc };
    dealloc.is_some_and(|dealloc| ptr::fn_addr_eq(dealloc, open_classes().dealloc))
}

/// The open class that `class` is, or derives from.
#[inline]
pub(crate) fn open_base<'py>(class: &TypeObj<'py>) -> Option<TypeObj<'py>> {
    let mut class = class.as_borrowed();
    while !is_open_class(&class) {
        // SAFETY: a live class keeps alive the base whose layout it has, and `object` has none.
        class = unsafe {
            let base = (*class.as_type_ptr()).tp_base;
            Borrowed::from_ptr_or_opt(class.py(), base.cast())?.cast_unchecked()
        };
    }
    Some(class.to_owned())
}

fn fields(object: &Obj<'_>) -> Option<*mut OpenWrapper> {
    open_base(&class_of(object)).map(|_| object.as_ptr().cast())
}

/// The native instance in `object`, if that is open and has been given one.
pub(crate) fn open_instance<'a>(object: &'a Obj<'_>) -> Option<&'a Object> {
    // SAFETY: once the flag is set, the value does not change while the wrapper lives.
    fields(object).and_then(|open| unsafe {
        (*open).is_filled.load(Ordering::Acquire).then(|| (*open).wrapper.value.as_object())?
    })
}

/// What Rust holds for `object`, if that is open and has a native instance.
pub(crate) fn open_value(object: &Obj<'_>) -> Option<Value> {
    let instance = open_instance(object)?;
    // SAFETY: `open_instance` has checked the layout, and the field no longer changes.
    let is_collected = !unsafe { (*object.as_ptr().cast::<OpenWrapper>()).contents }.is_null();
    // Revision 0 would give the bare instance back as one of a class of its own making.
    if !is_collected && is_open_class(&class_of(object)) && runtime().has_revision_1() {
        return Some(instance.clone().into());
    }
    // SAFETY: the owner is a reference to the object, which keeps the instance.
    Some(unsafe { Value::proxy(object.as_ptr().cast(), instance, StrongRef::new(object.clone())) })
}

/// An object of the open `class` that has no value yet.
pub(crate) fn allocate<'py>(class: &TypeObj<'py>) -> Result<Obj<'py>> {
    assert!(open_base(class).is_some());
    // SAFETY: the memory is zeroed, which is a valid state of every field.
    unsafe {
        let object = owned(class.py(), ffi::PyType_GenericAlloc(class.as_type_ptr(), 0))?;
        #[cfg(Py_GIL_DISABLED)]
        ffi::PyUnstable_EnableTryIncRef(object.as_ptr());
        Ok(object)
    }
}

/// Gives `object` its `value`. It fails if the object has one.
pub(crate) fn fill(object: &Obj<'_>, value: Value) -> Result<()> {
    let (py, mut value) = (object.py(), Some(value));
    let filled = fill_from(object, &mut value);
    value.into_iter().for_each(|unused| release_value(py, unused));
    filled
}

fn fill_from(object: &Obj<'_>, value: &mut Option<Value>) -> Result<()> {
    let base = open_base(&class_of(object)).expect("only an open instance is filled");
    // SAFETY: the class is alive.
    let is_collected = unsafe { ffi::PyType_IS_GC(base.as_type_ptr()) } != 0;
    let contents = is_collected.then(|| allocate(&classes::contents_class(object.py())?));
    let (mut contents, open) = (contents.transpose()?, object.as_ptr().cast::<OpenWrapper>());
    // SAFETY: both objects are open. Nothing reads the fields of one that is not filled, except for
    // the collector, which cannot run here.
    with_slots_locked(|| unsafe {
        if (*open).is_filled.load(Ordering::Relaxed) {
            return Err(Error::type_error("the object's Rust struct has been made already"));
        }
        (*open).wrapper.value = ManuallyDrop::new(value.take().unwrap_or_default());
        if let Some(contents) = contents.take() {
            (*contents.as_ptr().cast::<OpenWrapper>()).instance = open;
            (*open).contents = contents.into_ptr();
        }
        (*open).is_filled.store(true, Ordering::Release);
        Ok(())
    })
}

/// Frees the memory of an open wrapper, and drops its `value`.
///
/// # Safety
/// `object` must be dead and untracked, and have given up its value.
pub(super) unsafe fn free(py: Python<'_>, object: *mut PyObject, value: Value) {
    // SAFETY: the caller's promise. A subclass may have put more in front of the object, so its
    // class frees it.
    unsafe {
        let (class, contents) = (ffi::Py_TYPE(object), (*object.cast::<OpenWrapper>()).contents);
        if !contents.is_null() {
            (*contents.cast::<OpenWrapper>()).instance = ptr::null_mut();
        }
        (*class).tp_free.inspect(|free| free(object.cast()));
        ffi::Py_XDECREF(contents);
        ffi::Py_DECREF(class.cast());
    }
    release_in_turn(py, value);
}

/// Drops `value`, but not inside many such drops. A long chain of instances would end the stack.
fn release_in_turn(py: Python<'_>, value: Value) {
    const DEEPEST: usize = 16;
    thread_local!(static DROPS: RefCell<(usize, Vec<Value>)> = RefCell::default());
    let (mut next, is_usable) = (Some(value), DROPS.try_with(|_| ()).is_ok());
    if !is_usable {
        return next.into_iter().for_each(|value| release_value(py, value));
    }
    DROPS.with_borrow_mut(|(depth, waiting)| {
        waiting.extend(next.take_if(|_| *depth >= DEEPEST));
        *depth += 1;
    });
    while let Some(value) = next {
        release_value(py, value);
        next = DROPS.with_borrow_mut(|(_, waiting)| waiting.pop());
    }
    DROPS.with_borrow_mut(|(depth, _)| *depth -= 1);
}

/// The native instance that `contents` stands for, unless something else holds that too.
///
/// # Safety
/// `contents` must be a live open wrapper, and the thread must stay attached for `'a`.
unsafe fn sole_instance<'a>(contents: *mut PyObject) -> Option<&'a Object> {
    // SAFETY: the field is null or a filled wrapper, which clears it before it goes.
    let open = unsafe { (*contents.cast::<OpenWrapper>()).instance.as_ref() }?;
    open.wrapper.value.as_object().filter(|instance| instance.is_unique())
}

/// The `tp_traverse` of open instances and of their `Contents`.
pub(super) unsafe extern "C" fn traverse(
    object: *mut PyObject,
    visit: ffi::visitproc,
    argument: *mut std::ffi::c_void,
) -> c_int {
    // SAFETY: Python passes a live wrapper, and a visitor that takes any object. The holdings keep
    // their references alive.
    unsafe {
        let own = [ffi::Py_TYPE(object).cast(), (*object.cast::<OpenWrapper>()).contents];
        // A finalizer runs only once, and after that it cannot drop the struct in time.
        let of = |instance| Holdings::of(instance, ffi::PyObject_GC_IsFinalized(object) == 0);
        let holdings = sole_instance(object).map(of).unwrap_or_default();
        let held = holdings.leaves.iter().flat_map(|leaf| references(leaf));
        visit_all(own.into_iter().chain(held), visit, argument)
    }
}

/// The `tp_finalize` of `Contents`. A destructor may call what its struct holds, so it must run
/// before the collector takes those objects apart.
pub(super) unsafe extern "C" fn finalize(contents: *mut PyObject) {
    let is_urgent = |instance: &&Object| {
        let holdings = Holdings::of(instance, true);
        holdings.has_destructor && !holdings.leaves.is_empty()
    };
    // SAFETY: Python passes a live `Contents`, with the GIL.
    unsafe { attached(|py| drop_struct(py, sole_instance(contents).filter(is_urgent).cloned())) }
}

/// The `tp_clear` of `Contents`.
pub(super) unsafe extern "C" fn clear(contents: *mut PyObject) -> c_int {
    // SAFETY: as in `finalize`.
    unsafe { attached(|py| drop_struct(py, sole_instance(contents).cloned())) };
    0
}

fn drop_struct(py: Python<'_>, instance: Option<Object>) {
    let Some(instance) = instance else { return };
    sparing_exception(py, || without_gil_for(py, instance, |instance| clear_instance(&instance)));
}
