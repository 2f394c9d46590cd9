//! The symbols that every library has once. `include/dlbridge.h` declares those that are for C.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use dlbridge_core::Error;
use dlbridge_core::for_python::{ABI_VERSION, Object, Shared, join_loader, raise, take_error};

#[unsafe(no_mangle)]
extern "C" fn dlbridge_abi_version() -> u32 {
    ABI_VERSION
}

#[unsafe(no_mangle)]
extern "C" fn __dlbridge_join(table: &'static Shared) -> Option<Object> {
    join_loader(table)
}

#[unsafe(no_mangle)]
extern "C" fn dlbridge_take_error() -> Object {
    take_error()
}

/// # Safety
/// Both arguments must be C strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn dlbridge_raise(kind: *const c_char, message: *const c_char) {
    // SAFETY: the caller's promise.
    let [kind, message] = [kind, message].map(|text| unsafe { CStr::from_ptr(text) });
    raise(Error::new(&kind.to_string_lossy(), message.to_string_lossy().into_owned()));
}

#[unsafe(no_mangle)]
extern "C" fn dlbridge_release(object: Option<Object>) {
    drop(object);
}
