//! Safe forms of CPython's C API, and the trampolines through which Python enters Rust.

mod arguments;
mod call;
mod coroutines;
mod descriptors;
pub mod dict_alarm;
pub mod entry;
mod exceptions;
mod free_list;
#[cfg(feature = "package")]
pub mod interception;
mod objects;
#[cfg(all(target_os = "linux", target_env = "gnu", not(Py_3_14)))]
pub mod thread_exit;

/// Elsewhere Python ends a thread without unwinding it, so there is nothing to guard against.
#[cfg(not(all(target_os = "linux", target_env = "gnu", not(Py_3_14))))]
pub mod thread_exit {
    pub fn guard_attached_thread() {}
    pub fn guard_thread() {}
    pub fn forget_latest_thread() {}
}

pub use self::arguments::{Arguments, OwnedArguments, optional, signature};
pub use self::call::{CallArgs, call, call_method, call_with, forward};
pub use self::coroutines::*;
pub use self::descriptors::{
    FunctionDefinition, add_property, new_class_method, new_method, new_static_method,
};
pub use self::exceptions::*;
pub use self::free_list::FreeList;
pub use self::objects::*;
