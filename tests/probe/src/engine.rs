//! What an engine does: calls by token, executors and logging.

use std::io::Write;
use std::sync::{Mutex, Once};
use std::time::Duration;

use dlbridge::prelude::*;
use dlbridge::{Executor, ValueRef};

crate::members! {
    call_by_token, call_by_token_on_thread, is_worth_logging, take_log, submit_natively, executor_is_asynchronous,
    apply_with_executor,
}

#[dlbridge::export]
fn call_by_token(token: &str, #[rest] args: Vec<&ValueRef>) -> Result<Value> {
    dlbridge::call_by_token(token, args)
}

#[dlbridge::export]
fn call_by_token_on_thread(token: String, #[rest] args: Vec<Value>) -> Result<Value> {
    std::thread::spawn(move || dlbridge::call_by_token(&token, args)).join().expect("no panic")
}

#[dlbridge::export]
fn is_worth_logging(f: Function) -> Option<bool> {
    f.call::<()>(()).err().map(|error| error.is_worth_logging())
}

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct ToLog;

impl Write for ToLog {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().expect("no panic").write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// What this extension's `tracing` subscriber has seen since the last call. The first installs it.
#[dlbridge::export]
fn take_log() -> Result<String> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing_subscriber::fmt().with_writer(|| ToLog).init());
    Ok(String::from_utf8(std::mem::take(&mut *LOG.lock().expect("no panic")))?)
}

/// Puts a native task on the current executor, which sleeps, then fills `out` or else fails.
#[dlbridge::export]
fn submit_natively(out: Option<Tensor>) -> Result<()> {
    let task = Function::new(|out: Option<Tensor>| {
        std::thread::sleep(Duration::from_millis(20));
        let out = out.ok_or_else(|| {
            Error::new("KeyError", "no output").with_status(dlbridge::Status::NotFound)
        })?;
        out.view_mut::<f32, ANY_RANK>()?.fill(7.0);
        Result::<()>::Ok(())
    });
    Executor::current().submit(&task, (out,)).map(drop)
}

#[dlbridge::export]
fn executor_is_asynchronous() -> bool {
    Executor::current().is_asynchronous()
}

/// Calls `f()` with a new executor, and says whether that is still the current one afterwards.
#[dlbridge::export]
fn apply_with_executor(f: Function, asynchronous: bool) -> Result<bool> {
    let executor = if asynchronous { Executor::asynchronous() } else { Executor::synchronous() };
    let _current = executor.enter();
    f.call::<()>(())?;
    Ok(Executor::current().is_asynchronous() == asynchronous)
}
