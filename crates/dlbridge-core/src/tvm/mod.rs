//! Apache TVM FFI's runtime, `libtvm_ffi`, whenever it is in the process.
//!
//! Its containers, functions and streams need nothing from this module: they are read through
//! dlbridge's own types. What is here has no counterpart in dlbridge.

mod allocator;
mod api;
mod class;
pub(crate) mod globals;
pub(crate) mod maps;
mod outbound;
pub(crate) mod reflection;

pub use self::allocator::allocate;
pub(crate) use self::api::{Api, exclusively};
pub use self::class::{ForeignClass, ForeignObject};
pub(crate) use self::outbound::{call_translated, give_away, may_need_translation};

/// Meets `libtvm_ffi` if it is in the process, and says whether it is.
///
/// It then has our global functions, and an allocator for host tensors unless it has another.
/// Whoever loads the library calls this afterwards. Calling it again does no harm.
pub fn attach_tvm_ffi() -> bool {
    Api::find()
        .inspect(|api| globals::publish_all(api))
        .inspect(|api| allocator::offer(api))
        .is_some()
}
