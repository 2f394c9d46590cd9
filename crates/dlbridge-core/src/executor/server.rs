//! The callees behind executors and futures, which answer each [`Request`].

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::queue::{Completion, Outcome, Task, TaskQueue};
use crate::error::memory;
use crate::function::{Args, Callee, Reply};
use crate::value::Unpacked;
use crate::{Error, Function, Result, Value, ValueRef};

/// The first argument of every call. Copies of dlbridge share these numbers.
#[derive(Clone, Copy)]
pub(super) enum Request {
    Submit = 0,
    Wait = 1,
    WaitFor = 2,
    IsAsynchronous = 3,
    HasBeenUsed = 4,
    IsDone = 5,
    IsCancelled = 6,
    WhenDone = 7,
}

fn parse(args: &[ValueRef]) -> Option<(Request, &[ValueRef])> {
    use Request::*;
    let (request, rest) = args.split_first()?;
    let Unpacked::Int(request) = request.unpack() else { return None };
    let known = [Submit, Wait, WaitFor, IsAsynchronous, HasBeenUsed, IsDone, IsCancelled, WhenDone];
    Some((known.into_iter().find(|known| *known as i64 == request)?, rest))
}

fn unknown_request() -> Error {
    Error::new("NotImplementedError", "the executor comes from an older dlbridge")
}

pub(super) fn executor(is_asynchronous: bool) -> Function {
    Function::from_callee(ExecutorServer { is_asynchronous, queue: OnceLock::new() }, None)
}

struct ExecutorServer {
    is_asynchronous: bool,
    /// Made with the first task, so that an unused executor costs one allocation.
    queue: OnceLock<Arc<TaskQueue>>,
}

impl Callee for ExecutorServer {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        reply.send(self.answer(args))
    }
}

impl ExecutorServer {
    fn answer(&self, args: Args<'_>) -> Result<Value> {
        match parse(args.values()) {
            Some((Request::Submit, [function, args @ ..])) => {
                let args = memory::collect(args.iter().map(ValueRef::to_value))?;
                let task = Task { function: function.get()?, args, completion: Arc::default() };
                let (queue, completion) = (
                    self.queue.get_or_init(TaskQueue::new).in_this_process(),
                    task.completion.clone(),
                );
                if self.is_asynchronous {
                    queue.enqueue(task)?
                } else {
                    queue.run(task)?
                }
                Ok(Function::from_callee(FutureServer { queue: queue.clone(), completion }, None)
                    .into())
            }
            Some((Request::Wait, [])) => {
                Value::new(self.queue.get().map_or(Ok(()), |queue| queue.in_this_process().drain()))
            }
            Some((Request::IsAsynchronous, [])) => Ok(self.is_asynchronous.into()),
            Some((Request::HasBeenUsed, [])) => Ok(self.queue.get().is_some().into()),
            _ => Err(unknown_request()),
        }
    }
}

impl Drop for ExecutorServer {
    fn drop(&mut self) {
        self.queue.get().inspect(|queue| queue.in_this_process().close());
    }
}

struct FutureServer {
    queue: Arc<TaskQueue>,
    completion: Arc<Completion>,
}

impl Callee for FutureServer {
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        reply.send(self.answer(args))
    }
}

impl FutureServer {
    fn answer(&self, args: Args<'_>) -> Result<Value> {
        let outcome = &self.completion.outcome;
        let wait = |deadline| self.queue.wait_for_outcome(outcome, deadline);
        match parse(args.values()) {
            Some((Request::Wait, [])) => match wait(None)?.expect("there was no deadline") {
                Outcome::Ran(result) => result.clone(),
                Outcome::Cancelled(error) => Err(error.clone()),
            },
            Some((Request::WaitFor, [seconds])) => {
                let timeout = Duration::try_from_secs_f64(seconds.get()?).ok();
                Ok(wait(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))?
                    .is_some()
                    .into())
            }
            Some((Request::IsDone, [])) => Ok(outcome.get().is_some().into()),
            Some((Request::IsCancelled, [])) => {
                Ok(matches!(outcome.get(), Some(Outcome::Cancelled(_))).into())
            }
            Some((Request::WhenDone, [callback])) => {
                Value::new(self.queue.when_done(&self.completion, callback.get()?))
            }
            _ => Err(unknown_request()),
        }
    }
}
