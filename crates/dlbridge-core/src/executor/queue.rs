//! An executor's queue and thread. No task runs, and no value is dropped, under its lock.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crate::{Error, Function, Result, Status, Value, check_interrupt};

/// How often a wait looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(25);
/// Tasks are often Python, which expects a stack of the main thread's size.
const STACK_SIZE: usize = 8 << 20;

pub(super) enum Outcome {
    Ran(Result<Value>),
    Cancelled(Error),
}

/// What a task shares with its future.
#[derive(Default)]
pub(super) struct Completion {
    pub outcome: OnceLock<Outcome>,
    /// Only a thread that has the queue's lock takes this one, so no callback misses the outcome.
    callbacks: Mutex<Vec<Function>>,
}

impl Completion {
    fn callbacks(&self) -> MutexGuard<'_, Vec<Function>> {
        self.callbacks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Task {
    pub function: Function,
    pub args: Vec<Value>,
    pub completion: Arc<Completion>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Task>,
    /// Queued and running tasks.
    unfinished: usize,
    /// The first failure that has not been reported.
    failure: Option<Error>,
    worker: Option<ThreadId>,
    is_closed: bool,
}

pub(super) struct TaskQueue {
    process: u32,
    state: Mutex<State>,
    work_arrived: Condvar,
    task_finished: Condvar,
    /// A forked child has neither the thread nor a usable lock, so it starts a queue of its own.
    in_child: OnceLock<Arc<TaskQueue>>,
}

fn cannot_wait(why: &'static str) -> Error {
    Error::runtime_error(why).with_status(Status::FailedPrecondition)
}

/// A callback fails only by a panic, which the panic hook has reported.
fn run_callback(callback: Function) {
    let _ = callback.call::<()>(());
}

impl TaskQueue {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            process: std::process::id(),
            state: Mutex::default(),
            work_arrived: Condvar::new(),
            task_finished: Condvar::new(),
            in_child: OnceLock::new(),
        })
    }

    pub fn in_this_process(self: &Arc<Self>) -> &Arc<Self> {
        if self.process == std::process::id() {
            self
        } else {
            self.in_child.get_or_init(Self::new).in_this_process()
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `task` on this thread. Ctrl-C fails this call, since nobody may ever read the outcome.
    pub fn run(&self, task: Task) -> Result<()> {
        let completion = task.completion.clone();
        self.state().unfinished += 1;
        let is_ctrl_c = |error: &Error| error.is_builtin("KeyboardInterrupt");
        self.finish(task, None);
        let Some(Outcome::Ran(Err(error))) = completion.outcome.get() else { return Ok(()) };
        if !is_ctrl_c(error) {
            return Ok(());
        }
        let _reported_here = self.state().failure.take_if(|failure| is_ctrl_c(failure));
        Err(error.clone())
    }

    pub fn enqueue(self: &Arc<Self>, task: Task) -> Result<()> {
        let mut state = self.state();
        if state.worker.is_none() {
            let (queue, builder) =
                (self.clone(), thread::Builder::new().name("dlbridge-executor".into()));
            match builder.stack_size(STACK_SIZE).spawn(move || queue.work()) {
                Ok(worker) => state.worker = Some(worker.thread().id()),
                Err(error) => {
                    drop(state);
                    return Err(Error::from(error).with_status(Status::ResourceExhausted));
                }
            }
        }
        state.unfinished += 1;
        state.queue.push_back(task);
        self.work_arrived.notify_one();
        Ok(())
    }

    /// Lets the thread end once the queue is empty.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.work_arrived.notify_one();
    }

    fn work(&self) {
        loop {
            let idle = |state: &mut State| state.queue.is_empty() && !state.is_closed;
            let mut state = self
                .work_arrived
                .wait_while(self.state(), idle)
                .unwrap_or_else(PoisonError::into_inner);
            let Some(task) = state.queue.pop_front() else { return };
            let earlier_failure = state.failure.clone();
            drop(state);
            self.finish(task, earlier_failure);
        }
    }

    fn finish(&self, task: Task, cancelled_by: Option<Error>) {
        let Task { function, args, completion } = task;
        let result = cancelled_by
            .map_or_else(|| Outcome::Ran(function.call(args.as_slice())), Outcome::Cancelled);
        // These are dropped before the outcome is published, so that a waiter finds them released.
        drop((function, args));
        let mut failure =
            if let Outcome::Ran(Err(error)) = &result { Some(error.clone()) } else { None };
        let mut state = self.state();
        if state.failure.is_none() {
            state.failure = failure.take();
        }
        completion.outcome.get_or_init(|| result);
        let callbacks = std::mem::take(&mut *completion.callbacks());
        if !callbacks.is_empty() {
            // Whoever waits for this task goes on now, and whoever waits for the executor afterwards.
            drop(state);
            self.task_finished.notify_all();
            callbacks.into_iter().for_each(run_callback);
            state = self.state();
        }
        state.unfinished -= 1;
        drop(state);
        self.task_finished.notify_all();
    }

    /// Waits until `ready` gives something, or `deadline` passes.
    fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        loop {
            let mut state = self.state();
            if let Some(found) = ready(&mut state) {
                return Ok(Some(found));
            }
            let left = deadline
                .map_or(POLL, |deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return Ok(None);
            }
            if state.worker == Some(thread::current().id()) {
                return Err(cannot_wait("a task cannot wait for the executor that runs it"));
            }
            drop(self.task_finished.wait_timeout(state, left.min(POLL)));
            check_interrupt()?;
        }
    }

    /// Waits for every task, and takes the first failure.
    pub fn drain(&self) -> Result<()> {
        // A synchronous executor has no worker, and does not wait: an unfinished task may be the
        // one that is calling this.
        let is_over = |state: &State| state.unfinished == 0 || state.worker.is_none();
        let failure = self.wait(None, |state| is_over(state).then(|| state.failure.take()))?;
        failure.flatten().map_or(Ok(()), Err)
    }

    pub fn wait_for_outcome<'o>(
        &self,
        outcome: &'o OnceLock<Outcome>,
        deadline: Option<Instant>,
    ) -> Result<Option<&'o Outcome>> {
        if let Some(outcome) = outcome.get() {
            return Ok(Some(outcome));
        }
        self.check_process()?;
        self.wait(deadline, |_| outcome.get())
    }

    /// Calls `callback` once the task has its outcome: here if it has, and else on its thread.
    pub fn when_done(&self, completion: &Completion, callback: Function) -> Result<()> {
        if completion.outcome.get().is_none() {
            self.check_process()?;
            let _state = self.state();
            if completion.outcome.get().is_none() {
                completion.callbacks().push(callback);
                return Ok(());
            }
        }
        run_callback(callback);
        Ok(())
    }

    fn check_process(&self) -> Result<()> {
        let is_forked = self.process != std::process::id();
        if is_forked { Err(cannot_wait("the task stayed with the parent process")) } else { Ok(()) }
    }
}
