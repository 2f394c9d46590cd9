//! What `#[export] async fn` expands to, and its type-erased entry.
#![allow(unsafe_code)]

use std::mem::transmute;

use super::function::{Call, ErasedCall, Export};
#[cfg(feature = "library")]
use super::lent::HostCall;
use super::signature::Signature;
use crate::error::memory;
use crate::function::Args;
use crate::future::{BoxFuture, Lasting, RustFuture, task_of_new_call};
use crate::process::user_code::run_user_code;
use crate::sys::scratch::{Kept, Scratch};
use crate::value::Unpacked;
use crate::{Device, Error, IntoValue, Result, Stream, Value};

/// One call to an async function, whose arguments last as long as its future.
pub trait AsyncCall<'a>: Call<'a> {
    /// The caller's form of the future.
    type Started;

    /// Takes the function's future, and what makes its value into a type that converts.
    fn finish_later<F: Future + Send + 'a, R: IntoValue + Send + 'a>(
        self,
        future: F,
        adapt: impl FnOnce(F::Output) -> R + Send + 'a,
    ) -> Self::Started;
}

/// The error for a caller that cannot await, such as a host other than dlbridge.
#[cold]
pub fn must_be_awaited(signature: &Signature) -> Error {
    let name = signature.summary.name();
    Error::type_error(format!(
        "{name}() is async, and this caller cannot await it; \
         use `await` on dlbridge's Python function, or `call_async` in Rust"
    ))
}

/// The value of a future, in a call that is compiled and never made.
pub fn output_of<F: Future>(_: F) -> F::Output {
    unreachable!("the call is only compiled")
}

impl<'a> AsyncCall<'a> for ErasedCall<'a> {
    type Started = BoxFuture<'a, Value>;

    fn finish_later<F: Future + Send + 'a, R: IntoValue + Send + 'a>(
        self,
        future: F,
        adapt: impl FnOnce(F::Output) -> R + Send + 'a,
    ) -> Self::Started {
        Box::pin(async move { Value::new(adapt(future.await)) })
    }
}

/// Reads the arguments of `E`, and returns its future as a value.
pub(super) fn start_erased<E: Export>(args: Args<'_>) -> Result<Value> {
    let values = memory::collect(args.values().iter().map(|value| value.to_value()))?;
    let streams = streams_of(&values);
    let start = |scratch: &Scratch| {
        let args = Args::new(Value::as_refs(scratch.keep::<Vec<_>>(values)), args.names());
        ErasedCall::with(E::SIGNATURE, args, scratch, |call| {
            let future = run_user_code(|| E::start(call))?;
            // SAFETY: `start` is generic over the call and its lifetime, so the future can only
            // borrow what a `Reader` gave it. That lies in the values or elsewhere in the scratch
            // space, whose contents `Lasting` drops after the future.
            Ok(unsafe { transmute::<BoxFuture<'_, Value>, BoxFuture<'static, Value>>(future) })
        })
    };
    // SAFETY: a `Reader` keeps only values and holds on locks, which any thread may drop.
    let (future, kept) = unsafe { Scratch::lasting(start) };
    as_value(future?, kept, streams)
}

#[cfg(feature = "library")]
impl<'a> AsyncCall<'a> for HostCall<'a> {
    type Started = BoxFuture<'a, Value>;

    fn finish_later<F: Future + Send + 'a, R: IntoValue + Send + 'a>(
        self,
        future: F,
        adapt: impl FnOnce(F::Output) -> R + Send + 'a,
    ) -> Self::Started {
        Box::pin(async move { Value::for_host(adapt(future.await)) })
    }
}

/// Like [`start_erased`], with the objects that the host lends.
#[cfg(feature = "library")]
pub(super) fn start_lent<E: Export>(call: HostCall<'_>) -> Result<Value> {
    let taken = std::cell::RefCell::default();
    let start = |scratch: &Scratch| -> Result<_> {
        let future = E::start(call.lasting(scratch, &taken))?;
        // SAFETY: as in `start_erased`. The sources of a lasting call keep all that they give in the
        // scratch space, and are themselves not `Send`, so the future holds none of them.
        Ok(unsafe { transmute::<BoxFuture<'_, Value>, BoxFuture<'static, Value>>(future) })
    };
    // SAFETY: those sources keep only bytes, values and holds on locks, which any thread may drop.
    let (future, kept) = unsafe { Scratch::lasting(start) };
    let streams = streams_of(&taken.take());
    as_value(future?, kept, streams)
}

fn as_value(
    future: BoxFuture<'static, Value>,
    kept: Option<Kept>,
    streams: Vec<(Device, Stream)>,
) -> Result<Value> {
    let lasting = Lasting::new(future, kept, streams, task_of_new_call());
    Ok(RustFuture::on_runtime(async { Ok(lasting.await?.0) })?.into_value())
}

/// The current stream of each device that a tensor among `values`, or in a list among them, is on.
fn streams_of(values: &[Value]) -> Vec<(Device, Stream)> {
    fn parts(value: &Value) -> &[Value] {
        match value.unpack() {
            Unpacked::Array(parts) => parts,
            _ => std::slice::from_ref(value),
        }
    }
    let mut streams = Vec::new();
    for value in values.iter().flat_map(parts) {
        if let Unpacked::Tensor(tensor) = value.unpack()
            && let device = tensor.device()
            && device.has_streams()
            && let Some(stream) = Stream::entered(device)
            && !streams.contains(&(device, stream))
        {
            streams.push((device, stream));
        }
    }
    streams
}
