//! The state that all copies of dlbridge share on the Python side: the GIL, the exit, and releases.

mod attach;
pub(crate) mod borrowed;
mod detach;
mod exit;
mod gate;
mod gate_shards;
#[cfg(target_os = "linux")]
pub(crate) mod pyo3_record;
mod queue;
mod release;
mod services;
mod stack;
mod strong_ref;
mod sweeper;
mod table;
mod tracers;

// `gate` and `queue` take their atomics from here, so that a test can give them loom's.
use std::sync::atomic;

use self::attach::Attachment;
pub(crate) use self::attach::{
    is_attached, is_callback_thread, is_python_thread, visit_python, with_python,
    with_python_even_at_exit,
};
pub(crate) use self::detach::{
    lend_detach, release_foreign, release_unlocked, release_value, run_detached, without_gil,
    without_gil_for,
};
pub(crate) use self::exit::{
    after_exit_handlers, before_foreign_call, is_exiting, watch_exit, watch_fork,
};
#[cfg(feature = "logging")]
pub(crate) use self::release::run_soon;
pub(crate) use self::release::{
    drain_releases, find_main_thread, is_in_call_from_python, when_attached,
};
pub(crate) use self::services::{Services, ThisCopy, init};
pub(crate) use self::stack::check_stack;
pub(crate) use self::strong_ref::{
    Anchor, AttachedScratch, DropAttached, HeldObject, OnceClass, StrongRef, run_later,
    run_when_attached,
};
pub(crate) use self::table::{
    Runtime, has_joined, is_native_tensor_class, is_published, open_classes, publish_or_join,
    runtime, set_namespace,
};
