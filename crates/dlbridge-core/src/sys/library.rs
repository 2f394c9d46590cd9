//! Finds and keeps libraries that something else has loaded.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};

use libloading::{Library, library_filename};

/// A library in the process. It is never unloaded, so its symbols stay valid.
pub struct SharedLibrary(ManuallyDrop<Library>);

impl SharedLibrary {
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

/// Keeps this copy of dlbridge loaded, since what it hands out outlives a host's `dlclose`.
#[inline]
pub(crate) fn stay_loaded() {
    static IS_PINNED: AtomicBool = AtomicBool::new(false);
    if !IS_PINNED.load(Ordering::Relaxed) {
        pin_library_of((&raw const IS_PINNED).cast());
        IS_PINNED.store(true, Ordering::Relaxed);
    }
}

#[cold]
#[cfg(unix)]
fn pin_library_of(address: *const c_void) {
    // SAFETY: `dladdr` fills the record when it succeeds, and `RTLD_NOLOAD` runs no initialiser.
    unsafe {
        let mut found = std::mem::MaybeUninit::uninit();
        if libc::dladdr(address, found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(found.assume_init().dli_fname, flags);
        }
    }
}

#[cold]
#[cfg(windows)]
fn pin_library_of(address: *const c_void) {
    const PIN: u32 = 1;
    const FROM_ADDRESS: u32 = 4;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, name: *const c_void, module: &mut *mut c_void) -> i32;
    }
    // SAFETY: with this flag the name is an address, which is only compared.
    unsafe { GetModuleHandleExW(PIN | FROM_ADDRESS, address, &mut std::ptr::null_mut()) };
}
