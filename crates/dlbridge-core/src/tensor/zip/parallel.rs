//! Shares a loop among rayon's threads.

use std::process;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelIterator, split};

use super::plan::Plan;

/// The process in which rayon's global pool, if there is one, has its threads. They do not survive
/// `fork`, so a child, such as the worker of a data loader, would wait for them for ever.
static POOL_OWNER: AtomicU32 = AtomicU32::new(0);

/// Tells the process that loaded this library from those that are forked from it. Without this
/// call, the first process to run a parallel loop is taken for it.
pub fn note_first_process() {
    let _ = POOL_OWNER.compare_exchange(0, process::id(), Relaxed, Relaxed);
}

/// Calls `run` on parts of `plan` that together cover each index once.
pub fn for_each_part(plan: Plan, run: &(dyn Fn(Plan) + Sync)) {
    if has_threads() { split(plan, Plan::halve).for_each(run) } else { run(plan) }
}

fn has_threads() -> bool {
    note_first_process();
    let this = process::id();
    // A child can start the pool only if no ancestor has.
    if POOL_OWNER.load(Relaxed) != this && ThreadPoolBuilder::new().build_global().is_ok() {
        POOL_OWNER.store(this, Relaxed);
    }
    POOL_OWNER.load(Relaxed) == this || rayon::current_thread_index().is_some()
}
