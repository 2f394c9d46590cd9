//! The canonical status codes.

use std::fmt;

macro_rules! statuses {
    ($($(#[$doc:meta])* $variant:ident = $code:literal $name:literal,)*) => {
        /// The 17 canonical status codes, numbered as in gRPC, TensorFlow and XLA.
        ///
        /// The list is closed, so a `match` on it needs no wildcard.
        ///
        /// ```
        /// use dlbridge::{Error, Status};
        ///
        /// let status = Error::new("StopIteration", "").status();
        /// assert_eq!((status, status as i32), (Status::OutOfRange, 11));
        /// assert_eq!(status.name(), "OUT_OF_RANGE");
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(i32)]
        pub enum Status {
            $($(#[$doc])* $variant = $code,)*
        }

        impl Status {
            /// The status with this number.
            pub fn from_code(code: i32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The canonical name, such as `INVALID_ARGUMENT`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

statuses! {
    /// Success. No error has this status.
    Ok = 0 "OK",
    /// The caller gave up; `KeyboardInterrupt`.
    Cancelled = 1 "CANCELLED",
    /// No other code fits.
    Unknown = 2 "UNKNOWN",
    /// An argument is wrong; `ValueError` and `TypeError`.
    InvalidArgument = 3 "INVALID_ARGUMENT",
    /// Time ran out.
    DeadlineExceeded = 4 "DEADLINE_EXCEEDED",
    /// Something that was asked for does not exist.
    NotFound = 5 "NOT_FOUND",
    /// Something that was to be made exists.
    AlreadyExists = 6 "ALREADY_EXISTS",
    /// The caller is not allowed to do this.
    PermissionDenied = 7 "PERMISSION_DENIED",
    /// Memory or a quota ran out; `MemoryError`.
    ResourceExhausted = 8 "RESOURCE_EXHAUSTED",
    /// The system is in no state to do this, as when Python has shut down.
    FailedPrecondition = 9 "FAILED_PRECONDITION",
    /// A conflict with other work stopped this.
    Aborted = 10 "ABORTED",
    /// The end of a sequence; `StopIteration`.
    OutOfRange = 11 "OUT_OF_RANGE",
    /// This is not supported; `NotImplementedError`.
    Unimplemented = 12 "UNIMPLEMENTED",
    /// An invariant is broken; a panic.
    Internal = 13 "INTERNAL",
    /// Trying again later may work.
    Unavailable = 14 "UNAVAILABLE",
    /// Data is lost or corrupt.
    DataLoss = 15 "DATA_LOSS",
    /// The caller's identity is not known.
    Unauthenticated = 16 "UNAUTHENTICATED",
}

impl Status {
    /// The status of errors of this kind, unless they are given another.
    #[doc(hidden)]
    #[inline]
    pub fn of_kind(kind: &str) -> Self {
        match kind {
            "ValueError" | "TypeError" | "UnicodeError" => Self::InvalidArgument,
            "StopIteration" => Self::OutOfRange,
            "MemoryError" => Self::ResourceExhausted,
            "NotImplementedError" => Self::Unimplemented,
            "KeyboardInterrupt" => Self::Cancelled,
            super::PANIC => Self::Internal,
            _ => Self::Unknown,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
