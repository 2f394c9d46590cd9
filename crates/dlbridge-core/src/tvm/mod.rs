//! Apache TVM FFI's runtime, `libtvm_ffi`, whenever it is in the process.
//!
//! Its containers, functions and streams need nothing from this module: they are read through
//! dlbridge's own types. What is here has no counterpart in dlbridge.

mod allocator;
mod api;
mod class;
mod globals;
mod maps;
mod outbound;
mod reflection;

pub use self::allocator::allocate;
pub(crate) use self::allocator::{LentAllocator, allocate_for_kernel};
pub(crate) use self::api::{Api, TvmErrorSlot, exclusively};
pub use self::class::{ForeignClass, ForeignObject};
pub(crate) use self::globals::{global_function, global_names, remove_global, replace_global};
pub(crate) use self::outbound::{call_translated, give_away, may_need_translation};
pub use self::reflection::{Method as ForeignMethod, Type as ForeignType};

/// The operations of the library's own maps and dicts.
pub(crate) mod foreign_map {
    pub(crate) use super::maps::{entries, get, insert, len, remove};
}

/// Whether `libtvm_ffi` is in the process.
pub(crate) fn is_loaded() -> bool {
    Api::search().is_some()
}

/// Connects to `libtvm_ffi` if it is in the process, and says whether it is.
///
/// It then has our global functions, and an allocator for host tensors unless it has another.
/// Whoever loads the library calls this afterwards. Calling it again does no harm.
pub fn attach_tvm_ffi() -> bool {
    Api::search()
        .inspect(|api| globals::publish_all(api))
        .inspect(|api| api.offer_allocator())
        .is_some()
}
