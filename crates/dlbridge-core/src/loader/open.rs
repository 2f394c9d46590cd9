//! The system's loader.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::OsStr;
use std::mem::ManuallyDrop;
use std::path::Path;

#[cfg(unix)]
use libloading::os::unix::Library;
#[cfg(windows)]
use libloading::os::windows::Library;

/// A library that stays loaded, unless it is closed before anything of it is used.
pub(super) struct Opened {
    library: ManuallyDrop<Library>,
    identity: usize,
}

impl Opened {
    /// Binds every symbol at once, so that a missing one is an error here and not a crash later.
    pub fn load(path: &Path) -> Result<Self, String> {
        #[cfg(unix)]
        // SAFETY: the initialisers are code that the user has chosen to run; see `Module::load`.
        let library = unsafe { Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        #[cfg(windows)]
        // SAFETY: as above. Dependencies are looked for where Python looks for an extension's.
        let library = unsafe {
            use libloading::os::windows::{
                LOAD_LIBRARY_SEARCH_DEFAULT_DIRS as USUAL,
                LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR as BESIDE,
            };
            Library::load_with_flags(path, USUAL | BESIDE)
        };
        library
            .map(Self::new)
            .map_err(|error| error.source().map_or_else(|| error.to_string(), |it| it.to_string()))
    }

    /// The library with this file name or path, if it is loaded, now with its symbols open to all.
    ///
    /// Generated kernels use their runtime's symbols without naming it as a dependency.
    pub fn publish(file: &OsStr) -> Option<Self> {
        #[cfg(unix)]
        // SAFETY: `RTLD_NOLOAD` loads nothing, so no initialiser runs.
        let library = unsafe {
            Library::open(Some(file), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_GLOBAL)
        };
        // There each import names its library, so there is nothing to open.
        #[cfg(windows)]
        let library = Library::open_already_loaded(file);
        library.ok().map(Self::new)
    }

    fn new(library: Library) -> Self {
        let handle = library.into_raw();
        // SAFETY: the handle has just come from `into_raw`.
        let library = ManuallyDrop::new(unsafe { Library::from_raw(handle) });
        Self { library, identity: handle as usize }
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
