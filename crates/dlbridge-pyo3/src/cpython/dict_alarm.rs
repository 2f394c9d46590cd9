//! An alarm that goes off when one dict changes, and that is cheap enough to check in a callback.
//!
//! From Python 3.12 on, a dict watcher rings it. Before, each dict has a version to compare.
#![allow(unsafe_code)]

use std::ptr;
#[cfg(not(Py_3_12))]
use std::sync::atomic::AtomicU64;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyDict;

static IS_RINGING: AtomicBool = AtomicBool::new(false);

/// Null, or the dict. A dict that has been watched is never freed.
static WATCHED: AtomicPtr<PyObject> = AtomicPtr::new(ptr::null_mut());

/// The version that the dict had when the alarm was set.
#[cfg(not(Py_3_12))]
static VERSION: AtomicU64 = AtomicU64::new(0);

/// Sets the alarm off by hand.
pub fn ring() {
    IS_RINGING.store(true, Ordering::Relaxed);
}

#[inline]
pub fn is_ringing(_py: Python<'_>) -> bool {
    #[cfg(not(Py_3_12))]
    if version(_py) != VERSION.load(Ordering::Relaxed) {
        return true;
    }
    IS_RINGING.load(Ordering::Relaxed)
}

/// Silences the alarm until `dict` changes. It then rings until it is set again.
pub fn set(dict: &Bound<'_, PyDict>) {
    IS_RINGING.store(false, Ordering::Relaxed);
    let before = WATCHED.swap(dict.clone().into_ptr(), Ordering::Relaxed);
    if !watch(dict, before) {
        ring();
    }
}

#[cfg(all(Py_3_12, not(windows)))]
fn watch(dict: &Bound<'_, PyDict>, before: *mut PyObject) -> bool {
    use std::ffi::c_int;

    type Watcher = extern "C" fn(c_int, *mut PyObject, *mut PyObject, *mut PyObject) -> c_int;
    unsafe extern "C" {
        fn PyDict_AddWatcher(watcher: Watcher) -> c_int;
        fn PyDict_Watch(id: c_int, dict: *mut PyObject) -> c_int;
        fn PyDict_Unwatch(id: c_int, dict: *mut PyObject) -> c_int;
    }
    extern "C" fn on_change(
        _: c_int,
        _: *mut PyObject,
        _: *mut PyObject,
        _: *mut PyObject,
    ) -> c_int {
        ring();
        0
    }
    static ID: pyo3::sync::PyOnceLock<c_int> = pyo3::sync::PyOnceLock::new();

    // SAFETY: the thread is attached, both dicts are alive, and the watcher touches no object.
    let is_watched = unsafe {
        // Python has room for only a few watchers, so this may fail.
        let id = *ID.get_or_init(dict.py(), || PyDict_AddWatcher(on_change));
        id >= 0
            && (before.is_null() || PyDict_Unwatch(id, before) == 0)
            && PyDict_Watch(id, dict.as_ptr()) == 0
    };
    drop(super::take_exception(dict.py()));
    is_watched
}

/// PyO3 does not bind the watchers, and on Windows only its bindings are linked to Python.
#[cfg(all(Py_3_12, windows))]
fn watch(_: &Bound<'_, PyDict>, _: *mut PyObject) -> bool {
    false
}

#[cfg(not(Py_3_12))]
fn watch(dict: &Bound<'_, PyDict>, _: *mut PyObject) -> bool {
    VERSION.store(version(dict.py()), Ordering::Relaxed);
    true
}

#[cfg(not(Py_3_12))]
#[inline]
fn version(_: Python<'_>) -> u64 {
    let dict = WATCHED.load(Ordering::Relaxed).cast::<pyo3::ffi::PyDictObject>();
    // SAFETY: the pointer is null or a live dict, and the GIL is held.
    if dict.is_null() { 0 } else { unsafe { (*dict).ma_version_tag } }
}
