//! Runs functions in order, now or on a thread of their own.
//!
//! An executor and a future are each a [`Function`] whose first argument says what to do. That
//! lets every copy of dlbridge use those of any other, with no layout to agree on.

mod queue;
mod server;

use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use self::server::Request;
use crate::error::memory;
use crate::process::host;
use crate::process::shared::shared;
use crate::{FromValue, Function, IntoArgs, Result, Value};

/// Runs submitted functions in the order of submission. Cloning shares it.
///
/// Dropping the last clone does not wait: the tasks that are queued still run.
///
/// ```
/// use dlbridge::{Executor, Function, Result};
///
/// let executor = Executor::asynchronous();
/// let square = executor.submit(&Function::new(|x: i64| x * x), (7,))?;
/// assert_eq!(square.wait::<i64>()?, 49);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Executor(Function);

impl Executor {
    /// An executor that runs each task at once, on the thread that submits it.
    pub fn synchronous() -> Self {
        Self(server::executor(false))
    }

    /// An executor with a queue and a thread of its own, which starts with the first task.
    ///
    /// Once a task has failed, every later one is cancelled until [`wait`](Self::wait) has
    /// reported that failure.
    pub fn asynchronous() -> Self {
        Self(server::executor(true))
    }

    /// The executor of this thread, or of the asyncio task or greenlet that is running on it.
    /// Unless one has been entered, that is a new synchronous one.
    ///
    /// Where a task or greenlet may have entered one, this takes the GIL to ask which is running.
    pub fn current() -> Self {
        Self::current_with_scope().0
    }

    /// The current executor, and the number of the scope that made it so, or else 0.
    #[doc(hidden)]
    pub fn current_with_scope() -> (Self, u64) {
        let mut scope = 0;
        let current = match host::executor_scopes() {
            Some(scopes) => (scopes.current)(&mut scope),
            None => {
                let current = swap_thread_executor(None);
                swap_thread_executor(current.clone());
                current
            }
        };
        (current.map_or_else(Self::synchronous, Self), scope)
    }

    /// Makes this the [current](Self::current) executor until the guard is dropped.
    ///
    /// On a thread of Python's, this takes the GIL to ask which greenlet is running.
    pub fn enter(&self) -> ExecutorGuard {
        self.open_scope(false)
    }

    /// Like [`Executor::enter`]. `may_be_suspended` says that the guard may outlast the caller's
    /// frame, as that of a `with` block in a coroutine does.
    #[doc(hidden)]
    pub fn open_scope(&self, may_be_suspended: bool) -> ExecutorGuard {
        let (scope, before) = match host::executor_scopes() {
            Some(scopes) => ((scopes.open)(self.0.clone(), may_be_suspended), None),
            None => (0, swap_thread_executor(Some(self.0.clone()))),
        };
        ExecutorGuard { scope, before, same_thread: PhantomData }
    }

    /// Runs `function` with `args` once the earlier tasks are done.
    ///
    /// This fails if the task cannot be queued. The task's own failure is the future's,
    /// except that a synchronous executor fails here when Ctrl-C interrupts the task.
    pub fn submit(&self, function: &Function, args: impl IntoArgs) -> Result<Future> {
        let head = [Value::from(Request::Submit as i64), function.clone().into()];
        args.lend(|args| {
            let request = memory::collect(Value::as_refs(&head).iter().chain(args).map(Ok))?;
            self.0.call(request.as_slice()).map(Future)
        })
    }

    /// Waits until no task is left, and reports the first failure since the last such report.
    ///
    /// Ctrl-C interrupts it. Do not call it with the GIL, which the tasks may need.
    pub fn wait(&self) -> Result<()> {
        self.0.call((Request::Wait as i64,))
    }

    /// Whether tasks run on a thread of their own.
    pub fn is_asynchronous(&self) -> bool {
        ask(&self.0, Request::IsAsynchronous)
    }

    /// Whether any task has ever been submitted.
    #[doc(hidden)]
    pub fn has_been_used(&self) -> bool {
        ask(&self.0, Request::HasBeenUsed)
    }

    /// A number that only clones of this executor share.
    #[doc(hidden)]
    pub fn id(&self) -> usize {
        self.0.as_object().as_raw().addr()
    }
}

/// Replaces the one executor that is kept for each thread. Where the host keeps no scopes, and to
/// copies of revision 0, that is the current one.
pub fn swap_thread_executor(executor: Option<Function>) -> Option<Function> {
    (shared().swap_executor)(executor)
}

fn ask(server: &Function, question: Request) -> bool {
    server.call((question as i64,)).unwrap_or(false)
}

/// Restores the earlier executor when it is dropped; see [`Executor::enter`].
#[must_use = "the executor is current only while the guard lives"]
#[derive(Debug)]
pub struct ExecutorGuard {
    /// The number of its scope, or 0 if the host keeps none and `before` is to be restored.
    scope: u64,
    before: Option<Function>,
    same_thread: PhantomData<*mut ()>,
}

impl ExecutorGuard {
    #[doc(hidden)]
    pub fn scope(&self) -> u64 {
        self.scope
    }
}

impl Drop for ExecutorGuard {
    fn drop(&mut self) {
        match host::executor_scopes().filter(|_| self.scope != 0) {
            Some(scopes) => (scopes.close)(self.scope),
            None => drop(swap_thread_executor(self.before.take())),
        }
    }
}

/// The outcome of a submitted task, to wait for on any thread. Cloning shares it.
///
/// It comes from [`Executor::submit`]. [`wait`](Self::wait) blocks, and `.await` gives the result
/// as a [`Value`] on any runtime. An await that is dropped leaves the task running.
///
/// ```
/// use dlbridge::{Executor, Function, Result};
///
/// async fn square(executor: &Executor, x: i64) -> Result<i64> {
///     executor.submit(&Function::new(|x: i64| x * x), (x,))?.await?.get()
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Future(Function);

impl Future {
    /// Waits for the task, and gives its result or its error. A cancelled task has the error that
    /// cancelled it.
    ///
    /// Ctrl-C interrupts it. Do not call it with the GIL, which the task may need.
    pub fn wait<R: for<'a> FromValue<'a>>(&self) -> Result<R> {
        self.0.call((Request::Wait as i64,))
    }

    /// Waits for at most `timeout`, and says whether the task is done.
    pub fn wait_for(&self, timeout: Duration) -> Result<bool> {
        self.0.call((Request::WaitFor as i64, timeout.as_secs_f64()))
    }

    /// Whether the task has run or been cancelled.
    pub fn is_done(&self) -> bool {
        ask(&self.0, Request::IsDone)
    }

    /// Whether the task will never run, because an earlier one failed.
    pub fn is_cancelled(&self) -> bool {
        ask(&self.0, Request::IsCancelled)
    }

    /// Calls `callback` once the task has run or been cancelled.
    ///
    /// If it has, that happens at once. Otherwise the executor's thread does it before the next task.
    /// This fails in a forked child whose parent has the task.
    pub fn add_done_callback(&self, callback: impl FnOnce(Self) + Send + 'static) -> Result<()> {
        let pending = Mutex::new(Some((callback, self.clone())));
        let once = Function::new(move || {
            let taken = pending.lock().unwrap_or_else(PoisonError::into_inner).take();
            if let Some((callback, future)) = taken {
                callback(future);
            }
        });
        self.0.call((Request::WhenDone as i64, once))
    }
}

impl IntoFuture for Future {
    type Output = Result<Value>;
    type IntoFuture = Pin<Box<dyn std::future::Future<Output = Result<Value>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            if !self.is_done() {
                let waker = Arc::new(Mutex::new(Waker::noop().clone()));
                // An await that is given up keeps nothing of its runtime alive.
                let weak = Arc::downgrade(&waker);
                self.add_done_callback(move |_| {
                    let waker = weak.upgrade().and_then(|it| Some(it.lock().ok()?.clone()));
                    waker.into_iter().for_each(Waker::wake);
                })?;
                poll_fn(|context| {
                    waker
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner)
                        .clone_from(context.waker());
                    if self.is_done() { Poll::Ready(()) } else { Poll::Pending }
                })
                .await;
            }
            self.wait()
        })
    }
}
