//! Brings in `libtvm_ffi`, and TVM's runtime, for the libraries that need them.

use std::path::Path;

use libloading::library_filename;

use super::listing::Listing;
use super::search::{Search, VARIABLE};
use super::symbols::{check_tvm_ffi_version, load_tvm_ffi};
use super::{cannot_load, refusal};
use crate::sys::library::SharedLibrary;
use crate::{Error, Result, Value};

/// Opens the library, after whatever of TVM it needs.
pub(super) fn open_with_dependencies(listing: &Listing, search: &Search) -> Result<SharedLibrary> {
    let path = &listing.path;
    let provide_ffi = || provide_ffi(search).map_err(|error| refusal(path, &error));
    let without_ffi = || {
        let why = format!(
            "it needs libtvm_ffi, which was not found; `pip install apache-tvm-ffi`, \
             or name the file in {VARIABLE}"
        );
        cannot_load("ImportError", path, why)
    };
    // Load the installed `libtvm_ffi` before the library can pull in one that it names. Otherwise a
    // later `import tvm_ffi` would load a second one, with its own registry and error slot.
    let has_ffi = listing.needs_tvm_ffi && provide_ffi()?;
    if listing.has_context && !has_ffi {
        return Err(without_ffi());
    }
    if listing.needs_tvm_runtime && has_ffi {
        provide_runtime(search).map_err(|error| refusal(path, &error))?;
    }
    let library = match SharedLibrary::load(path) {
        Err(why) if !has_ffi && (why.contains("libtvm_ffi.") || why.contains(" TVMFFI")) => {
            // The need may be a dependency's, which the listing does not show.
            if !provide_ffi()? {
                return Err(without_ffi());
            }
            SharedLibrary::load(path)
        }
        outcome => outcome,
    };
    let library = library.map_err(|why| cannot_load("OSError", path, why))?;
    if listing.needs_tvm_ffi && !has_ffi {
        // The library has loaded a `libtvm_ffi` by itself, whose version must still be checked.
        provide_ffi()?;
    }
    // Our global functions are published only after the library has loaded, because its
    // initialisers abort if a name that they register is taken.
    crate::tvm::attach_tvm_ffi();
    Ok(library)
}

/// Makes a supported `libtvm_ffi` visible to libraries. Says whether there is one.
fn provide_ffi(search: &Search) -> Result<bool> {
    if let Some(loaded) = SharedLibrary::find_file(&library_filename("tvm_ffi"), true) {
        return check_tvm_ffi_version(&loaded, "the libtvm_ffi in this process").map(|()| true);
    }
    let Some(path) = search.tvm_ffi() else { return Ok(false) };
    let path = std::path::absolute(path)?;
    load_tvm_ffi(&path)?;
    Ok(SharedLibrary::find_file(path.as_os_str(), true).is_some())
}

fn provide_runtime(search: &Search) -> Result<()> {
    if SharedLibrary::find_file(&library_filename("tvm_runtime"), true).is_some() {
        return Ok(());
    }
    let path = search.tvm_runtime().ok_or_else(|| {
        let why = "it needs libtvm_runtime, which was not found; `pip install apache-tvm`, \
                   or put the file beside libtvm_ffi";
        Error::new("ImportError", why)
    })?;
    SharedLibrary::load(&path)
        .map_err(|why| Error::new("OSError", format!("libtvm_runtime failed to load: {why}")))?;
    SharedLibrary::find_file(path.as_os_str(), true);
    Ok(())
}

/// Loads a generated kernel through `libtvm_ffi` as well, which fills in the kernel's pointers to
/// the runtime's functions.
pub(super) fn fill_context(path: &Path) -> Result<()> {
    const LOADER: &str = "ffi.Module.load_from_file.so";
    let loader = crate::tvm::global_function(LOADER)
        .ok_or_else(|| Error::runtime_error(format!("libtvm_ffi lacks {LOADER}")))?;
    let path = path.to_str().ok_or_else(|| Error::value_error("TVM needs a path in UTF-8"))?;
    // The kernel points at this module, so it is never freed either.
    loader.call::<Value>((path, "so")).map(std::mem::forget)
}
