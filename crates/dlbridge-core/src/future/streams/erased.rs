//! Streams as values of the call ABI, which has no type for them.
//!
//! A stream travels as a function, which copies of dlbridge know by its summary's name. It takes
//! whether to close, and returns a future: that of the closing, or else of the next item, which
//! fails with `StopAsyncIteration` at the end.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::shared::{NextItem, STOP};
use super::{ItemStream, SharedStream};
use crate::function::{Args, Callee, Reply, Summary};
use crate::future::{RustFuture, task_of_new_call};
use crate::value::Unpacked;
use crate::{Error, Function, IntoValue, Result, Value, ValueRef};

static SUMMARY: Summary = Summary::new(c"<stream>", c"Gives the future of an item.", true);

struct Requests<T> {
    stream: SharedStream<T>,
    pack: fn(NextItem<T>) -> Result<Value>,
}

impl<T: IntoValue + Send + 'static> Callee for Requests<T> {
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        reply.send(match args.values() {
            [closes] if closes.get()? => Ok(erased(self.stream.close(), Value::new)),
            [_] => self.stream.next(|| Ok(task_of_new_call())).map(|item| erased(item, self.pack)),
            _ => Err(Error::type_error(
                "this is an async stream, and cannot be called; use `async for` on the result of \
                 dlbridge's Python function, or `AsyncItems` in Rust",
            )),
        })
    }
}

fn erased<T: 'static>(future: RustFuture<T>, pack: fn(T) -> Result<Value>) -> Value {
    RustFuture::new(async move { pack(future.await?) }).into_value()
}

impl<T: IntoValue + Send + 'static> ItemStream<T> {
    pub(crate) fn into_function(self, is_for_host: bool) -> Function {
        let pack = if is_for_host { Value::for_host } else { Value::new };
        Function::from_callee(Requests { stream: SharedStream::new(self), pack }, Some(&SUMMARY))
    }
}

/// A [`SharedStream`] that any copy of dlbridge has made.
pub struct ErasedStream(Function);

impl ErasedStream {
    /// The stream that `value` stands for, if it does.
    pub fn from_value(value: &ValueRef) -> Option<Self> {
        let Unpacked::Function(function) = value.unpack() else { return None };
        function.summary().filter(|summary| summary.name() == SUMMARY.name())?;
        Some(Self(function.clone()))
    }

    /// The future of the next item, or if it `closes`, of the closing.
    pub fn request(&self, closes: bool) -> Result<RustFuture<Value>> {
        let future: Value = self.0.call((closes,))?;
        RustFuture::from_value(&future).ok_or_else(|| Error::type_error("a stream gave no future"))
    }

    /// Polls for the next item. `pending` keeps its future from one poll to the next.
    pub(super) fn poll_next(
        &self,
        pending: &mut Option<RustFuture<Value>>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Value>>> {
        let future = match pending {
            Some(future) => future,
            None => pending.insert(self.request(false)?),
        };
        let item = ready!(Pin::new(future).poll(context));
        *pending = None;
        Poll::Ready(Some(item).filter(|item| !item.as_ref().is_err_and(|it| it.kind() == STOP)))
    }
}
