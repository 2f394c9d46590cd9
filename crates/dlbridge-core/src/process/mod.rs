//! The state that exists once per process, however many copies of dlbridge are in it.

pub(crate) mod error_slot;
pub(crate) mod host;
pub(crate) mod log_sink;
pub(crate) mod registry;
pub(crate) mod shared;
#[cfg(feature = "logging")]
pub(crate) mod subscriber;
pub(crate) mod user_code;
