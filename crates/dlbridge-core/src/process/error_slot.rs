//! Where a failed safe call leaves its error for a caller that is not dlbridge.
//!
//! That is `libtvm_ffi`'s thread-local slot once that library is in the process, and otherwise
//! our own. Calls between copies of dlbridge return errors directly and never come here.

use std::cell::Cell;

use crate::Error;
use crate::process::host;
use crate::process::shared::shared;
use crate::tvm::TvmErrorSlot;

pub(crate) extern "C" fn swap(error: Option<Error>) -> Option<Error> {
    thread_local!(static RAISED: Cell<Option<Error>> = const { Cell::new(None) });
    RAISED.try_with(|raised| raised.replace(error)).ok().flatten()
}

pub(crate) fn raise(error: Error) {
    match TvmErrorSlot::find() {
        Some(slot) => slot.set(error),
        None => drop((shared().swap_error)(Some(error))),
    }
}

#[cold]
pub(crate) fn take() -> Error {
    let raised =
        TvmErrorSlot::find().and_then(TvmErrorSlot::take).or_else(|| (shared().swap_error)(None));
    // A function that polls for signals leaves the handler's exception pending in Python. It then
    // raises an error of this kind, or in older releases none.
    let may_be_pending = raised.as_ref().is_none_or(|error| error.kind() == "EnvErrorAlreadySet");
    may_be_pending.then(host::take_exception).flatten().or(raised).unwrap_or_else(|| {
        Error::runtime_error("a function failed without raising an error")
            .with_status(crate::Status::Internal)
    })
}
