//! Static text with a C layout.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

/// A `&'static CStr` of UTF-8 in one word, so that other copies of dlbridge can read it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct StaticStr(*const c_char);

// SAFETY: it stands for a shared reference to immutable text.
unsafe impl Send for StaticStr {}
// SAFETY: as for `Send`.
unsafe impl Sync for StaticStr {}

impl StaticStr {
    pub const fn new(text: &'static CStr) -> Self {
        Self(text.as_ptr())
    }

    pub const fn as_ptr(self) -> *const c_char {
        self.0
    }

    pub fn as_str(self) -> &'static str {
        // SAFETY: the pointer came from a `&'static CStr`.
        unsafe { CStr::from_ptr(self.0) }.to_str().unwrap_or_default()
    }
}
