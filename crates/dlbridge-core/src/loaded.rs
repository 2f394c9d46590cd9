//! Finds symbols in libraries that something else has loaded.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::mem::ManuallyDrop;

use libloading::{Library, library_filename};

/// A library in the process. It is never unloaded, so its symbols stay valid.
pub struct Loaded(ManuallyDrop<Library>);

impl Loaded {
    /// The library with this name, less `lib` and `.so`, if it is loaded already.
    pub fn find(name: &str) -> Option<Self> {
        Self::find_file(&library_filename(name))
    }

    /// The library with this file name, if it is loaded already.
    pub fn find_file(file: &OsStr) -> Option<Self> {
        #[cfg(unix)]
        // SAFETY: `RTLD_NOLOAD` loads nothing, so no initialiser runs.
        let library = unsafe {
            libloading::os::unix::Library::open(Some(file), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
        };
        #[cfg(windows)]
        let library = libloading::os::windows::Library::open_already_loaded(file);
        Some(Self(ManuallyDrop::new(library.ok()?.into())))
    }

    /// # Safety
    /// `F` must be the function pointer type of the symbol.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise.
        unsafe { self.0.get::<F>(name) }.ok().map(|symbol| *symbol)
    }
}
