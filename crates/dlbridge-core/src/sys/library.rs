//! The system's loader of shared libraries.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use libloading::library_filename;
#[cfg(unix)]
use libloading::os::unix::Library;
#[cfg(windows)]
use libloading::os::windows::Library;

/// A library in the process. Dropping this does not unload it, so its symbols stay valid.
pub struct SharedLibrary {
    library: ManuallyDrop<Library>,
    #[cfg_attr(not(feature = "loader"), expect(dead_code))]
    identity: usize,
}

impl SharedLibrary {
    fn new(library: Library) -> Self {
        let handle = library.into_raw();
        // SAFETY: the handle has just come from `into_raw`.
        let library = ManuallyDrop::new(unsafe { Library::from_raw(handle) });
        Self { library, identity: handle as usize }
    }

    /// The library with this name, given without `lib` and `.so`, if it is already loaded.
    pub fn find(name: &str) -> Option<Self> {
        Self::find_file(&library_filename(name), false)
    }

    /// The library with this file name or path, if it is loaded already.
    ///
    /// With `publish`, libraries that load later see its symbols without naming it as a dependency,
    /// which generated kernels rely on. Windows has no such thing.
    pub(crate) fn find_file(file: &OsStr, publish: bool) -> Option<Self> {
        #[cfg(unix)]
        let library = {
            let scope = if publish { libc::RTLD_GLOBAL } else { 0 };
            // SAFETY: `RTLD_NOLOAD` loads nothing, so no initialiser runs.
            unsafe { Library::open(Some(file), libc::RTLD_LAZY | libc::RTLD_NOLOAD | scope) }
        };
        #[cfg(windows)]
        let (library, _) = (Library::open_already_loaded(file), publish);
        library.ok().map(Self::new)
    }

    /// # Safety
    /// `F` must be the function pointer type of the symbol.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise.
        unsafe { self.library.get::<F>(name) }.ok().map(|symbol| *symbol)
    }
}

#[cfg(feature = "loader")]
impl SharedLibrary {
    /// Binds every symbol at once, so that a missing one is an error here and not a crash later.
    pub(crate) fn load(path: &std::path::Path) -> Result<Self, String> {
        use std::error::Error as _;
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

    /// A number that is the same for every path that leads to the library.
    pub(crate) fn identity(&self) -> usize {
        self.identity
    }

    /// # Safety
    /// Nothing that came from the library may be used again.
    pub(crate) unsafe fn close(self) {
        drop(ManuallyDrop::into_inner(self.library));
    }
}

/// The search for a library that may be loaded at any time.
pub(crate) struct Watch {
    missed_at: AtomicU32,
}

impl Watch {
    pub const fn new() -> Self {
        Self { missed_at: AtomicU32::new(0) }
    }

    /// A failed search reads the file system, so it is repeated only when the number of loaded
    /// libraries has changed.
    #[cold]
    pub fn search<T>(&self, search: fn() -> Option<T>) -> Option<T> {
        let count = loaded_count();
        if count == Some(self.missed_at.load(Ordering::Relaxed)) {
            return None;
        }
        let found = search();
        if let (None, Some(count)) = (&found, count) {
            self.missed_at.store(count, Ordering::Relaxed);
        }
        found
    }
}

/// How many libraries are loaded, where that can be learned without a lock.
///
/// The supported way to ask is `dl_iterate_phdr`, but glibc holds a lock throughout that call. If
/// another thread is in one whose callback is Python, it waits for the GIL with that lock held, and
/// a thread that has the GIL must not wait for the lock. So this reads the loader's own count.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn loaded_count() -> Option<u32> {
    use std::ptr::{self, NonNull};

    use once_cell::race::OnceRef;

    /// How glibc's `_rtld_global` has begun since 2.4. It is private, so the first field is checked.
    #[repr(C)]
    struct Namespace {
        first_library: *mut c_void,
        count: AtomicU32,
    }

    fn find() -> Option<&'static AtomicU32> {
        let mut program = ptr::null_mut::<c_void>();
        // SAFETY: null opens the program itself, and `dlinfo` writes one pointer. The symbol is
        // kilobytes of the loader's own data, which is never unloaded. Its first word is set before
        // the program starts, and the count is changed with single stores.
        unsafe {
            let handle = NonNull::new(libc::dlopen(ptr::null(), libc::RTLD_LAZY))?.as_ptr();
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut program).cast());
            let namespace = libc::dlsym(handle, c"_rtld_global".as_ptr()).cast::<Namespace>();
            namespace.as_ref().filter(|it| it.first_library == program).map(|it| &it.count)
        }
    }

    static UNKNOWN: AtomicU32 = AtomicU32::new(0);
    // This takes no lock, since a fork could leave one locked.
    static COUNT: OnceRef<'static, AtomicU32> = OnceRef::new();
    let count = COUNT.get_or_init(|| find().unwrap_or(&UNKNOWN));
    Some(count.load(Ordering::Relaxed)).filter(|&count| count != 0)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn loaded_count() -> Option<u32> {
    None
}

/// Pins the library that contains this copy of dlbridge. Its objects point at its code, and may
/// still be in use after the program has called `dlclose` on it.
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

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn the_count_rises_with_a_new_library() {
        let before = loaded_count().unwrap();
        // SAFETY: the library is a part of glibc, and nothing of it is used.
        let _library = unsafe { Library::new("libBrokenLocale.so.1") }.unwrap();
        assert_eq!(loaded_count(), Some(before + 1));
    }
}
