//! Turns Rust's errors into the Python exceptions that fit.

use std::any::Any;
use std::error::Error as StdError;
use std::sync::OnceLock;
use std::{collections, io, num, str, string};

use super::{Error, Parts, Status, declared};

type Adopter = fn(&(dyn StdError + 'static)) -> Option<Error>;

static ADOPTER: OnceLock<Adopter> = OnceLock::new();

/// Lets the host recognise its own Rust error type, wherever in a chain it occurs.
pub fn set_error_adopter(adopter: Adopter) {
    ADOPTER.get_or_init(|| adopter);
}

impl Error {
    /// Converts any Rust error, with its chain of sources.
    ///
    /// I/O errors become `OSError` or a subclass, parsing errors `ValueError`, and most others
    /// `RuntimeError`. A dlbridge or PyO3 error stays what it is, and one that
    /// `#[dlbridge::exception]` declares gets its class.
    #[inline]
    pub fn from_std(error: impl Into<Box<dyn StdError + Send + Sync>> + 'static) -> Self {
        let mut slot = Some(error);
        if let Some(ours) = (&mut slot as &mut dyn Any).downcast_mut::<Option<Self>>() {
            return ours.take().expect("the slot was just filled");
        }
        convert(&*slot.expect("the slot was just filled").into())
    }
}

fn convert(error: &(dyn StdError + 'static)) -> Error {
    /// A chain of sources may lead back to itself, so it is followed only this far.
    const LONGEST_CHAIN: usize = 10_000;
    let (mut effects, mut innermost) = (Vec::new(), None);
    for link in std::iter::successors(Some(error), |&link| link.source()).take(LONGEST_CHAIN) {
        innermost = known(link);
        if innermost.is_some() {
            break;
        }
        effects.push(link);
    }
    let wrap = |cause, link| Some(convert_link(link, cause));
    effects.into_iter().rev().fold(innermost, wrap).expect("a chain has a first link")
}

/// The error that `error` is or wraps, if that is ours or the host's.
fn known(error: &(dyn StdError + 'static)) -> Option<Error> {
    // `io::Error` hides the error that it wraps from `source`.
    let inner = error.downcast_ref().and_then(io::Error::get_ref).map_or(error, |inner| inner);
    inner.downcast_ref().cloned().or_else(|| ADOPTER.get()?(inner))
}

fn convert_link(error: &(dyn StdError + 'static), cause: Option<Error>) -> Error {
    if let Some(declared) = declared::convert(error, cause.as_ref()) {
        return declared;
    }
    let (kind, status) = error.downcast_ref().map_or_else(|| (kind_of(error), None), io_kind);
    let parts = Parts::new(kind, error.to_string().into());
    Error::from_parts(Parts { status: status.unwrap_or(parts.status), cause, ..parts })
}

fn kind_of(error: &(dyn StdError + 'static)) -> &'static str {
    macro_rules! is {
        ($($type:ty),*) => { $(error.is::<$type>())||* };
    }
    if is!(num::ParseIntError, num::ParseFloatError, str::ParseBoolError) {
        "ValueError"
    } else if is!(str::Utf8Error, string::FromUtf8Error) {
        "UnicodeError"
    } else if is!(num::TryFromIntError) {
        "OverflowError"
    } else if is!(collections::TryReserveError) {
        "MemoryError"
    } else {
        "RuntimeError"
    }
}

fn io_kind(error: &io::Error) -> (&'static str, Option<Status>) {
    use io::ErrorKind::*;
    match error.kind() {
        NotFound => ("FileNotFoundError", Some(Status::NotFound)),
        AlreadyExists => ("FileExistsError", Some(Status::AlreadyExists)),
        PermissionDenied => ("PermissionError", Some(Status::PermissionDenied)),
        TimedOut => ("TimeoutError", Some(Status::DeadlineExceeded)),
        IsADirectory => ("IsADirectoryError", None),
        NotADirectory => ("NotADirectoryError", None),
        BrokenPipe => ("BrokenPipeError", None),
        ConnectionRefused => ("ConnectionRefusedError", None),
        ConnectionReset => ("ConnectionResetError", None),
        ConnectionAborted => ("ConnectionAbortedError", None),
        Interrupted => ("InterruptedError", None),
        WouldBlock => ("BlockingIOError", None),
        OutOfMemory => ("MemoryError", None),
        _ => ("OSError", None),
    }
}

macro_rules! from_std {
    ($($type:ty),*) => {$(
        impl From<$type> for Error {
            fn from(error: $type) -> Self {
                convert(&error)
            }
        }
    )*};
}

from_std!(
    io::Error,
    num::ParseIntError,
    num::ParseFloatError,
    num::TryFromIntError,
    str::Utf8Error,
    string::FromUtf8Error,
    collections::TryReserveError
);

impl From<Box<dyn StdError + Send + Sync>> for Error {
    fn from(error: Box<dyn StdError + Send + Sync>) -> Self {
        convert(&*error)
    }
}
