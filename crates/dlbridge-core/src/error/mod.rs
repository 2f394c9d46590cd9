//! Errors that cross languages intact.

mod builtins;
mod context;
mod declared;
mod from_std;
mod inspect;
mod logging;
pub mod memory;
mod object;
mod panic;
mod reason;
mod status;

use std::borrow::Cow;
use std::fmt;

pub use self::builtins::is_builtin_exception;
pub use self::context::Context;
pub use self::declared::{Declaration, DeclaredError, ExceptionInfo, Recognizer, has_fields_of};
pub use self::from_std::set_error_adopter;
use self::object::{Parts, Render, Text};
pub use self::panic::catch_panic;
pub(crate) use self::reason::Diagnosis;
pub use self::reason::{Explanation, Reason};
pub use self::status::Status;
use crate::object::Object;

const PANIC: &str = "PanicError";
const SHUTDOWN: &str = "ShutdownError";
/// Where an error cannot carry its reason, this text is how the exit is known. It must not change.
const SHUTDOWN_MESSAGE: &str = "Python is shutting down";

/// A result whose error can cross into Python.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of Rust, Python or another library. Cloning shares it.
///
/// One that came from a Python exception goes back to Python as that same object.
///
/// ```
/// use dlbridge::{Error, Status};
///
/// let error = Error::value_error("the step must be positive");
/// assert_eq!(error.status(), Status::InvalidArgument);
/// assert_eq!(error.to_string(), "ValueError: the step must be positive");
/// ```
#[repr(transparent)]
#[derive(Clone)]
pub struct Error(Object);

impl Error {
    /// An error that Python sees as the builtin exception named `kind`, such as `"KeyError"`.
    ///
    /// The kind may also name a class that Python has given to `dlbridge.register_error`. Any
    /// other kind arrives as a `RuntimeError` whose message starts with the kind.
    #[cold]
    pub fn new(kind: &str, message: impl Into<Cow<'static, str>>) -> Self {
        Self::from_parts(Parts::new(kind, message.into()))
    }

    /// A `ValueError`.
    pub fn value_error(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new("ValueError", message)
    }

    /// A `TypeError`.
    pub fn type_error(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new("TypeError", message)
    }

    /// A `RuntimeError`.
    pub fn runtime_error(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new("RuntimeError", message)
    }

    /// The error of a callback that came after Python had begun to exit.
    #[doc(hidden)]
    pub fn shutdown() -> Self {
        let parts = Parts::new(SHUTDOWN, SHUTDOWN_MESSAGE.into());
        let diagnosis = Diagnosis::of(Reason::SHUTDOWN);
        Self::from_parts(Parts { status: Status::FailedPrecondition, diagnosis, ..parts })
    }

    /// An error around a host's exception, whose text `render` makes when it is first needed.
    #[doc(hidden)]
    pub fn lazy(kind: &str, status: Status, payload: Object, render: Render) -> Self {
        Self::from_parts(Parts {
            kind,
            status,
            text: Err(render),
            cause: None,
            payload: Some(payload),
            diagnosis: Diagnosis::of(Reason::OTHER),
            declaration: Declaration::default(),
        })
    }

    /// The same error with another status code. [`Status::Ok`] becomes [`Status::Unknown`].
    #[must_use]
    pub fn with_status(self, status: Status) -> Self {
        let status = if status == Status::Ok { Status::Unknown } else { status };
        self.rebuilt(status, self.stated_cause().cloned())
    }

    /// The same error with `cause` as its source, which Python sees as `__cause__`.
    #[must_use]
    pub fn with_cause(self, cause: impl Into<Self>) -> Self {
        self.rebuilt(self.status(), Some(cause.into()))
    }

    fn rebuilt(&self, status: Status, cause: Option<Self>) -> Self {
        Self::from_parts(Parts { status, cause, ..self.parts() })
    }

    fn parts(&self) -> Parts<'_> {
        let text =
            Text { message: self.message().to_owned().into(), backtrace: self.traceback().into() };
        Parts {
            kind: self.kind(),
            status: self.status(),
            text: Ok(text),
            cause: self.stated_cause().cloned(),
            payload: self.payload().cloned(),
            diagnosis: self.diagnosis().unwrap_or_else(|| Diagnosis::of(self.explanation().reason)),
            declaration: self.declaration().cloned().unwrap_or_default(),
        }
    }

    /// Whether a callback failed only because Python is exiting. Clean-up code can ignore that.
    pub fn is_shutdown(&self) -> bool {
        self.kind() == SHUTDOWN && self.explanation().reason == Reason::SHUTDOWN
    }

    /// Whether this is Python's builtin exception `kind`, and no user's class of that name. It can
    /// tell only for the kinds that have a status.
    pub(crate) fn is_builtin(&self, kind: &str) -> bool {
        self.kind() == kind
            && self.status() == Status::of_kind(kind)
            && self.declaration().is_none()
    }

    /// The error that led to this one: its source, or what [`Error::with_cause`] gave it.
    ///
    /// For a Python exception it is `__cause__`, and the first call takes the GIL to read that. A
    /// chain that leads back to itself ends where it would repeat.
    pub fn cause(&self) -> Option<&Self> {
        self.stated_cause().or_else(|| self.python_cause())
    }

    /// This error, and then each cause that Rust gave, without those of Python exceptions. A chain
    /// can be too long to walk by recursion.
    #[doc(hidden)]
    pub fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |error| error.stated_cause())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.message() {
            "" => f.write_str(self.kind()),
            message => write!(f, "{}: {message}", self.kind()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, error) in std::iter::successors(Some(self), |it| it.cause()).enumerate() {
            write!(f, "{}{error}", if index == 0 { "" } else { "\nCaused by " })?;
            error.traceback().lines().try_for_each(|frame| write!(f, "\n{frame}"))?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause().map(|cause| cause as _)
    }
}
