//! Any iterable as a Rust stream, whose items are converted where they are made.

use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use super::channel::{Pumped, Writer};
use super::{ErasedStream, ItemStream, Origin};
use crate::convert::{FromValue, Read, Source, blame_item, read_value};
use crate::function::{Args, Callee, Reply, Summary};
use crate::future::{AsyncCalls, RustFuture};
use crate::process::host;
use crate::process::user_code::run_user_code;
use crate::sys::c_types::StrRef;
use crate::{Error, Function, Result, Value, ValueRef};

type Start<T> = Box<dyn FnOnce(ItemReader<T>) -> Result<Pumped<T>> + Send>;

pub(super) enum Incoming<T> {
    Unread(Start<T>, ItemReader<T>),
    Reading(Pumped<T>),
    Native(ErasedStream, Option<RustFuture<Value>>, ItemReader<T>),
    Over,
}

pub(super) struct ItemReader<T> {
    read: fn(&ValueRef) -> Read<T>,
    count: AtomicUsize,
    /// What an error calls the iterable, if it is an argument.
    subject: Option<String>,
}

impl<T> ItemReader<T> {
    fn read(&self, item: &ValueRef) -> Result<T> {
        let index = self.count.fetch_add(1, Ordering::Relaxed);
        (self.read)(item).map_err(|mismatch| blame_item(mismatch, index, self.subject.as_deref()))
    }
}

impl<T> Incoming<T> {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        if let Self::Unread(..) = self
            && let Self::Unread(start, reader) = mem::replace(self, Self::Over)
        {
            *self = Self::Reading(start(reader)?);
        }
        match self {
            Self::Reading(items) => items.poll_next(context),
            Self::Native(stream, pending, reader) => {
                let item = stream.poll_next(pending, context);
                item.map(|item| Some(item?.and_then(|item| reader.read(&item))))
            }
            _ => Poll::Ready(None),
        }
    }
}

/// Awaits the host's `pump(room, push, flush)`, which are the methods of a [`Writer`].
fn start<T: Send + 'static>(
    pump: Function,
    calls: &'static AsyncCalls,
    reader: ItemReader<T>,
) -> Result<Pumped<T>> {
    extern "C" fn always(_: usize, _: StrRef<'_>) -> bool {
        true
    }
    static ROOM: Summary = Summary::new(c"<room>", c"Waits for room in a stream.", true);
    static PUSH: Summary =
        Summary::new(c"<push>", c"Adds an item to a stream.", true).with_opaque_params(always);
    static FLUSH: Summary = Summary::new(c"<flush>", c"Wakes the reader of a stream.", true);
    Pumped::new(|writer| {
        let room = Function::from_callee(Room(writer.clone()), Some(&ROOM));
        let flush = Function::from_callee(Flush(writer.clone()), Some(&FLUSH));
        let push = Function::from_callee(Push(writer, reader), Some(&PUSH));
        Ok(RustFuture::new(async move {
            pump.call_awaited((room, push, flush), None::<()>, Some(calls)).await
        }))
    })
}

struct Room<T>(Writer<T>);

impl<T: Send + 'static> Callee for Room<T> {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, _: Args<'_>, reply: Reply<'_>) -> Result<()> {
        let writer = self.0.clone();
        reply.send(Ok(RustFuture::new(async move { Value::new(writer.room().await) }).into_value()))
    }
}

struct Flush<T>(Writer<T>);

impl<T: Send + 'static> Callee for Flush<T> {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, _: Args<'_>, _: Reply<'_>) -> Result<()> {
        self.0.flush();
        Ok(())
    }
}

struct Push<T>(Writer<Result<T>>, ItemReader<T>);

impl<T: Send + 'static> Callee for Push<T> {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        let [item] = args.values() else { return Err(Error::type_error("push takes one item")) };
        let pushed = run_user_code(|| match self.1.read(item) {
            // Ctrl-C during the conversion has to stop the event loop.
            Err(error) if error.is_builtin("KeyboardInterrupt") => Err(error),
            item => Ok(self.0.push_or_hold(item)),
        });
        reply.send(pushed.map(|pushed| Value::from(pushed as i64)))
    }
}

impl<T: for<'a> FromValue<'a> + Send + 'static> ItemStream<T> {
    /// The items of what `source` holds. An extension brings its `own` way to await Python.
    pub fn over<'a>(source: &impl Source<'a>, own: Option<&'static AsyncCalls>) -> Read<Self> {
        let reader = ItemReader { read: read_value::<T>, count: 0.into(), subject: None };
        let iterable = source.unconverted()?;
        if let Some(stream) = ErasedStream::from_value(&iterable) {
            return Ok(Self::of(Origin::Incoming(Incoming::Native(stream, None, reader))));
        }
        let Some(calls) = own.or_else(host::async_calls) else {
            return Err(source.mismatch("an async stream, which only dlbridge can pass"));
        };
        let mut pump = Value::NONE;
        (calls.pump_of)(&iterable, &mut pump).map_or(Ok(()), Err)?;
        let pump: Option<Function> = pump.get()?;
        let pump = pump.ok_or_else(|| source.mismatch("an async iterable"))?;
        let start = Box::new(move |reader| start(pump, calls, reader));
        Ok(Self::of(Origin::Incoming(Incoming::Unread(start, reader))))
    }

    /// Says what errors are to call the iterable.
    pub fn set_subject(&mut self, subject: String) {
        if let Origin::Incoming(Incoming::Unread(_, reader) | Incoming::Native(.., reader)) =
            self.origin()
        {
            reader.subject = Some(subject);
        }
    }
}
