//! Where any copy of dlbridge sends its `tracing` events, for the host to log.

use crate::sys::c_types::{AtomicRef, StrRef};
use crate::{Error, Map};

/// The host's log. One copy offers it, and the others use that one.
#[repr(C)]
pub struct LogSink {
    /// Starts the log if need be. The argument is called whenever `is_enabled` may have changed.
    pub subscribe: extern "C" fn(extern "C" fn()) -> Option<Error>,
    /// Whether the logger of this name takes events of this level. It never waits for the host.
    pub is_enabled: extern "C" fn(StrRef<'_>, u8) -> bool,
    /// Logs an event soon. It never waits for the host's lock.
    pub log: extern "C" fn(&LogEvent<'_>),
}

/// Holds the sink, once a copy has offered one.
pub type LogSlot = AtomicRef<Option<&'static LogSink>>;

/// One event, in the terms of Python's `logging`.
#[repr(C)]
pub struct LogEvent<'a> {
    /// The logger's dotted name.
    pub logger: StrRef<'a>,
    /// The level's number.
    pub level: u8,
    /// The line in `file`, or 0.
    pub line: u32,
    /// The source file, or nothing.
    pub file: StrRef<'a>,
    /// The message, followed by the fields.
    pub message: StrRef<'a>,
    /// The fields other than the message, by name.
    pub fields: &'a Map,
    /// The thread's name, or nothing. Only the copy of `std` that started a thread knows it.
    pub thread_name: StrRef<'a>,
}

impl LogSink {
    /// Makes this the process's sink, unless there is one.
    pub fn offer(&'static self) {
        super::host::log_slot().map(|slot| slot.replace_if(None, Some(self)));
    }
}
