//! Calls from Python to a Rust library that reads the Python objects itself, as an extension does.

use dlbridge_core::for_macros::Summary;
use dlbridge_core::for_python::{
    LentCall, LentEntry, LentObject, RustFuture, Step, StrRef, memory,
};
use dlbridge_core::{Error, Result, Value};
use smallvec::SmallVec;

use super::prologue::{Invocation, Options, enter, enter_in};
use crate::Obj;
use crate::convert::{PySource, into_object};
use crate::cpython::Arguments;
use crate::event_loop::{Coroutine, Running};
use crate::runtime::{AttachedScratch, check_stack};

/// Calls a function through the `entry` of its `summary`.
#[inline]
pub(super) fn call<'a>(
    summary: &Summary,
    entry: LentEntry,
    options: Options,
    arguments: Arguments<'a>,
) -> Result<Obj<'a>> {
    if options.is_async {
        return call_async(summary.name(), entry, options, arguments);
    }
    enter(arguments, options, |invocation| {
        let result = lend(invocation, |call| call.enter(entry))?;
        into_object(invocation.frame.py(), result, invocation.frame.tensor_class())
    })
}

/// The coroutine of a call. Arguments that do not fit the signature are refused at once.
#[inline(never)]
fn call_async<'a>(
    name: &'static str,
    entry: LentEntry,
    options: Options,
    arguments: Arguments<'a>,
) -> Result<Obj<'a>> {
    AttachedScratch::with(arguments.py, |scratch| {
        let bind = |call: LentCall<'_>| call.only_binding().enter(entry);
        enter_in(scratch, arguments, Options::default(), |invocation| lend(invocation, bind))
    })?;
    let start = move |invocation: Invocation<'_>| {
        let started = lend(invocation, |call| call.enter(entry))?;
        let future = RustFuture::from_value(&started)
            .ok_or_else(|| Error::runtime_error("an async function gave no future"))?;
        Ok(Running::of(future, invocation.frame.tensor_class(), options.hold_gil))
    };
    Coroutine::of_call(name, arguments, move |arguments| {
        AttachedScratch::with(arguments.py, |scratch| enter_in(scratch, arguments, options, start))
    })
}

#[inline]
fn lend(
    invocation: Invocation<'_>,
    enter: impl FnOnce(LentCall<'_>) -> Result<Value>,
) -> Result<Value> {
    let Invocation { frame, arguments, .. } = invocation;
    check_stack()?;
    let objects = arguments.values();
    // A source and its lent form take the room of two arguments.
    memory::make_room_for_arguments(2 * objects.len())?;
    let sources: SmallVec<[_; 6]> =
        objects.iter().map(|it| PySource::argument(it, frame)).collect();
    let lent: SmallVec<[_; 6]> = sources.iter().map(LentObject::new).collect();
    let names = arguments.name_texts().map(|name| name.map(StrRef::new));
    let names = names.collect::<Result<SmallVec<[_; 4]>>>()?;
    let take = |step: Step<'_>| match step {
        Step::Prepare => frame.hand_over(),
        Step::Run(body) => {
            invocation.run(|| body.run());
            Ok(())
        }
    };
    enter(LentCall::new(&lent, &names, &take))
}
