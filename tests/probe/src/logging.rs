//! `tracing` events for Python's `logging`.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use dlbridge::prelude::*;

crate::members! { log_to_python, log_levels, log_many, log_on_held_thread, log_under_lock, log_forever, log_then_wait_for }

#[dlbridge::export]
fn log_to_python() -> Result<()> {
    dlbridge::log_to_python()
}

/// Logs at each level, and returns how many of the events had their fields computed.
#[dlbridge::export]
fn log_levels() -> u32 {
    let mut computed = 0;
    let mut next = || {
        computed += 1;
        computed
    };
    let _span = tracing::error_span!("ignored").entered();
    tracing::trace!(n = next(), "trace");
    tracing::debug!(n = next(), "debug");
    tracing::info!(n = next(), "info");
    tracing::warn!(n = next(), rate = 0.5, name = "a b", shape = ?[2, 3], "{}% done\0", 50);
    tracing::error!(target: "other", n = next());
    computed
}

/// Each of `threads` threads logs the numbers below `count`. With none, this thread does.
#[dlbridge::export]
fn log_many(count: u64, #[default(0)] threads: usize) -> Result<()> {
    let log = || (0..count).for_each(|n| tracing::warn!(n));
    if threads == 0 {
        log();
    }
    std::thread::scope(|scope| {
        let named = |index| std::thread::Builder::new().name(format!("worker {index}"));
        (0..threads).try_for_each(|index| Ok(named(index).spawn_scoped(scope, log).map(drop)?))
    })
}

/// Waits for the threads that log, and keeps the GIL meanwhile.
#[dlbridge::export(hold_gil)]
fn log_on_held_thread(count: u64, threads: usize) -> Result<()> {
    log_many(count, threads)
}

/// Logs under a lock that each call takes.
#[dlbridge::export(hold_gil)]
fn log_under_lock(is_silent: bool) {
    static LOCK: Mutex<()> = Mutex::new(());
    let _held = LOCK.lock();
    if !is_silent {
        tracing::warn!("locked");
    }
}

#[dlbridge::export]
fn log_forever() {
    std::thread::spawn(|| (0..u64::MAX).for_each(|n| tracing::warn!(target: "forever", n)));
}

/// Logs, and then waits without any call of Python until the file at `path` exists.
#[dlbridge::export]
fn log_then_wait_for(path: PathBuf) {
    tracing::warn!("started");
    while !path.exists() {
        std::thread::sleep(Duration::from_millis(1));
    }
}
