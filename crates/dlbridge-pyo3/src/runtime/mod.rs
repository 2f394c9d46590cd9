//! The state that all copies of dlbridge share on the Python side: the GIL, the exit, and releases.

mod attach;
mod detach;
mod exit;
mod gate;
mod gate_shards;
mod queue;
mod release;
mod services;
mod stack;
mod strong_ref;
mod table;

// `gate` and `queue` take their atomics from here, so that a test can give them loom's.
use std::sync::atomic;

use self::attach::{Attachment, is_attached};
pub(crate) use self::attach::{
    delaying_exit, is_python_thread, with_python, with_python_even_at_exit,
};
pub(crate) use self::detach::{lend_detach, release_value, without_gil, without_gil_for};
pub(crate) use self::exit::watch_exit_and_fork;
pub(crate) use self::release::when_attached;
pub(crate) use self::services::{Services, ThisCopy, init};
pub(crate) use self::stack::check_stack;
pub(crate) use self::strong_ref::{
    AttachedScratch, DropAttached, OnceClass, StrongRef, StrongRefPair, run_when_attached,
};
use self::table::this_thread;
pub(crate) use self::table::{
    Runtime, is_native_tensor_class, is_published, publish_or_join, runtime, set_namespace,
};
