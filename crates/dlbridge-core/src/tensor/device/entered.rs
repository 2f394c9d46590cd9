//! What a thread has made current for its calls, which it need not leave in the reverse order.
//!
//! Greenlets share a thread, and a callback may switch to another in the middle of a call. Each call
//! must then find its own stream, GPU and allocator when it resumes, and none may be left current
//! after its call.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cuda::Context;
use super::stream::mirror;
use crate::process::shared::shared;
use crate::tvm::LentAllocator;
use crate::{Device, Stream};

/// A value for something of which a thread has one at a time.
#[derive(Clone)]
pub(crate) enum Setting {
    /// `libtvm_ffi` keeps a stream too, which foreign code may have changed.
    Stream {
        device: Device,
        ours: *mut c_void,
        theirs: Stream,
    },
    Gpu(Context),
    Allocator(LentAllocator),
}

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Stream(Device),
    Gpu,
    Allocator,
}

impl Setting {
    fn subject(&self) -> Subject {
        match self {
            Self::Stream { device, .. } => Subject::Stream(*device),
            Self::Gpu(_) => Subject::Gpu,
            Self::Allocator(_) => Subject::Allocator,
        }
    }

    /// Makes this the thread's, and returns the one that it replaces.
    fn apply(&self) -> Self {
        match *self {
            Self::Stream { device, ours, theirs } => {
                let theirs_before = Stream::current(device);
                let ours = (shared().swap_stream)(device, ours);
                mirror(device, theirs);
                Self::Stream { device, ours, theirs: theirs_before }
            }
            // The context has been current before, so only a driver that is ending refuses it.
            Self::Gpu(context) => Self::Gpu(context.make_current().unwrap_or(context)),
            Self::Allocator(ref allocator) => Self::Allocator(allocator.install()),
        }
    }
}

struct Entry {
    number: u64,
    setting: Setting,
    before: Setting,
}

thread_local! {
    /// The last entry of each subject is the current one.
    static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    static COUNT: Cell<u64> = const { Cell::new(0) };
}

/// Spares programs without a GPU the look at `ENTRIES`.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Keeps a setting current until it is dropped.
#[derive(Debug)]
pub(crate) struct Entered(u64);

impl Entered {
    pub fn new(setting: Setting) -> Self {
        let before = setting.apply();
        Self::applied(setting, before)
    }

    /// For a setting that has just replaced `before`.
    pub fn applied(setting: Setting, before: Setting) -> Self {
        if !IS_IN_USE.load(Ordering::Relaxed) {
            IS_IN_USE.store(true, Ordering::Relaxed);
        }
        let number = COUNT.replace(COUNT.get() + 1);
        let entry = Entry { number, setting, before: before.clone() };
        if with_entries(|entries| entries.push(entry)).is_none() {
            before.apply();
        }
        Self(number)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // An allocator holds tensors, so the entry is dropped only once the list is free again.
        drop(with_entries(|entries| remove(entries, self.0)));
    }
}

/// `None` while the thread exits.
fn with_entries<R>(body: impl FnOnce(&mut Vec<Entry>) -> R) -> Option<R> {
    ENTRIES.try_with(|entries| body(&mut entries.borrow_mut())).ok()
}

fn remove(entries: &mut Vec<Entry>, number: u64) -> Option<Entry> {
    let index = entries.iter().rposition(|entry| entry.number == number)?;
    let mut entry = entries.remove(index);
    let subject = entry.setting.subject();
    match entries[index..].iter_mut().find(|later| later.setting.subject() == subject) {
        Some(later) => std::mem::swap(&mut later.before, &mut entry.before),
        None => entry.before = entry.before.apply(),
    }
    Some(entry)
}

/// The current entry of each subject.
fn current_entries(entries: &[Entry]) -> Vec<(Subject, u64)> {
    let mut current: Vec<(Subject, u64)> = Vec::new();
    for entry in entries.iter().rev() {
        if current.iter().all(|(subject, _)| *subject != entry.setting.subject()) {
            current.push((entry.setting.subject(), entry.number));
        }
    }
    current
}

/// The devices on which this copy has made a stream current for this thread.
pub(super) fn devices_with_streams() -> Vec<Device> {
    let current = if IS_IN_USE.load(Ordering::Relaxed) { remember() } else { None };
    let device = |(subject, _)| if let Subject::Stream(it) = subject { Some(it) } else { None };
    current.into_iter().flatten().filter_map(device).collect()
}

/// Runs `body`, which may switch greenlets, and then makes the same settings current as before.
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
fn remember() -> Option<Vec<(Subject, u64)>> {
    with_entries(|entries| current_entries(entries)).filter(|current| !current.is_empty())
}

#[cold]
fn resume(current: Vec<(Subject, u64)>) {
    with_entries(|entries| {
        for (subject, number) in current {
            let last = entries.iter().rfind(|entry| entry.setting.subject() == subject);
            if last.is_some_and(|last| last.number != number)
                && let Some(entry) = remove(entries, number)
            {
                entries.push(Entry { before: entry.setting.apply(), ..entry });
            }
        }
    });
}
