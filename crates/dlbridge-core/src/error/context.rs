//! Says what was being done when an error occurred.

use std::error::Error as StdError;
use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use super::{Diagnosis, Error, Parts, Result, Text};
use crate::process::host;

impl Error {
    /// The same error, with `context` and a colon before its message.
    ///
    /// Its class, status, fields and cause stay, so the same handlers catch it. A Python exception
    /// also stays the same object, and gets `context` as a note, which takes the GIL.
    ///
    /// ```
    /// let error = dlbridge::Error::new("KeyError", "rate").context("reading the settings");
    /// assert_eq!(error.to_string(), "KeyError: reading the settings: rate");
    /// ```
    #[must_use]
    #[cold]
    pub fn context(self, context: impl Display) -> Self {
        self.prefixed(&context.to_string())
    }

    fn prefixed(self, context: &str) -> Self {
        // Libraries that copy an error know the exit by its text.
        if self.is_shutdown() {
            return self;
        }
        self.payload().inspect(|exception| host::add_note(exception, context));
        let message = match self.message() {
            "" => context.to_owned(),
            message => format!("{context}: {message}"),
        };
        let text = Ok(Text { message: message.into(), backtrace: self.traceback().into() });
        let parts = self.parts();
        let subject_len = match parts.diagnosis.subject_len {
            0 => 0,
            len => len.saturating_add((context.len() + ": ".len()) as u32),
        };
        let diagnosis = Diagnosis { subject_len, ..parts.diagnosis };
        let prefixed = Self::from_parts(Parts { text, diagnosis, ..parts });
        prefixed.logging().store(self.logging().load(Relaxed), Relaxed);
        prefixed
    }
}

/// [`Error::context`] for a result whose error is dlbridge's, PyO3's or any other Rust error.
///
/// ```
/// use dlbridge::Context;
///
/// let error = "eighty".parse::<u16>().context("reading the port").unwrap_err();
/// assert_eq!(error.to_string(), "ValueError: reading the port: invalid digit found in string");
/// ```
pub trait Context<T>: Sized {
    /// Converts the error as [`Error::from_std`] does, and adds `context` to it.
    fn context(self, context: impl Display) -> Result<T> {
        self.with_context(|| context)
    }

    /// Like [`Context::context`], but makes the text only if there is an error.
    fn with_context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T>;
}

impl<T, E: Into<Box<dyn StdError + Send + Sync>> + 'static> Context<T> for Result<T, E> {
    #[inline]
    fn with_context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T> {
        self.map_err(|error| Error::from_std(error).context(context()))
    }
}
