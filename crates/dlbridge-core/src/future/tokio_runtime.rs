//! The tokio runtime that async functions run on.

use tokio::runtime::{Builder, Handle};

use crate::sys::c_types::AtomicRef;
use crate::sys::fork::{count_forks, generation};
use crate::{Error, Result};

/// Workers call Python, which expects as much stack as its own threads have.
const STACK_SIZE: usize = 8 << 20;

struct Chosen {
    handle: Handle,
    is_users: bool,
    /// The [`generation`] of the process that has its threads.
    generation: u16,
}

/// It has no lock, so a fork cannot leave it locked.
static CHOSEN: AtomicRef<Option<&Chosen>> = AtomicRef::new(None);

impl Chosen {
    fn leak(handle: Handle, is_users: bool) -> &'static Self {
        count_forks();
        Box::leak(Box::new(Self { handle, is_users, generation: generation() }))
    }
}

/// Has this extension's or library's async functions run on your own tokio runtime from now on.
///
/// Without this call, the first of them starts a runtime with one worker for each core. Yours must
/// have workers, or else a thread that stays in its `block_on`. A forked child has neither, so there
/// async functions fail until it has called this with a new runtime.
///
/// ```
/// let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build()?;
/// dlbridge::set_tokio_runtime(runtime.handle().clone());
/// # std::io::Result::Ok(())
/// ```
pub fn set_tokio_runtime(handle: Handle) {
    CHOSEN.store(Some(Chosen::leak(handle, true)));
}

#[inline]
pub(super) fn handle() -> Result<&'static Handle> {
    match CHOSEN.load() {
        Some(chosen) if chosen.generation == generation() => Ok(&chosen.handle),
        outdated => start(outdated),
    }
}

#[cold]
fn start(outdated: Option<&'static Chosen>) -> Result<&'static Handle> {
    if outdated.is_some_and(|chosen| chosen.is_users) {
        return Err(Error::runtime_error(
            "the tokio runtime did not survive the fork; give `set_tokio_runtime` a new one",
        ));
    }
    let mut builder = Builder::new_multi_thread();
    builder.enable_all().thread_name("dlbridge-tokio").thread_stack_size(STACK_SIZE);
    let runtime = builder.build()?;
    if CHOSEN.replace_if(outdated, Some(Chosen::leak(runtime.handle().clone(), false))) {
        // It is never shut down, since the exit would then wait for its tasks.
        std::mem::forget(runtime);
    } else {
        runtime.shutdown_background();
    }
    handle()
}
