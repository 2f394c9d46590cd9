//! Calls from Python to an exported `async fn`, whose arguments last as long as its future.
#![allow(unsafe_code)]

use std::mem::transmute;

use dlbridge_core::for_macros::{AsyncCall, Export};
use dlbridge_core::for_python::{BoxFuture, Lasting, RustFuture};
use dlbridge_core::{IntoValue, Result};

use super::exported::PyCall;
use super::prologue::{Options, enter_in};
use super::shared_layouts::WaitingTask;
use crate::Obj;
use crate::cpython::Arguments;
use crate::event_loop::{Coroutine, Delivery, Running, delivery};
use crate::runtime::AttachedScratch;

type Started<'a> = BoxFuture<'a, Delivery<'a>>;

impl<'a, E: Export> AsyncCall<'a> for PyCall<'a, E> {
    type Started = Started<'a>;

    fn finish_later<F: Future + Send + 'a, R: IntoValue + Send + 'a>(
        self,
        future: F,
        adapt: impl FnOnce(F::Output) -> R + Send + 'a,
    ) -> Started<'a> {
        Box::pin(async move { Ok(delivery(adapt(future.await))) })
    }
}

/// The coroutine of a call of `E`. Arguments that do not fit its signature are refused at once.
pub(super) fn call<E: Export>(arguments: Arguments<'_>) -> Result<Obj<'_>> {
    if !(arguments.names().is_empty() && E::SIGNATURE.binds_directly(arguments.positional())) {
        E::SIGNATURE.bind(arguments.positional(), arguments.name_texts())?;
    }
    Coroutine::of_call(E::SIGNATURE.summary.name(), arguments, start::<E>)
}

fn start<E: Export>(arguments: Arguments<'_>) -> Result<Running> {
    let options = Options::of(&E::SIGNATURE.summary);
    let (started, kept) = AttachedScratch::lasting(arguments.py, |scratch| {
        enter_in(scratch, arguments, options, |invocation| {
            let future = PyCall::<E>::new(invocation).and_then(E::start);
            let streams = invocation.frame.leave_streams();
            let task = WaitingTask::current(invocation.frame.py())?;
            // With this reference it ends on the loop's thread, where that is cheap.
            task.as_ref().inspect(|&task| _ = invocation.frame.keep_value(task.clone().into()));
            // SAFETY: `start` is generic over the call and its lifetime, so the future and its value
            // can only borrow what a source gave it. The sources of an async function keep all that
            // in the scratch space, whose contents `Lasting` drops after both.
            let future = unsafe { transmute::<Started<'_>, Started<'static>>(future?) };
            Ok((
                future,
                streams,
                task,
                invocation.frame.tensor_class().map(|it| it.to_owned().unbind()),
                invocation.holds_gil(),
            ))
        })
    });
    let (future, streams, task, class, holds_gil) = started?;
    let class = class.map(|class| class.into_bound(arguments.py));
    let future = RustFuture::on_runtime(Lasting::new(future, kept, streams, task))?;
    Ok(Running::new(future, class.as_ref().map(|it| it.as_borrowed()), holds_gil))
}
