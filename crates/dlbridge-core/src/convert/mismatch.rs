//! Why a value could not be read, and where in a nested value that was.

use std::fmt::{self, Display, Write};

use crate::Error;

/// A value that does not fit its Rust type.
///
/// It does not yet know what the value was for. Its caller turns it into an [`Error`] such as
/// `fit(): argument 'options'['rate'] must be a float, got str`.
#[derive(Debug)]
pub struct Mismatch(Box<Reason>);

#[derive(Debug)]
enum Reason {
    Unfit {
        kind: &'static str,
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
        Self(Box::new(Reason::Unfit { kind, predicate: predicate.to_string(), path: Vec::new() }))
    }

    /// Records that the value lies at `segment` within its container.
    #[doc(hidden)]
    #[cold]
    pub fn at(mut self, segment: Segment) -> Self {
        if let Reason::Unfit { path, .. } = &mut *self.0 {
            path.push(segment);
        }
        self
    }

    /// Records that the value is a key of its container.
    #[doc(hidden)]
    #[cold]
    pub fn in_key(mut self) -> Self {
        if let Reason::Unfit { predicate, path, .. } = &mut *self.0 {
            path.clear();
            predicate.insert_str(0, "has a key that ");
        }
        self
    }

    /// The error, given what to call the outermost value.
    #[doc(hidden)]
    #[cold]
    pub fn about(self, subject: impl Display) -> Error {
        const LONGEST_PATH: usize = 12;
        match *self.0 {
            Reason::Failed(error) => error,
            Reason::Unfit { kind, predicate, path } => {
                let mut text = subject.to_string();
                text.extend(path.iter().rev().take(LONGEST_PATH).map(|segment| &*segment.0));
                let more = if path.len() > LONGEST_PATH { "..." } else { "" };
                let _: fmt::Result = write!(text, "{more} {predicate}");
                Error::new(kind, text)
            }
        }
    }
}

impl From<Error> for Mismatch {
    #[cold]
    fn from(error: Error) -> Self {
        Self(Box::new(Reason::Failed(error)))
    }
}
