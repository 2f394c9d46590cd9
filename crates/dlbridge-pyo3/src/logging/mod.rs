//! Gives `tracing` events to Python's `logging`.
//!
//! The thread that logs runs no Python. It may hold a lock that a handler or the GIL's holder
//! wants, so it only leaves the event in a queue, which is delivered as deferred work.

mod levels;
mod queue;
mod record;

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use dlbridge_core::for_python::{LogEvent, LogSink, StrRef, at_fork, catch_panic};
use dlbridge_core::{Error, Result, log_to_host};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use self::levels::Levels;
use self::queue::Queue;
use self::record::Record;
use crate::cpython::OrError;
use crate::runtime::{init, is_attached, with_python, with_python_even_at_exit};

pub(crate) static SINK: LogSink = LogSink { subscribe, is_enabled, log };

/// Starts this copy if the thread has the GIL, as in a module's initialiser, and then subscribes.
pub fn log_to_python() -> Result<()> {
    if is_attached() {
        with_python_even_at_exit(init)??;
    }
    SINK.offer();
    log_to_host()
}

struct State {
    levels: Levels,
    /// What to call when the levels have changed.
    subscribers: Vec<extern "C" fn()>,
    queue: Queue,
}

/// No Python runs under this lock, and nothing waits there.
fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> =
        Mutex::new(State { levels: Levels::UNKNOWN, subscribers: Vec::new(), queue: Queue::EMPTY });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn subscribe(subscriber: extern "C" fn()) -> Option<Error> {
    let subscribe = |py: Python<'_>| {
        watch_fork();
        if state().subscribers.is_empty() {
            py.import("logging").or_error(py)?;
            levels::watch(py)?;
            register_handlers(py).or_error(py)?;
        }
        state().subscribers.push(subscriber);
        Ok(())
    };
    catch_panic(|| with_python(subscribe)).err()
}

extern "C" fn is_enabled(logger: StrRef<'_>, level: u8) -> bool {
    state().levels.admit(logger.get(), level)
}

extern "C" fn log(event: &LogEvent<'_>) {
    let _ = catch_panic(|| {
        queue::push(Record::of(event));
        Ok(())
    });
}

/// `logging` registered its own handlers when it was imported, so these run before them.
fn register_handlers(py: Python<'_>) -> PyResult<()> {
    let deliver = wrap_pyfunction!(queue::deliver_at_exit, py)?;
    py.import("atexit")?.call_method1("register", (deliver,))?;
    if let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? {
        let handlers = [
            ("before", wrap_pyfunction!(queue::pause, py)?),
            ("after_in_parent", wrap_pyfunction!(queue::resume, py)?),
        ];
        register.call((), Some(&handlers.into_py_dict(py)?))?;
    }
    Ok(())
}

/// Holds the lock through each fork, so that the child finds the state whole and unlocked.
fn watch_fork() {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, State>>> = const { Cell::new(None) });
    extern "C" fn before() {
        let _ = HELD.try_with(|held| held.set(Some(state())));
    }
    extern "C" fn in_parent() {
        let _ = HELD.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        if let Ok(Some(mut state)) = HELD.try_with(Cell::take) {
            // The parent delivers what is waiting.
            state.queue = Queue::EMPTY;
        }
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| at_fork(Some(before), Some(in_parent), Some(in_child)));
}
