//! Runs a user's function or destructor, whoever calls it.
//!
//! The PyO3 in each extension keeps its own record of whether the thread has the GIL. When another
//! extension or a C library releases the GIL, that record goes stale, and `Python::attach` would
//! run Python without the GIL. So the record is put right on the way into the user's code.

use std::num::NonZeroIsize;
use std::sync::OnceLock;

/// How to correct this copy's record of the host's lock.
pub struct LockRecord {
    /// If the record wrongly says that this thread holds the lock, clears it and gives its value.
    pub clear_if_stale: fn() -> Option<NonZeroIsize>,
    /// Puts that value back.
    pub restore: fn(NonZeroIsize),
}

static RECORD: OnceLock<&LockRecord> = OnceLock::new();

impl LockRecord {
    /// Has this copy correct its record from now on.
    pub fn install(&'static self) {
        let _ = RECORD.set(self);
    }
}

#[inline(always)]
pub(crate) fn run_user_code<R>(body: impl FnOnce() -> R) -> R {
    struct Cleared(&'static LockRecord, NonZeroIsize);
    impl Drop for Cleared {
        fn drop(&mut self) {
            (self.0.restore)(self.1);
        }
    }
    let _cleared =
        RECORD.get().and_then(|record| Some(Cleared(record, (record.clear_if_stale)()?)));
    body()
}
