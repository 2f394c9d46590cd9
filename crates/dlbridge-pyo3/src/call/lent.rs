//! Calls from Python to a Rust library that reads the Python objects itself, as an extension does.

use dlbridge_core::for_python::{
    Body, HostSteps, LentCall, LentEntry, LentObject, RustFuture, StrRef, memory, with_mapped,
};
use dlbridge_core::{Error, Function, Result, Value};
use smallvec::SmallVec;

use super::prologue::{Invocation, Options, enter, enter_in};
use crate::Obj;
use crate::convert::{PySource, into_object};
use crate::cpython::Arguments;
use crate::event_loop::{Coroutine, Running};
use crate::runtime::{AttachedScratch, check_stack};

/// Calls `function` through the `entry` of its summary.
pub(super) fn call<'a>(
    function: &Function,
    entry: LentEntry,
    options: Options,
    arguments: Arguments<'a>,
) -> Result<Obj<'a>> {
    if options.is_async {
        return call_async(function, entry, options, arguments);
    }
    call_lent(entry, options, arguments)
}

/// Like [`call`], for a function that is not async.
#[inline(always)]
pub(crate) fn call_lent(
    entry: LentEntry,
    options: Options,
    arguments: Arguments<'_>,
) -> Result<Obj<'_>> {
    enter(
        arguments,
        options,
        #[inline(always)]
        |invocation| {
            let result = lend(invocation, |call| call.enter(entry))?;
            into_object(invocation.frame.py(), result, invocation.frame.tensor_class())
        },
    )
}

/// The coroutine of a call. Arguments that do not fit the signature are refused at once.
#[inline(never)]
fn call_async<'a>(
    function: &Function,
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
        Ok(Running::of(future, invocation.frame.tensor_class(), invocation.holds_gil()))
    };
    let name = function.summary().map_or("", |summary| summary.name());
    Coroutine::of_call(name, arguments, move |arguments| {
        AttachedScratch::with(arguments.py, |scratch| enter_in(scratch, arguments, options, start))
    })
}

#[inline(always)]
fn lend(
    invocation: Invocation<'_>,
    enter: impl FnOnce(LentCall<'_>) -> Result<Value>,
) -> Result<Value> {
    let Invocation { frame, arguments, .. } = invocation;
    check_stack()?;
    let objects = arguments.values();
    // A source and its lent form take the room of two arguments.
    memory::make_room_for_arguments(2 * objects.len())?;
    let mut names = SmallVec::<[_; 4]>::new();
    for name in arguments.name_texts() {
        names.push(StrRef::new(name?));
    }
    with_mapped(
        objects,
        |it| PySource::argument(it, frame, true),
        #[inline(always)]
        |sources| {
            #[expect(clippy::redundant_closure, reason = "only a closure is sure to be inlined")]
            with_mapped(
                sources,
                #[inline(always)]
                |it| LentObject::new(it),
                #[inline(always)]
                |lent| enter(LentCall::new(lent, &names, &invocation)),
            )
        },
    )
}

impl HostSteps for Invocation<'_> {
    #[inline(always)]
    fn prepare(&self) -> Result<()> {
        self.frame.list_for_callbacks();
        self.frame.hand_over()
    }

    #[inline(always)]
    fn run(&self, body: Body<'_>) {
        Invocation::run(*self, || body.run());
    }
}
