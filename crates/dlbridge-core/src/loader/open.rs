//! The system's loader.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::{OsStr, c_int};
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::os::unix::Library;

/// A library that stays loaded, unless it is closed before anything of it is used.
pub(super) struct Opened {
    library: ManuallyDrop<Library>,
    identity: usize,
}

impl Opened {
    /// Binds every symbol at once, so that a missing one is an error here and not a crash later.
    pub fn load(path: &Path) -> Result<Self, String> {
        Self::open(path.as_os_str(), libc::RTLD_NOW | libc::RTLD_LOCAL)
    }

    /// The library with this file name or path, if it is loaded, now with its symbols open to all.
    ///
    /// Generated kernels use their runtime's symbols without naming it as a dependency.
    pub fn publish(file: &OsStr) -> Option<Self> {
        Self::open(file, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_GLOBAL).ok()
    }

    fn open(file: &OsStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: the initialisers are code that the user has chosen to run; see `Module::load`.
        let handle = unsafe { Library::open(Some(file), flags) }
            .map_err(|error| error.source().map_or_else(|| error.to_string(), |it| it.to_string()))?
            .into_raw();
        // SAFETY: the handle has just come from `into_raw`.
        let library = ManuallyDrop::new(unsafe { Library::from_raw(handle) });
        Ok(Self { library, identity: handle.addr() })
    }

    /// The same for every path that leads to the library.
    pub fn identity(&self) -> usize {
        self.identity
    }

    /// # Safety
    /// `F` must be the function pointer type of the symbol.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise.
        unsafe { self.library.get::<F>(name) }.ok().map(|symbol| *symbol)
    }

    /// # Safety
    /// Nothing that came from the library may be used again.
    pub unsafe fn close(self) {
        drop(ManuallyDrop::into_inner(self.library));
    }
}
