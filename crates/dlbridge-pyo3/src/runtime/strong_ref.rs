//! Owners of Python state that can be dropped on any thread without waiting.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_core::for_python::{Kept, Role, Scratch, Work, catch_panic};
use dlbridge_core::{Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{Borrowed, ffi};

use super::borrowed::callbacks;
use super::release::{Deferred, when_attached};
use crate::cpython::entry::{argument, attached};
use crate::cpython::sparing_exception;
use crate::runtime::{release_value, runtime};
use crate::{Obj, TypeObj};

/// A strong reference that any thread may drop. Without the GIL, the release goes into the queue
/// that all extensions share, whereas PyO3's `Py` waits for the next call into its own extension.
#[repr(transparent)]
pub(crate) struct StrongRef(NonNull<ffi::PyObject>);

// SAFETY: the object is only touched with the GIL.
unsafe impl Send for StrongRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for StrongRef {}

impl StrongRef {
    #[inline]
    pub fn new(object: Obj<'_>) -> Self {
        // SAFETY: a `Bound` is never null.
        Self(unsafe { NonNull::new_unchecked(object.into_ptr()) })
    }

    #[inline]
    pub fn bind<'py>(&self, _: Python<'py>) -> &Obj<'py> {
        // SAFETY: `Bound` is transparent over the same pointer, and the thread is attached.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }

    /// Makes a value that carries `object` as it is.
    #[inline]
    pub fn opaque(object: Obj<'_>) -> Value {
        Self::carrying(object, Role::PLAIN)
    }

    /// Like [`StrongRef::opaque`], but another library gets what the object's protocol gives.
    pub fn adaptable(object: Obj<'_>) -> Value {
        Self::carrying(object, Role::ADAPTABLE)
    }

    #[inline]
    fn carrying(object: Obj<'_>, role: Role) -> Value {
        let handle = object.as_ptr().cast();
        // SAFETY: the value's owner has a strong reference to the same object, so that stays alive.
        unsafe { Value::opaque(handle, role, HeldObject::new(object)) }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut ffi::PyObject {
        self.0.as_ptr()
    }
}

unsafe extern "C" fn release(object: *mut c_void) {
    // SAFETY: the reference was a `StrongRef`'s, and the thread is attached.
    unsafe { ffi::Py_DECREF(object.cast()) }
}

impl Drop for StrongRef {
    #[inline]
    fn drop(&mut self) {
        extern "C" fn nothing(_: *mut c_void) {}
        // SAFETY: the reference is ours to give up.
        unsafe { Deferred::new(nothing, ptr::null_mut(), self.as_ptr()) }.run_when_attached();
    }
}

/// The owner of an opaque value. Every copy of dlbridge reads that of an unconverted one.
#[repr(C)]
pub(crate) struct HeldObject {
    object: StrongRef,
    /// The class that tensors go to the object's methods as.
    pub tensor_class: OnceClass,
}

impl HeldObject {
    fn new(object: Obj<'_>) -> Self {
        // Rust can call the object's methods, as it can a callback.
        callbacks::add();
        Self { object: StrongRef::new(object), tensor_class: OnceClass::new() }
    }

    /// Makes a value that carries `object`, and that converts it when it is read.
    pub fn unconverted(object: Obj<'_>) -> Value {
        let handle = object.as_ptr().cast();
        // SAFETY: the owner keeps the object alive, and is the one that `of` expects.
        unsafe { Value::opaque(handle, Role::UNCONVERTED, Self::new(object)) }
    }

    /// The owner of `value`, if that is unconverted.
    pub fn of(value: &ValueRef) -> Option<&Self> {
        // SAFETY: only `unconverted` makes such a value, and the snapshot of the ABI keeps this
        // struct's layout as it is.
        unsafe { value.owner_of_unconverted() }
    }
}

impl Drop for HeldObject {
    fn drop(&mut self) {
        callbacks::remove();
    }
}

/// A share in some memory of a framework, which keeps it from being freed.
///
/// A reference to a tensor is not enough for that, since the tensor can be given other memory.
#[repr(C)]
pub(crate) struct Anchor {
    release: Work,
    state: *mut c_void,
}

// SAFETY: the state is only used to release it, which `new` lets any attached thread do.
unsafe impl Send for Anchor {}
// SAFETY: as for `Send`.
unsafe impl Sync for Anchor {}

impl Anchor {
    /// # Safety
    /// `release(state)` must be sound to run once, on any attached thread.
    #[inline]
    pub unsafe fn new(release: Work, state: *mut c_void) -> Self {
        Self { release, state }
    }

    /// For memory that lives as long as `owner`.
    #[inline]
    pub fn object(owner: Obj<'_>) -> Self {
        Self { release, state: owner.into_ptr().cast() }
    }

    /// The owner of a tensor: this anchor, and one reference to the tensor's origin.
    #[inline]
    pub fn with_origin(self, origin: &Obj<'_>) -> impl Send + Sync + use<> {
        struct Both(ManuallyDrop<(Anchor, StrongRef)>);
        impl Drop for Both {
            #[inline]
            fn drop(&mut self) {
                let (Anchor { release, state }, origin) = &*self.0;
                // SAFETY: as for dropping each; this way they share one entry in the queue.
                unsafe { Deferred::new(*release, *state, origin.as_ptr()) }.run_when_attached();
            }
        }
        Both(ManuallyDrop::new((self, StrongRef::new(origin.clone()))))
    }
}

impl Drop for Anchor {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the promise of `new`.
        unsafe { when_attached(self.release, self.state) }
    }
}

/// Drops a `T` only with the GIL, and with no exception pending.
///
/// Producers' deleters may assume the GIL, wait for it, or crash once Python has exited.
#[repr(transparent)]
pub(crate) struct DropAttached<T: Send>(ManuallyDrop<Box<T>>);

impl<T: Send> DropAttached<T> {
    pub fn new(value: Box<T>) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send> std::ops::Deref for DropAttached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for DropAttached<T> {
    fn drop(&mut self) {
        unsafe extern "C" fn release_box<T>(value: *mut c_void) {
            // SAFETY: the box was ours, and the thread is attached.
            unsafe { attached(|py| quietly(py, || drop(Box::from_raw(value.cast::<T>())))) }
        }
        // SAFETY: the box is not used again, and its contents are `Send`.
        unsafe {
            when_attached(release_box::<T>, Box::into_raw(ManuallyDrop::take(&mut self.0)).cast())
        }
    }
}

/// Runs `work` with the GIL: now if the thread has it, else soon, and after Python's exit never.
pub(crate) fn run_when_attached(work: impl FnOnce(Python<'_>) + Send + 'static) {
    deferred(work).run_when_attached();
}

/// Leaves `work` for a later drain even if the thread has the GIL, and sees to it that one comes.
pub(crate) fn run_later(work: impl FnOnce(Python<'_>) + Send + 'static) {
    (runtime().defer)(deferred(work));
    runtime().schedule_sweep();
}

pub(super) fn deferred<F: FnOnce(Python<'_>) + Send + 'static>(work: F) -> Deferred {
    unsafe extern "C" fn run<F: FnOnce(Python<'_>)>(work: *mut c_void) {
        // SAFETY: the box is ours, and the thread is attached.
        unsafe { attached(|py| quietly(py, || Box::from_raw(work.cast::<F>())(py))) }
    }
    // SAFETY: `run` matches its argument, which is `Send`.
    unsafe { Deferred::new(run::<F>, Box::into_raw(Box::new(work)).cast(), ptr::null_mut()) }
}

/// Runs clean-up code, which must neither panic into C nor disturb an exception that is pending.
fn quietly(py: Python<'_>, body: impl FnOnce()) {
    let body = || {
        body();
        Ok(())
    };
    let _ = sparing_exception(py, || catch_panic(body));
}

/// A strong reference to a class that is set at most once. It has the layout of a pointer.
#[repr(transparent)]
#[derive(Default)]
pub(crate) struct OnceClass(AtomicPtr<ffi::PyObject>);

impl OnceClass {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub fn get<'py>(&self, py: Python<'py>) -> Option<Borrowed<'_, 'py, PyType>> {
        // SAFETY: the word is null or a class that it keeps alive for as long as `self`.
        unsafe { Some(Borrowed::from_ptr_or_opt(py, self.as_ptr())?.cast_unchecked()) }
    }

    /// Sets the class, unless there is one.
    pub fn set(&self, class: TypeObj<'_>) {
        let set = self.0.compare_exchange(
            ptr::null_mut(),
            class.as_ptr(),
            Ordering::AcqRel,
            Ordering::Acquire,
        );
        if set.is_ok() {
            std::mem::forget(class);
        }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut ffi::PyObject {
        self.0.load(Ordering::Acquire)
    }
}

impl Drop for OnceClass {
    fn drop(&mut self) {
        drop(NonNull::new(*self.0.get_mut()).map(StrongRef));
    }
}

/// A call's scratch space, which begins and ends on an attached thread.
///
/// What it keeps can therefore be released at its end without asking whether the GIL is held.
#[derive(Clone, Copy)]
pub(crate) struct AttachedScratch<'a>(Python<'a>, &'a Scratch);

impl<'a> AttachedScratch<'a> {
    #[inline(always)]
    pub fn with<R>(py: Python<'_>, body: impl FnOnce(AttachedScratch<'_>) -> R) -> R {
        Scratch::with(
            #[inline(always)]
            |scratch| body(AttachedScratch(py, scratch)),
        )
    }

    /// Like [`AttachedScratch::with`], but what is kept lasts until the second result is dropped.
    pub fn lasting<R>(
        py: Python<'_>,
        body: impl FnOnce(AttachedScratch<'_>) -> R,
    ) -> (R, Option<DropAttached<Kept>>) {
        // SAFETY: what a frame keeps in such a space needs the GIL, but no particular thread.
        let (result, kept) = unsafe { Scratch::lasting(|it| body(AttachedScratch(py, it))) };
        (result, kept.map(|kept| DropAttached::new(Box::new(kept))))
    }

    #[inline(always)]
    pub fn py(self) -> Python<'a> {
        self.0
    }

    #[inline(always)]
    pub fn scratch(self) -> &'a Scratch {
        self.1
    }

    /// Keeps `object` alive until the end.
    #[inline]
    pub fn keep<T>(self, object: &Bound<'_, T>) -> &'a Bound<'a, T> {
        struct KeptObject(*mut ffi::PyObject);
        impl Drop for KeptObject {
            fn drop(&mut self) {
                // SAFETY: the reference is ours, and the scratch space ends on an attached thread.
                unsafe { ffi::Py_DECREF(self.0) }
            }
        }
        // SAFETY: it is the same object, which the scratch space keeps for `'a`.
        unsafe { argument(self.0, &self.1.keep(KeptObject(object.clone().into_ptr())).0) }
    }

    /// Keeps `value` alive until the end, and then drops it through [`release_value`].
    #[inline]
    pub fn keep_value(self, value: Value) -> &'a ValueRef {
        struct KeptValue(Value);
        impl Drop for KeptValue {
            #[inline]
            fn drop(&mut self) {
                // SAFETY: the scratch space ends on an attached thread.
                unsafe { attached(|py| release_value(py, std::mem::take(&mut self.0))) }
            }
        }
        &self.1.keep(KeptValue(value)).0
    }
}
