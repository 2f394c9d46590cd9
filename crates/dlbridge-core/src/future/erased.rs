//! Futures as values of the call ABI, which has no type for them.
//!
//! A future travels as a function, which copies of dlbridge know by its summary's name. Each call
//! is one poll. It takes a waker, which is a function without parameters, and whether to stop. It
//! returns that same waker for as long as it is pending. Releasing the function drops the future.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use super::{RustFuture, Steps};
use crate::function::{Args, Callee, Reply, Summary};
use crate::object::Object;
use crate::process::user_code::run_user_code;
use crate::value::Unpacked;
use crate::{Error, Function, IntoArgs, Result, Value, ValueRef};

static SUMMARY: Summary = Summary::new(c"<future>", c"Polls a future.", false);

struct Polls(Mutex<RustFuture<Value>>);

impl Callee for Polls {
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        let [wake, stops] = args.values() else {
            return Err(Error::type_error("a future must be awaited, and cannot be called"));
        };
        let mut future = (self.0.try_lock())
            .map_err(|_| Error::runtime_error("the future is being awaited already"))?;
        let (waker, stops) = (Waker::from(Arc::new(WakeByCall(wake.get()?))), stops.get()?);
        let context = &mut Context::from_waker(&waker);
        let polled = run_user_code(|| match stops {
            true => future.poll_stop(context).map(|()| Ok(Value::NONE)),
            false => Pin::new(&mut *future).poll(context),
        });
        reply.send(match polled {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => wake.to_value(),
        })
    }
}

struct WakeByCall(Function);

impl Wake for WakeByCall {
    fn wake(self: Arc<Self>) {
        let _ = self.0.call_erased(Args::positional(&[]), false);
    }
}

impl Callee for Waker {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, _: Args<'_>, _: Reply<'_>) -> Result<()> {
        self.wake_by_ref();
        Ok(())
    }
}

/// A future that any copy of dlbridge has made.
struct Received(Function);

impl Received {
    fn call(&self, context: &Context<'_>, stops: bool) -> Poll<Result<Value>> {
        let wake = Function::from_callee(context.waker().clone(), None);
        let reply = (&wake, stops).lend(|args| self.0.call_erased(Args::positional(args), true))?;
        let is_pending = reply.as_object().map(Object::as_raw) == Some(wake.as_object().as_raw());
        if is_pending { Poll::Pending } else { Poll::Ready(Ok(reply)) }
    }
}

impl Steps<Value> for Received {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Value>> {
        self.call(context, false)
    }

    fn poll_stop(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.call(context, true).map(drop)
    }
}

impl RustFuture<Value> {
    /// The future as a value.
    pub fn into_value(self) -> Value {
        Function::from_callee(Polls(Mutex::new(self)), Some(&SUMMARY)).into()
    }

    /// The future that `value` stands for, if it does.
    pub fn from_value(value: &ValueRef) -> Option<Self> {
        let Unpacked::Function(function) = value.unpack() else { return None };
        function.summary().filter(|summary| summary.name() == SUMMARY.name())?;
        Some(Self::of(Received(function.clone())))
    }
}
