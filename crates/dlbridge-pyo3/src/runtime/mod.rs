//! Reaching Python from any thread, up to and past its exit.

mod attach;
mod detach;
mod gate;
mod gate_shards;
mod queue;
pub(crate) mod release;
mod stack;
mod strong_ref;
mod table;

pub(crate) use self::attach::{
    Attachment, attach, delaying_exit, detach, enter_gate, is_attached, is_python_thread,
    leave_gate, with_python,
};
pub(crate) use self::detach::{lend_detach, release_value, without_gil, without_gil_for};
pub(crate) use self::stack::check_stack;
pub(crate) use self::strong_ref::{DropAttached, StrongRef, StrongRefPair};
pub(crate) use self::table::{Runtime, init, runtime, tensor_class, this_thread};

use std::sync::atomic;
use std::time::{Duration, Instant};

use pyo3::Python;

/// Refuses all later callbacks, and lets those in flight finish.
pub(crate) fn close_gate(py: Python<'_>) {
    /// A callback may be blocked for good, and the exit must not be.
    const PATIENCE: Duration = Duration::from_secs(3);
    let start = Instant::now();
    let pause = || {
        std::thread::sleep(Duration::from_micros(200));
        start.elapsed() < PATIENCE
    };
    without_gil(py, || gate_shards::close(pause));
}

pub(crate) extern "C" fn reset_after_fork() {
    gate_shards::reset_after_fork();
    release::reset_after_fork();
}
