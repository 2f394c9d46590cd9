//! Which of the host's tasks is waiting for the future that this thread is polling.
//!
//! A callback that the future awaits runs in that task's context, wherever the callback came from.
//! Only the host can read the function that stands for the task.

use std::cell::Cell;

use crate::Function;
use crate::process::host;

thread_local!(static TASK: Cell<Option<Function>> = const { Cell::new(None) });

/// Runs `poll` on behalf of `task`.
pub(super) fn for_task<R>(task: &mut Option<Function>, poll: impl FnOnce() -> R) -> R {
    struct Swapped<'a>(&'a mut Option<Function>);
    impl Swapped<'_> {
        fn swap(&mut self) {
            let _ = TASK.try_with(|current| current.swap(Cell::from_mut(self.0)));
        }
    }
    impl Drop for Swapped<'_> {
        fn drop(&mut self) {
            self.swap();
        }
    }
    let mut swapped = Swapped(task);
    swapped.swap();
    poll()
}

pub(super) fn task() -> Option<Function> {
    let peek = |current: &Cell<Option<Function>>| {
        let task = current.take();
        current.set(task.clone());
        task
    };
    TASK.try_with(peek).ok().flatten()
}

/// The task that will wait for an async function which is being called.
pub(crate) fn task_of_new_call() -> Option<Function> {
    host::async_calls().and_then(|calls| (calls.this_task)()).or_else(task)
}
