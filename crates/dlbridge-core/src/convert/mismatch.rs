//! Why a value could not be read, and where in a nested value that was.

use std::borrow::Cow;
use std::fmt::Display;

use crate::Error;
use crate::error::memory::brief;
use crate::error::{Diagnosis, Explanation, Reason};
use crate::sys::c_types::StaticStr;

/// A value that does not fit its Rust type.
///
/// It does not yet know what the value was for. Its caller turns it into an [`Error`] such as
/// `fit(): argument 'options'['rate'] must be a float, got str`.
#[derive(Debug)]
pub struct Mismatch(Box<Inner>);

#[derive(Debug)]
enum Inner {
    Unfit {
        kind: Cow<'static, str>,
        reason: Reason,
        predicate: String,
        /// Innermost first.
        path: Vec<Segment>,
    },
    /// Someone else's error, which must arrive unchanged.
    Failed(Error),
}

/// One step into a nested value, as Python would write it.
#[derive(Debug)]
pub struct Segment(pub String);

impl From<usize> for Segment {
    fn from(index: usize) -> Self {
        Self(format!("[{index}]"))
    }
}

impl Mismatch {
    /// A `TypeError`: "must be `expected`, got `got`".
    #[cold]
    pub fn wrong_type(expected: impl Display, got: impl Display) -> Self {
        Self::new("TypeError", format_args!("must be {expected}, got {got}"))
    }

    /// A `ValueError`: "must be `expected`, got `got`".
    #[cold]
    pub fn wrong_value(expected: impl Display, got: impl Display) -> Self {
        Self::new("ValueError", format_args!("must be {expected}, got {got}"))
    }

    /// `predicate` continues a sentence whose subject is the value.
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: &'static str, predicate: impl Display) -> Self {
        Self::with_reason(kind, Reason::OTHER, predicate)
    }

    pub(crate) fn with_reason(kind: &'static str, reason: Reason, predicate: impl Display) -> Self {
        let predicate = brief(predicate);
        Self(Box::new(Inner::Unfit { kind: kind.into(), reason, predicate, path: Vec::new() }))
    }

    /// Undoes `about("")`, which is how a mismatch gets from one copy of dlbridge to another.
    #[cold]
    pub(super) fn from_wording(error: &Error) -> Self {
        let Explanation { reason, subject: path, .. } = error.explanation();
        Self(Box::new(Inner::Unfit {
            kind: error.kind().to_owned().into(),
            reason,
            predicate: error.message()[path.len()..].trim_start().into(),
            path: vec![Segment(path.into())],
        }))
    }

    /// Whether this holds an error of other code, which [`Mismatch::about`] leaves as it is.
    #[doc(hidden)]
    pub fn is_passed_on(&self) -> bool {
        matches!(*self.0, Inner::Failed(_))
    }

    /// That error of other code.
    #[doc(hidden)]
    pub fn error(&self) -> Option<&Error> {
        if let Inner::Failed(error) = &*self.0 { Some(error) } else { None }
    }

    /// Records that the value lies at `segment` within its container.
    #[doc(hidden)]
    #[cold]
    pub fn at(mut self, segment: Segment) -> Self {
        if let Inner::Unfit { path, .. } = &mut *self.0 {
            path.push(segment);
        }
        self
    }

    /// Records that the value is a key of its container.
    #[doc(hidden)]
    #[cold]
    pub fn in_key(mut self) -> Self {
        if let Inner::Unfit { predicate, path, .. } = &mut *self.0 {
            path.clear();
            predicate.insert_str(0, "has a key that ");
        }
        self
    }

    /// The error, given what to call the outermost value.
    #[doc(hidden)]
    #[cold]
    pub fn about(self, subject: impl Display) -> Error {
        self.into_error(subject, None)
    }

    /// The error about the result of the function that `name` names, if it has a name.
    #[doc(hidden)]
    #[cold]
    pub fn about_result(self, name: impl FnOnce() -> Option<String>) -> Error {
        let name = if self.is_passed_on() { None } else { name() };
        let prefix = name.map(|name| format!("{name}(): ")).unwrap_or_default();
        self.about(format_args!("{prefix}the function's result"))
    }

    /// Like [`Mismatch::about`]. `refused_by` is the function whose argument the value is.
    #[cold]
    pub(crate) fn into_error(self, subject: impl Display, refused_by: Option<StaticStr>) -> Error {
        const LONGEST_PATH: usize = 12;
        match *self.0 {
            Inner::Failed(error) => error,
            Inner::Unfit { kind, reason, predicate, path } => {
                let mut text = subject.to_string();
                text.extend(path.iter().rev().take(LONGEST_PATH).map(|segment| &*segment.0));
                let more = if path.len() > LONGEST_PATH { "..." } else { "" };
                text.push_str(more);
                let subject_len = text.len().try_into().unwrap_or(0);
                let message = format!("{text} {predicate}");
                Error::diagnosed(&kind, message, Diagnosis { reason, subject_len, refused_by })
            }
        }
    }
}

impl From<Error> for Mismatch {
    #[cold]
    fn from(error: Error) -> Self {
        Self(Box::new(Inner::Failed(error)))
    }
}
