//! Stops panics at every entry from foreign code.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Diagnosis, Error, PANIC, Reason, Result};

/// Runs `body`, and turns a panic into an error of kind `PanicError`.
#[inline(always)]
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // Asserting unwind safety is reasonable because the panic is not hidden: the caller gets an
    // error, as it would from joining a thread that panicked.
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(from_panic(payload)))
}

#[cold]
fn from_panic(payload: Box<dyn Any + Send>) -> Error {
    let message = match (payload.downcast_ref::<&str>(), payload.downcast_ref::<String>()) {
        (Some(&text), _) => text.to_owned(),
        (_, Some(text)) => text.clone(),
        _ => "a panic without a message".to_owned(),
    };
    // Dropping the payload may panic too. The payload of that second panic is leaked unless it is
    // text, whose destructor cannot panic a third time.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload)))
        && !(second.is::<&str>() || second.is::<String>())
    {
        std::mem::forget(second);
    }
    Error::diagnosed(PANIC, message, Diagnosis::of(Reason::PANIC))
}
