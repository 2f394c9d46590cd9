//! Calls that are awaited. The function runs elsewhere, and the awaiting thread never waits for it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use super::{RustFuture, waiting};
use crate::convert::{Packer, read_value};
use crate::error::{catch_panic, memory};
use crate::function::{Args, Callee, Keywords, Reply, Request, typed_result};
use crate::object::Object;
use crate::process::host;
use crate::sys::c_types::AtomicRef;
use crate::sys::fork::{PerProcess, count_forks, generation};
use crate::sys::pool::Pool;
use crate::tensor::stream::CallStreams;
use crate::value::Unpacked;
use crate::{
    Array, Error, FromValue, Function, IntoArgs, IntoValue, Result, Status, StreamGuard, Value,
    ValueRef,
};

/// How the host runs an awaited call of one of its functions. One copy offers it to plain libraries.
#[repr(C)]
pub struct AsyncCalls {
    /// Starts the call, and does not wait for the host's lock. Dropping the result cancels it.
    pub start: extern "C" fn(OwnedCall, Completion) -> Option<Function>,
    /// Stands for the host's code that has called Rust on this thread, if a callback may need it.
    pub this_task: extern "C" fn() -> Option<Function>,
    /// Writes the function that feeds a stream from an iterable, or nothing for any other value.
    pub pump_of: extern "C" fn(&ValueRef, &mut Value) -> Option<Error>,
}

/// Holds the [`AsyncCalls`], once a copy has offered them.
pub type AsyncCallsSlot = AtomicRef<Option<&'static AsyncCalls>>;

impl AsyncCalls {
    /// Has plain libraries use these, unless they have some.
    pub fn offer(&'static self) {
        host::async_calls_slot().map(|slot| slot.replace_if(None, Some(self)));
    }
}

/// A call that owns its arguments, so that any thread can make it.
#[repr(C)]
pub struct OwnedCall {
    /// What is called.
    pub function: Function,
    args: Array,
    /// Not split yet, since it may be a mapping of the host.
    keywords: Value,
    /// What the caller asks for.
    pub request: Request,
    /// The host's task that is waiting for the caller, if one is.
    pub task: Option<Function>,
    streams: CallStreams,
}

impl OwnedCall {
    fn new(
        function: &Function,
        args: impl IntoArgs,
        keywords: Option<impl IntoValue>,
        request: Request,
    ) -> Result<Self> {
        let mut packed = memory::with_capacity(args.argument_count())?;
        args.convert_each(Packer::for_call(function, request), |it| packed.push(it.into_value()))?;
        let args = Array::from_values(packed.into_iter())?;
        let keywords = keywords.map(|keywords| function.pack(keywords, request)).transpose()?;
        Ok(Self {
            function: function.clone(),
            args,
            keywords: keywords.unwrap_or_default(),
            request,
            task: waiting::task(),
            streams: CallStreams::current()?,
        })
    }

    /// Makes the caller's streams this thread's, so that a result is made ready on them. They must
    /// stay so until it has been sent.
    pub fn enter_streams(&self) -> Result<Vec<StreamGuard>> {
        self.streams.enter()
    }

    /// Lends the arguments to `call`. This may need the host's lock.
    pub fn lend<R>(&self, call: impl FnOnce(Args<'_>) -> Result<R>) -> Result<R> {
        let keywords: Keywords =
            read_value(&self.keywords).map_err(|it| it.about(Keywords::SUBJECT))?;
        keywords.after(Value::as_refs(&self.args), call)
    }

    /// Runs a function that is not the host's.
    fn run_natively(mut self) -> Result<Value> {
        let mut task = self.task.take();
        let call = || self.lend(|args| self.function.call_requesting(args, self.request));
        let result = waiting::for_task(&mut task, call)?;
        let is_foreign = !self.function.as_object().is_ours();
        if is_foreign && matches!(result.unpack(), Unpacked::Opaque(_)) && !host::is_there() {
            return Err(unsupported(
                "the function returned a Python object, which may be a coroutine, and only \
                 dlbridge can await those; load this library with dlbridge.load_module",
            ));
        }
        Ok(result)
    }
}

fn unsupported(message: &'static str) -> Error {
    Error::new("NotImplementedError", message)
}

/// Where the outcome of an awaited call goes. It is a function, so that no layout need be shared.
#[repr(transparent)]
pub struct Completion(Function);

impl Completion {
    /// Reads the result as the caller's type on this thread, and wakes the caller.
    pub fn send(self, outcome: Result<Value>) {
        // The outcome is the last argument, and a failure has one before it.
        let _: Result<()> = match outcome {
            Ok(value) => self.0.call((value,)),
            Err(error) => self.0.call(((), Value::from(Object::clone(error.as_object())))),
        };
    }
}

struct Slot<R> {
    outcome: Option<Result<R>>,
    is_ready: bool,
    waker: Option<Waker>,
}

fn lock<R>(slot: &Mutex<Slot<R>>) -> MutexGuard<'_, Slot<R>> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The callee of a [`Completion`]. The caller is woken only when this is dropped. So it finds that
/// nothing else holds its result, and it is woken even if no outcome is ever sent.
struct Receiver<R> {
    slot: Arc<Mutex<Slot<R>>>,
    /// An error about the result names it.
    function: Option<Function>,
}

impl<R: for<'a> FromValue<'a> + Send + 'static> Callee for Receiver<R> {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, args: Args<'_>, _: Reply<'_>) -> Result<()> {
        let outcome = match args.values() {
            [result] => result.to_value(),
            [_, error] => Err(Error::from_object(error.as_object().expect("it is an error"))),
            _ => unreachable!("`send` passes one or two arguments"),
        };
        let outcome = catch_panic(|| typed_result(outcome, self.function.as_ref()));
        lock(&self.slot).outcome = Some(outcome);
        Ok(())
    }
}

impl<R> Drop for Receiver<R> {
    fn drop(&mut self) {
        self.function = None;
        let mut slot = lock(&self.slot);
        slot.is_ready = true;
        let waker = slot.waker.take();
        drop(slot);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Function {
    /// Calls a function that may be an exported `async fn` or Python's `async def`, and awaits its
    /// result.
    ///
    /// The arguments are converted at once, so the future borrows nothing. Any executor can poll it,
    /// and dropping it cancels the call. A Python function is called as by `Callback::call_async`.
    /// Any other that is not async runs before this returns.
    ///
    /// ```
    /// #[dlbridge::export]
    /// async fn greet(name: &str) -> String {
    ///     format!("hello, {name}")
    /// }
    ///
    /// async fn main_task() -> dlbridge::Result<String> {
    ///     dlbridge::function!(greet).call_async(("world",)).await
    /// }
    /// ```
    pub fn call_async<R: for<'a> FromValue<'a> + Send + 'static>(
        &self,
        args: impl IntoArgs,
    ) -> Pin<Box<dyn Future<Output = Result<R>> + Send>> {
        let request = Request::new(R::RESULT_FORM).awaiting();
        if self.calls_host() {
            let call = OwnedCall::new(self, args, None::<()>, request.with_builtins());
            return Box::pin(async move { run(call?, None).await });
        }
        let started = args.lend_with(Packer::for_call(self, request), |values| {
            self.call_requesting(Args::positional(values), request)
        });
        let function = self.clone();
        Box::pin(
            async move { function.finish(started.inspect_err(Error::log_if_requested)?).await },
        )
    }

    /// The result of a call that has given `started`, which may stand for a future.
    async fn finish<R: for<'a> FromValue<'a>>(&self, started: Value) -> Result<R> {
        let future = RustFuture::from_value(&started);
        let outcome = if let Some(future) = future { future.await } else { Ok(started) };
        typed_result(outcome, Some(self))
    }

    /// The body of `Callback::call_async`. An extension brings its own way to call Python.
    #[doc(hidden)]
    pub fn call_awaited<R: for<'a> FromValue<'a> + Send + 'static>(
        &self,
        args: impl IntoArgs,
        keywords: Option<impl IntoValue>,
        own: Option<&'static AsyncCalls>,
    ) -> impl Future<Output = Result<R>> + Send {
        let request = Request::new(R::RESULT_FORM).with_builtins().awaiting();
        let call = OwnedCall::new(self, args, keywords, request);
        async move {
            let call = call?;
            if !call.function.summary().is_some_and(|summary| summary.is_async()) {
                return run(call, own).await;
            }
            let function = call.function.clone();
            function.finish(run(call, own).await?).await
        }
    }
}

async fn run<R: for<'a> FromValue<'a> + Send + 'static>(
    call: OwnedCall,
    own: Option<&'static AsyncCalls>,
) -> Result<R> {
    count_forks();
    let process = generation();
    let slot = Arc::new(Mutex::new(Slot { outcome: None, is_ready: false, waker: None }));
    let receiver = Receiver { slot: slot.clone(), function: Some(call.function.clone()) };
    let _cancels_on_drop = start(call, Completion(Function::from_callee(receiver, None)), own)?;
    poll_fn(|context| {
        if process != generation() {
            let error = Error::runtime_error("the call stayed with the parent process");
            return Poll::Ready(Err(error.with_status(Status::FailedPrecondition)));
        }
        let mut slot = lock(&slot);
        if !slot.is_ready {
            slot.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(slot.outcome.take().unwrap_or_else(|| Err(abandoned())))
    })
    .await
}

#[cold]
fn abandoned() -> Error {
    if host::is_exiting() {
        return Error::shutdown();
    }
    let error = Error::runtime_error("no thread could be started for the call");
    error.with_status(Status::ResourceExhausted)
}

fn start(
    call: OwnedCall,
    completion: Completion,
    own: Option<&'static AsyncCalls>,
) -> Result<Option<Function>> {
    static POOL: PerProcess<Pool> = PerProcess::new();
    if call.function.calls_host() {
        let calls = own.or_else(host::async_calls).ok_or_else(|| {
            unsupported("this host cannot await Python; import a newer dlbridge package")
        })?;
        return Ok((calls.start)(call, completion));
    }
    let is_wanted = Arc::new(());
    let wanted = Arc::downgrade(&is_wanted);
    // A job that is refused is dropped, which tells the caller.
    let _ = POOL.get().run(move |starting| {
        drop(starting);
        if wanted.strong_count() != 0 {
            match call.enter_streams() {
                Ok(_entered) => completion.send(catch_panic(|| call.run_natively())),
                Err(error) => completion.send(Err(error)),
            }
        }
    });
    Ok(Some(Function::holding(is_wanted)))
}

impl Function {
    /// A function that is never called, and lets any copy of dlbridge drop `value`. That drop must
    /// not wait.
    #[doc(hidden)]
    pub fn holding(value: impl Send + Sync + 'static) -> Self {
        struct Holder<T>(T);
        impl<T: Send + Sync + 'static> Callee for Holder<T> {
            const DROP_MAY_BLOCK: bool = false;

            fn call(&self, _: Args<'_>, _: Reply<'_>) -> Result<()> {
                Ok(())
            }
        }
        Self::from_callee(Holder(value), None)
    }
}
