//! Calls from Python to native code, and back.

pub(crate) mod callback;
pub(crate) mod direct;
pub(crate) mod exported;
pub(crate) mod operators;
pub(crate) mod py_func;
