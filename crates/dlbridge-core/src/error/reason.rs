//! Why dlbridge made an error, in a form that code can act on without reading the message.

use super::{Error, Parts, SHUTDOWN_MESSAGE};
use crate::sys::c_types::StaticStr;

/// What went wrong, more exactly than an error's kind says. Copies of dlbridge share these numbers.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Reason(u32);

impl Reason {
    /// None of the reasons below.
    pub const OTHER: Self = Self(0);
    /// The error comes from code that does not record reasons, so any of them may apply.
    pub const UNKNOWN: Self = Self(1);
    /// A function got more positional arguments than it takes.
    pub const TOO_MANY_ARGUMENTS: Self = Self(2);
    /// A tensor is to be written while it is borrowed.
    pub const WRITE_CONFLICT: Self = Self(3);
    /// A tensor that is only lent for a call went where an owned one is needed.
    pub const NEEDS_OWNED_TENSOR: Self = Self(4);
    /// Python has begun to exit.
    pub const SHUTDOWN: Self = Self(5);
    /// Rust code panicked.
    pub const PANIC: Self = Self(6);
    /// Waiting for an instance's lock would never end.
    pub const INSTANCE_IN_USE: Self = Self(7);
}

/// A reason with its details, as an error object stores it.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Diagnosis {
    pub reason: Reason,
    /// How many bytes at the start of the message name the value that is at fault.
    pub subject_len: u32,
    /// The function that refused an argument other than `self`.
    pub refused_by: Option<StaticStr>,
}

impl Diagnosis {
    pub const fn of(reason: Reason) -> Self {
        Self { reason, subject_len: 0, refused_by: None }
    }
}

/// A reason with its details.
pub struct Explanation<'a> {
    /// What went wrong.
    pub reason: Reason,
    /// What the message calls the value that is at fault, such as `f(): argument 'x'`.
    pub subject: &'a str,
    /// The name of the function that refused an argument other than `self`, and so never ran.
    pub refused_by: Option<&'a str>,
}

impl<'a> Explanation<'a> {
    /// The explanation of an error of revision 0, which has only its message.
    ///
    /// This is the one place that parses a message. It looks for the wording of revision 0, so
    /// these strings must not change when the current messages do.
    pub fn of_revision_0(message: &'a str) -> Self {
        if message == SHUTDOWN_MESSAGE {
            return Self { reason: Reason::SHUTDOWN, subject: "", refused_by: None };
        }
        let before = |words| message.split_once(words).map(|(start, _)| start);
        if let Some(function) = before("() takes at most") {
            return Self {
                reason: Reason::TOO_MANY_ARGUMENTS,
                subject: "",
                refused_by: Some(function),
            };
        }
        let argument = message.split_once("(): argument '");
        let refused_by = argument.filter(|(_, name)| !name.starts_with("self'")).map(|it| it.0);
        match before(" is to be written but overlaps") {
            Some(subject) => Self { reason: Reason::WRITE_CONFLICT, subject, refused_by },
            None => Self { reason: Reason::UNKNOWN, subject: "", refused_by },
        }
    }
}

impl Error {
    /// Why the error was made.
    #[doc(hidden)]
    pub fn explanation(&self) -> Explanation<'_> {
        match self.diagnosis() {
            Some(Diagnosis { reason, subject_len, refused_by }) => Explanation {
                reason,
                // Without a subject the message is left alone, since reading it would make a Python
                // exception format its text.
                subject: match subject_len {
                    0 => "",
                    len => self.message().get(..len as usize).unwrap_or_default(),
                },
                refused_by: refused_by.map(StaticStr::as_str),
            },
            // A payload means a Python exception. dlbridge did not write its message, so that is
            // not parsed.
            None if self.payload().is_some() => Explanation::of_revision_0(""),
            None => Explanation::of_revision_0(self.message()),
        }
    }

    /// Like [`Error::new`], for an error that other code may act on.
    #[cold]
    pub(crate) fn diagnosed(kind: &str, message: String, diagnosis: Diagnosis) -> Self {
        Self::from_parts(Parts { diagnosis, ..Parts::new(kind, message.into()) })
    }

    /// The same error with another reason.
    pub(crate) fn with_reason(self, reason: Reason) -> Self {
        Self::from_parts(Parts { diagnosis: Diagnosis::of(reason), ..self.parts() })
    }

    /// The error for an attempt to keep a bare `DLTensor*`.
    #[cold]
    pub(crate) fn keeps_lent_tensor() -> Self {
        let message = "a tensor that is only lent for this call cannot be kept; copy it";
        Self::diagnosed("TypeError", message.into(), Diagnosis::of(Reason::NEEDS_OWNED_TENSOR))
    }
}
