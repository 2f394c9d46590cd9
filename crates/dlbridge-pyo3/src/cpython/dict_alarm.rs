//! An alarm that goes off when one dict changes, and that is cheap enough to check in a callback.
//!
//! From Python 3.12 on, a dict watcher rings it. Before, each dict has a version to compare.
#![allow(unsafe_code)]

#[cfg(not(Py_3_12))]
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

static IS_RINGING: AtomicBool = AtomicBool::new(false);

/// The dict, and the version that it had when the watch began.
#[cfg(not(Py_3_12))]
static WATCHED: OnceLock<(Py<PyDict>, u64)> = OnceLock::new();

/// Sets the alarm off by hand.
pub fn ring() {
    IS_RINGING.store(true, Ordering::Relaxed);
}

#[inline]
pub fn is_ringing(_py: Python<'_>) -> bool {
    #[cfg(not(Py_3_12))]
    if WATCHED.get().is_some_and(|(dict, first)| version_of(dict.bind(_py)) != *first) {
        return true;
    }
    IS_RINGING.load(Ordering::Relaxed)
}

/// Silences the alarm until `dict` changes. It then rings for good.
#[cfg(Py_3_12)]
pub fn watch(dict: &Bound<'_, PyDict>) {
    use std::ffi::c_int;

    type Object = *mut ffi::PyObject;
    unsafe extern "C" {
        fn PyDict_AddWatcher(on: extern "C" fn(c_int, Object, Object, Object) -> c_int) -> c_int;
        fn PyDict_Watch(watcher: c_int, dict: Object) -> c_int;
    }
    extern "C" fn on_change(_event: c_int, _dict: Object, _key: Object, _new: Object) -> c_int {
        ring();
        0
    }

    IS_RINGING.store(false, Ordering::Relaxed);
    // SAFETY: the thread is attached, the dict is alive, and the watcher touches no object.
    let is_watched = unsafe {
        let watcher = PyDict_AddWatcher(on_change);
        watcher >= 0 && PyDict_Watch(watcher, dict.as_ptr()) == 0
    };
    // Python has room for only a few watchers.
    if !is_watched {
        drop(super::take_exception(dict.py()));
        ring();
    }
}

/// Silences the alarm until `dict` changes. It then rings for good.
#[cfg(not(Py_3_12))]
pub fn watch(dict: &Bound<'_, PyDict>) {
    IS_RINGING.store(false, Ordering::Relaxed);
    let _ = WATCHED.set((dict.clone().unbind(), version_of(dict)));
}

#[cfg(not(Py_3_12))]
#[inline]
fn version_of(dict: &Bound<'_, PyDict>) -> u64 {
    // SAFETY: the dict is alive, and the GIL is held.
    unsafe { (*dict.as_ptr().cast::<ffi::PyDictObject>()).ma_version_tag }
}
