//! Stops panics at every entry from foreign code.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Error, PANIC, Result};

/// Runs `body`, and turns a panic into an error of kind `PanicError`.
#[inline(always)]
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // The caller learns of the panic, just as the joiner of a thread would.
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(from_panic(payload)))
}

#[cold]
fn from_panic(payload: Box<dyn Any + Send>) -> Error {
    let message = match (payload.downcast_ref::<&str>(), payload.downcast_ref::<String>()) {
        (Some(&text), _) => text.to_owned(),
        (_, Some(text)) => text.clone(),
        _ => "a panic without a message".to_owned(),
    };
    // The payload's own destructor may panic too, and only text is known not to do so again.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload)))
        && !(second.is::<&str>() || second.is::<String>())
    {
        std::mem::forget(second);
    }
    Error::new(PANIC, message)
}
