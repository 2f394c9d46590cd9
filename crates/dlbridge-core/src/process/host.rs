//! What the core asks of the language that hosts it, without knowing its types.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::convert::{Answer, Question};
use crate::error::catch_panic;
use crate::function::{Args, RawArgs, typed_result};
use crate::future::{AsyncCalls, AsyncCallsSlot};
use crate::object::{Object, OrphanedWrapper};
use crate::process::log_sink::LogSlot;
use crate::process::shared::shared;
use crate::sys::c_types::{StrRef, Task};
use crate::value::HostObject;
use crate::{DataType, Error, FromValue, Function, IntoArgs, Result, Value, ValueRef};

/// The host's services. All copies of dlbridge share one; fields are only appended.
#[repr(C)]
pub struct HostHooks {
    /// The size of this struct in the copy that installed it.
    pub size: usize,
    /// Runs pending signal handlers.
    pub check_interrupt: extern "C" fn() -> Option<Error>,
    /// Frees what a dead object had in its wrapper slot. Any thread may call it.
    pub free_wrapper: extern "C" fn(OrphanedWrapper),
    /// Reads an attribute of a live host object, and sets the flag if it has one.
    pub attribute:
        extern "C" fn(HostObject<'_>, StrRef<'_>, &mut Value, &mut bool) -> Option<Error>,
    /// Calls the function whose token is the first argument.
    pub call_by_token: extern "C" fn(RawArgs<'_>, &mut Value) -> Option<Error>,
    /// If the function wraps a scalar class of the host, such as `numpy.float32`, this writes that
    /// class's dtype to the value. Otherwise the value stays `None`.
    pub scalar_type: extern "C" fn(&Function, &mut Value) -> Option<Error>,
    /// Fails when little of the thread's stack is left.
    pub check_stack: extern "C" fn() -> Option<Error>,
    /// Whether the host's exit has begun.
    pub is_exiting: extern "C" fn() -> bool,
    /// Precedes a call of another library's function, which may call the host. It fails once this
    /// thread may no longer do that.
    pub before_foreign_call: extern "C" fn() -> Option<Error>,
    /// Drops the last reference to another library's object, whose deleter may need the host.
    pub release_foreign: extern "C" fn(Object),
    /// Takes the exception that foreign code has left pending on this thread.
    pub take_exception: extern "C" fn() -> Option<Error>,
    /// Tells apart the executors of the tasks that share a thread.
    pub executor_scopes: ExecutorScopes,
    /// Drops an object, and lets the host's lock go meanwhile if its destructor may wait.
    pub release_unlocked: extern "C" fn(Object),
    /// Runs a task with the host's lock.
    pub attached: extern "C" fn(Task<'_>) -> Option<Error>,
    /// Answers a question about a value, given the detail that some questions have.
    pub ask: extern "C" fn(&ValueRef, Question, &ValueRef, &mut Answer) -> Option<Error>,
    /// Looks into the host's exceptions.
    pub exceptions: ExceptionHooks,
    /// The host's log, which only a copy with the feature `logging` can offer.
    pub log: &'static LogSlot,
    /// Runs a task without the host's lock, which the thread need not have. The task is `Send`.
    pub detached: extern "C" fn(Task<'_>) -> Option<Error>,
    /// Whether this is a native thread that has called the host.
    pub is_callback_thread: extern "C" fn() -> bool,
    /// Counts the calls of [`end_collector_round`].
    pub collector_round: &'static AtomicU64,
    /// How to await the host's functions, which only a copy that loads libraries offers.
    pub async_calls: &'static AsyncCallsSlot,
}

/// What only the host can do with its exceptions. Each object is an error's payload.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ExceptionHooks {
    /// The exception's `__cause__`, whose own causes are settled.
    pub cause_of: extern "C" fn(&Object) -> Option<Error>,
    /// Writes whether the error is an instance of the named class. It returns whether it can tell.
    pub is_instance: extern "C" fn(&Error, StrRef<'_>, &mut bool) -> bool,
    /// Adds a note, which tracebacks show after the message.
    pub add_note: extern "C" fn(&Object, StrRef<'_>),
}

/// How the host keeps the current executor. A scope is one use of [`Executor::enter`], and its
/// number is never 0.
///
/// [`Executor::enter`]: crate::Executor::enter
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ExecutorScopes {
    /// Opens a scope, and returns its number. The flag says that it may outlast its caller's
    /// frame, as a `with` block in a coroutine does.
    pub open: extern "C" fn(Function, bool) -> u64,
    /// Ends a scope of this thread. They may end in any order.
    pub close: extern "C" fn(u64),
    /// The caller's executor. It also writes the number of that one's scope, if there is one.
    pub current: extern "C" fn(&mut u64) -> Option<Function>,
}

impl HostHooks {
    /// Makes this the process's host.
    pub fn install(&'static self) {
        shared().host.store(Some(self));
    }

    /// Adds the hooks of revision 1, if a copy of revision 0 is the process's host.
    pub fn complete_installed(&self) {
        let Some(old) = host().filter(|host| !host.has_revision_1()) else { return };
        let completed = Self {
            check_interrupt: old.check_interrupt,
            free_wrapper: old.free_wrapper,
            attribute: old.attribute,
            call_by_token: old.call_by_token,
            scalar_type: old.scalar_type,
            check_stack: old.check_stack,
            ..*self
        };
        Box::leak(Box::new(completed)).install();
    }

    #[inline]
    fn has_revision_1(&self) -> bool {
        self.size > offset_of!(Self, is_exiting)
    }
}

#[inline]
fn host() -> Option<&'static HostHooks> {
    shared().host.load()
}

#[inline]
fn host_of_revision_1() -> Option<&'static HostHooks> {
    host().filter(|host| host.has_revision_1())
}

/// Whether Python's exit has begun, so that callbacks are refused from now on.
///
/// It turns true once the last `atexit` handler has run. An engine's threads can poll it to stop
/// their work. It is cheap, works on any thread, and is false in a process without Python.
pub fn is_exiting() -> bool {
    host_of_revision_1().is_some_and(|host| (host.is_exiting)())
}

pub(crate) fn take_exception() -> Option<Error> {
    (host_of_revision_1()?.take_exception)()
}

pub(super) fn log_slot() -> Option<&'static LogSlot> {
    Some(host_of_revision_1()?.log)
}

pub(crate) fn async_calls_slot() -> Option<&'static AsyncCallsSlot> {
    Some(host_of_revision_1()?.async_calls)
}

pub(crate) fn async_calls() -> Option<&'static AsyncCalls> {
    async_calls_slot()?.load()
}

pub(crate) fn cause_of(exception: &Object) -> Option<Error> {
    (host_of_revision_1()?.exceptions.cause_of)(exception)
}

pub(crate) fn is_instance(error: &Error, class: &str) -> Option<bool> {
    let mut answer = false;
    let hooks = host_of_revision_1()?.exceptions;
    (hooks.is_instance)(error, StrRef::new(class), &mut answer).then_some(answer)
}

pub(crate) fn add_note(exception: &Object, note: &str) {
    if let Some(host) = host_of_revision_1() {
        (host.exceptions.add_note)(exception, StrRef::new(note));
    }
}

pub(crate) fn executor_scopes() -> Option<&'static ExecutorScopes> {
    Some(&host_of_revision_1()?.executor_scopes)
}

/// Whether there is a host that answers questions.
pub(crate) fn is_there() -> bool {
    host_of_revision_1().is_some()
}

pub(crate) fn is_callback_thread() -> bool {
    host_of_revision_1().is_some_and(|host| (host.is_callback_thread)())
}

/// A number that stays the same from the garbage collector's first look at an object to its second.
pub(crate) fn collector_round() -> u64 {
    host_of_revision_1().map_or(0, |host| host.collector_round.load(Ordering::Acquire))
}

/// Says that the garbage collector is not between two looks. The thread must have the host's lock.
pub fn end_collector_round() {
    if let Some(host) = host_of_revision_1() {
        host.collector_round.fetch_add(1, Ordering::Release);
    }
}

/// Fails with `KeyboardInterrupt` once the user has pressed Ctrl-C.
///
/// Call it now and then in a long loop. It is cheap, and needs neither the GIL nor any Python
/// type. Python delivers signals to its main thread alone; on its other threads this fails only
/// once Python is exiting, and on native threads never.
pub fn check_interrupt() -> Result<()> {
    host().and_then(|host| (host.check_interrupt)()).map_or(Ok(()), Err)
}

/// Calls the `py_func` that has this token, so that an engine's plan need hold nothing but text.
///
/// The token does not keep the function alive. An unknown token is an error with the status
/// `InvalidArgument`, and so is any token in a process where dlbridge has not met Python.
pub fn call_by_token<R: for<'a> FromValue<'a>>(token: &str, args: impl IntoArgs) -> Result<R> {
    let Some(host) = host() else {
        return Err(Error::value_error(format!(
            "cannot call '{token}': no trampoline to Python is installed"
        )));
    };
    let (token, mut result) = (Value::text(token)?, Value::NONE);
    let outcome = args.lend(|args| {
        crate::error::memory::make_room_for_arguments(args.len())?;
        let all: smallvec::SmallVec<[&ValueRef; 8]> =
            std::iter::once(&*token).chain(args).collect();
        all.as_slice().lend(|all| {
            (host.call_by_token)(RawArgs::new(Args::positional(all)), &mut result)
                .map_or(Ok(result), Err)
        })
    });
    typed_result(outcome, None)
}

pub(crate) fn free_wrapper(wrapper: OrphanedWrapper) {
    if let Some(host) = host() {
        (host.free_wrapper)(wrapper);
    }
}

#[inline]
pub(crate) fn before_foreign_call() -> Result<()> {
    host_of_revision_1().and_then(|host| (host.before_foreign_call)()).map_or(Ok(()), Err)
}

pub(crate) fn release_foreign(object: Object) {
    match host_of_revision_1() {
        Some(host) => (host.release_foreign)(object),
        None => object.drop_here(),
    }
}

pub(crate) fn release_unlocked(object: Object) {
    match host_of_revision_1() {
        Some(host) => (host.release_unlocked)(object),
        None => drop(object),
    }
}

/// Fails when little of the thread's stack is left. Calls between the host and Rust can nest
/// deeply, so even a conversion of bounded depth may start with too little.
pub(crate) fn check_stack() -> Result<()> {
    host().and_then(|host| (host.check_stack)()).map_or(Ok(()), Err)
}

pub(crate) fn scalar_type(function: &Function) -> Result<Option<DataType>> {
    let mut dtype = Value::NONE;
    host()
        .and_then(|host| (host.scalar_type)(function, &mut dtype))
        .map_or_else(|| dtype.get(), Err)
}

pub(crate) fn attribute(object: HostObject<'_>, name: &str) -> Result<Option<Value>> {
    let Some(host) = host() else { return Ok(None) };
    let (mut value, mut found) = (Value::NONE, false);
    match (host.attribute)(object, StrRef::new(name), &mut value, &mut found) {
        Some(error) => Err(error),
        None => Ok(found.then_some(value)),
    }
}

/// Runs `body` with the host's lock, if there is a host. Its many uses of the host then do not each
/// wait for that lock.
#[inline]
pub(crate) fn attached<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    run_through(host_of_revision_1().map(|host| host.attached), body)
}

/// Runs `body` without the host's lock.
pub(crate) fn detached<R: Send>(body: impl FnOnce() -> Result<R> + Send) -> Result<R> {
    run_through(host_of_revision_1().map(|host| host.detached), body)
}

#[inline]
fn run_through<R>(
    hook: Option<extern "C" fn(Task<'_>) -> Option<Error>>,
    body: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let Some(hook) = hook else { return body() };
    let (mut body, mut outcome) = (Some(body), None);
    let refusal = hook(Task::new(&mut || outcome = body.take().map(catch_panic)));
    outcome.unwrap_or_else(|| Err(refusal.expect("the host runs the task or refuses it")))
}

pub(crate) fn ask(
    object: &ValueRef,
    question: Question,
    detail: &ValueRef,
    answer: &mut Answer,
) -> Option<Error> {
    (host_of_revision_1()?.ask)(object, question, detail, answer)
}
