//! Safe forms of CPython's C API, and the trampolines through which Python enters Rust.

mod arguments;
mod call;
mod descriptors;
pub mod entry;
mod exceptions;
mod free_list;
mod objects;

pub use self::arguments::{Arguments, optional, signature};
pub use self::call::{CallArgs, call, call_method, call_with};
pub use self::descriptors::{FunctionDefinition, add_property, new_method, new_static_method};
pub use self::exceptions::*;
pub use self::free_list::FreeList;
pub use self::objects::*;
