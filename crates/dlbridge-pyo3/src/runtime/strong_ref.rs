//! Owners of Python state that can be dropped on any thread without waiting.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use dlbridge_core::internal::catch_panic;
use pyo3::{Python, ffi};

use super::release::{when_attached, when_attached_and_release};
use crate::Obj;
use crate::cpython::sparing_exception;

/// A strong reference. Unlike PyO3's `Py`, it is released promptly by any extension's next call.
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
        // SAFETY: the reference is ours to give up.
        unsafe { when_attached(release, self.as_ptr().cast()) }
    }
}

/// Two strong references that are released together.
pub(crate) struct StrongRefPair(ManuallyDrop<[StrongRef; 2]>);

impl StrongRefPair {
    #[inline]
    pub fn new(first: Obj<'_>, second: Obj<'_>) -> Self {
        Self(ManuallyDrop::new([StrongRef::new(first), StrongRef::new(second)]))
    }
}

impl Drop for StrongRefPair {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both references are ours to give up.
        unsafe { when_attached_and_release(release, self.0[0].as_ptr().cast(), self.0[1].as_ptr()) }
    }
}

/// Drops a `T` only with the GIL, and with no exception pending.
///
/// Producers' deleters may assume the GIL, wait for it, or crash once Python has exited.
pub(crate) struct DropAttached<T: Send>(ManuallyDrop<Box<T>>);

impl<T: Send> DropAttached<T> {
    pub fn new(value: Box<T>) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send> Drop for DropAttached<T> {
    fn drop(&mut self) {
        unsafe extern "C" fn release_box<T>(value: *mut c_void) {
            // SAFETY: the box was ours, and the thread is attached.
            let (py, value) =
                unsafe { (Python::assume_attached(), Box::from_raw(value.cast::<T>())) };
            let release = || {
                drop(value);
                Ok(())
            };
            let _ = sparing_exception(py, || catch_panic(release));
        }
        // SAFETY: the box is not used again, and its contents are `Send`.
        unsafe {
            when_attached(release_box::<T>, Box::into_raw(ManuallyDrop::take(&mut self.0)).cast())
        }
    }
}
