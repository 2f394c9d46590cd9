//! The streams that a thread has entered, which it need not leave in the reverse order.
//!
//! Greenlets share a thread, and a callback may switch to another in the middle of a call. Each call
//! must then find its own stream when it resumes, and none may be left current after its call.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use super::stream::mirror;
use crate::process::shared::shared;
use crate::{Device, Stream};

struct Entry {
    number: u64,
    device: Device,
    stream: Stream,
    before: *mut c_void,
    /// The stream that was current, which `libtvm_ffi` may have set.
    outer: Stream,
}

thread_local! {
    /// The last entry of each device has its current stream.
    static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    static COUNT: Cell<u64> = const { Cell::new(0) };
}

/// Spares programs without a GPU the look at `ENTRIES`.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Makes a stream the current one of one device, until it is dropped.
#[derive(Debug)]
pub(super) struct Entered(u64);

impl Entered {
    pub fn new(device: Device, stream: Stream) -> Self {
        if !IS_IN_USE.load(Ordering::Relaxed) {
            IS_IN_USE.store(true, Ordering::Relaxed);
        }
        let number = COUNT.replace(COUNT.get() + 1);
        with_entries(|entries| push(entries, number, device, stream));
        Self(number)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        with_entries(|entries| remove(entries, self.0));
    }
}

/// `None` while the thread exits.
fn with_entries<R>(body: impl FnOnce(&mut Vec<Entry>) -> R) -> Option<R> {
    ENTRIES.try_with(|entries| body(&mut entries.borrow_mut())).ok()
}

fn push(entries: &mut Vec<Entry>, number: u64, device: Device, stream: Stream) {
    let outer = Stream::current(device);
    let before = (shared().swap_stream)(device, stream.as_raw());
    mirror(device, stream);
    entries.push(Entry { number, device, stream, before, outer });
}

fn remove(entries: &mut Vec<Entry>, number: u64) -> Option<Entry> {
    let index = entries.iter().rposition(|entry| entry.number == number)?;
    let entry = entries.remove(index);
    match entries[index..].iter_mut().find(|later| later.device == entry.device) {
        Some(later) => (later.before, later.outer) = (entry.before, entry.outer),
        None => {
            (shared().swap_stream)(entry.device, entry.before);
            mirror(entry.device, entry.outer);
        }
    }
    Some(entry)
}

/// The entry of each device's current stream.
fn current_entries(entries: &[Entry]) -> Vec<(Device, u64)> {
    let mut current: Vec<(Device, u64)> = Vec::new();
    for entry in entries.iter().rev() {
        if current.iter().all(|(device, _)| *device != entry.device) {
            current.push((entry.device, entry.number));
        }
    }
    current
}

/// Runs `body`, which may switch greenlets, and then makes the same streams current as before.
#[inline(always)]
pub fn keeping_streams<R>(body: impl FnOnce() -> R) -> R {
    let current = if IS_IN_USE.load(Ordering::Relaxed) { remember() } else { None };
    let result = body();
    if let Some(current) = current {
        resume(current);
    }
    result
}

#[cold]
fn remember() -> Option<Vec<(Device, u64)>> {
    with_entries(|entries| current_entries(entries)).filter(|current| !current.is_empty())
}

#[cold]
fn resume(current: Vec<(Device, u64)>) {
    with_entries(|entries| {
        for (device, number) in current {
            let last = entries.iter().rfind(|entry| entry.device == device);
            if last.is_some_and(|last| last.number != number)
                && let Some(entry) = remove(entries, number)
            {
                push(entries, number, device, entry.stream);
            }
        }
    });
}
