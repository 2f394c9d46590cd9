//! Where a failed safe call leaves its error for a caller that is not dlbridge.
//!
//! That is `libtvm_ffi`'s thread-local slot once that library is in the process, and otherwise
//! our own. Calls between copies of dlbridge return errors directly and never come here.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;
use std::sync::OnceLock;

use dlbridge_abi::call::ObjectHeader;

use crate::Error;
use crate::object::Object;
use crate::process::shared::shared;

pub(crate) extern "C" fn swap(error: Option<Error>) -> Option<Error> {
    thread_local!(static RAISED: Cell<Option<Error>> = const { Cell::new(None) });
    RAISED.try_with(|raised| raised.replace(error)).ok().flatten()
}

pub(crate) fn raise(error: Error) {
    match TvmSlot::find() {
        // SAFETY: the function takes its own reference to a valid error object.
        Some(tvm) => unsafe { (tvm.set)(error.into_rendered().as_raw()) },
        None => drop((shared().swap_error)(Some(error))),
    }
}

#[cold]
pub(crate) fn take() -> Error {
    let from_tvm = || {
        let mut raised = ptr::null_mut();
        // SAFETY: the function hands over one reference, or null.
        unsafe {
            (TvmSlot::find()?.take)(&raw mut raised);
            Object::steal(raised).as_ref().map(Error::from_object)
        }
    };
    from_tvm().or_else(|| (shared().swap_error)(None)).unwrap_or_else(|| {
        Error::runtime_error("a function failed without raising an error")
            .with_status(crate::Status::Internal)
    })
}

#[derive(Clone, Copy)]
struct TvmSlot {
    set: unsafe extern "C" fn(*mut ObjectHeader),
    take: unsafe extern "C" fn(*mut *mut ObjectHeader),
}

impl TvmSlot {
    /// Absence is not remembered, because the library may be loaded at any time.
    fn find() -> Option<Self> {
        static FOUND: OnceLock<TvmSlot> = OnceLock::new();
        FOUND.get().copied().or_else(|| Self::look_up().map(|slot| *FOUND.get_or_init(|| slot)))
    }

    fn look_up() -> Option<Self> {
        let library = crate::sys::library::SharedLibrary::find("tvm_ffi")?;
        // SAFETY: these are the signatures in `c_api.h`.
        unsafe {
            Some(Self {
                set: library.symbol("TVMFFIErrorSetRaised")?,
                take: library.symbol("TVMFFIErrorMoveFromRaised")?,
            })
        }
    }
}
