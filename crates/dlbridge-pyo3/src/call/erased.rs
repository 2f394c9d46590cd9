//! Calls from Python to a function whose types are not known here, with the call ABI's values.

use dlbridge_core::for_macros::Summary;
use dlbridge_core::for_python::{Args, Request, ResultForm, RustFuture, Unpacked, memory};
use dlbridge_core::{
    Error, Function, IntoArgs, IntoValue, Mismatch, Result, Sink, Value, ValueRef,
};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::prologue::{Invocation, Options, enter, enter_in};
use super::{operators, tensor_parameters};
use crate::call::PythonCallee;
use crate::classes::is_method;
use crate::convert::{PySink, Route, to_object};
use crate::cpython::entry::{Handler, call_directly};
use crate::cpython::{Arguments, class_of, exact_int};
use crate::event_loop::{Coroutine, Running};
use crate::runtime::{AttachedScratch, check_stack, runtime, without_gil_for};
use crate::{Obj, wrapper};

/// Calls the function in a `dlbridge.Function`, or in a method of a native class.
pub(crate) enum CallWrapper {}

impl Handler for CallWrapper {
    type Receiver = PyAny;

    fn call<'a>(this: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
        let function = function_of(this)?;
        match function.summary() {
            // Only a real method may use the summary's direct entry. A function that wraps a method
            // may share its summary, and the direct entry would bypass that function.
            Some(summary) if is_method(this)? => call_method(function, &summary, arguments),
            _ if PythonCallee::of(function).is_some() => call_callback(this, arguments),
            // A `dlbridge.Function` behaves as it does for a native caller, so it ignores the
            // summary's tensor class.
            summary => {
                let options = summary.as_ref().map(Options::of).unwrap_or_default();
                call_function(function, Options { tensor_class: None, ..options }, arguments)
            }
        }
    }
}

/// Calls a method of a library that was loaded with `builtins=True`.
#[cfg(feature = "package")]
pub(crate) enum CallWithBuiltins {}

#[cfg(feature = "package")]
impl Handler for CallWithBuiltins {
    type Receiver = PyAny;

    fn call<'a>(this: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
        let method = function_of(this)?;
        let summary = method.summary().ok_or_else(|| Error::type_error("expected a method"))?;
        call_function(method, Options { builtins: true, ..Options::of(&summary) }, arguments)
            .or_else(|error| operators::decline(arguments.py, &summary, error))
    }
}

#[inline(always)]
fn function_of<'a>(wrapper: &'a Obj<'_>) -> Result<&'a Function> {
    match wrapper::value_of(wrapper).map(|value| value.unpack()) {
        Some(Unpacked::Function(function)) => Ok(function),
        _ => Err(Error::type_error("expected a dlbridge.Function")),
    }
}

fn call_method<'a>(
    method: &Function,
    summary: &Summary,
    arguments: Arguments<'a>,
) -> Result<Obj<'a>> {
    let Some(entry) = summary.direct_entry() else {
        return call_function(method, Options::of(summary), arguments)
            .or_else(|error| operators::decline(arguments.py, summary, error));
    };
    check_stack()?;
    call_directly(entry, arguments).or_else(|error| match method.as_object().revision() {
        Some(0) => operators::decline_for_revision_0(arguments.py, summary, error),
        _ => Err(error),
    })
}

fn call_callback<'a>(this: &Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    // The GIL is kept, since a Python callback would take it straight back.
    enter(arguments, Options { hold_gil: true, ..Options::default() }, |invocation| {
        // Reading the callback gives it this call's tensor class.
        let function =
            invocation.frame.read(this).map_err(|mismatch| mismatch.about("the callee"))?;
        let (py, result) = (invocation.frame.py(), convert_and_call(invocation, &function, false)?);
        let sink = PySink::new(py, invocation.frame.tensor_class());
        let is_py_func =
            PythonCallee::of(&function).is_some_and(|it| runtime().is_py_func(it.callable(py)));
        if is_py_func { sink.builtins(&result) } else { sink.leaf(&result) }
    })
}

/// Calls `function`, with the arguments as type-erased values unless it can read them itself.
#[inline(always)]
pub(crate) fn call_function<'a>(
    function: &Function,
    options: Options,
    arguments: Arguments<'a>,
) -> Result<Obj<'a>> {
    #[cfg(feature = "package")]
    if let Some(entry) = options.lent_entry.filter(|_| options.builtins) {
        return super::lent::call(function, entry, options, arguments);
    }
    if options.is_async {
        return call_async(function.clone(), options, arguments);
    }
    enter(
        arguments,
        options,
        #[inline(always)]
        |invocation| {
            let result = convert_and_call(invocation, function, options.takes_opaque)?;
            let (py, class) = (invocation.frame.py(), invocation.frame.tensor_class());
            if options.builtins && result.as_object().is_some() {
                return PySink::new(py, class).builtins(&result);
            }
            to_object(py, &result, class)
        },
    )
}

#[inline(never)]
fn call_async(function: Function, options: Options, arguments: Arguments<'_>) -> Result<Obj<'_>> {
    let name = function.summary().map_or("", |summary| summary.name());
    let start = move |invocation: Invocation<'_>| {
        let result = convert_and_call(invocation, &function, options.takes_opaque)?;
        let future = RustFuture::from_value(&result)
            .unwrap_or_else(|| RustFuture::new(std::future::ready(Ok(result))));
        Ok(Running::of(future, invocation.frame.tensor_class(), invocation.holds_gil()))
    };
    Coroutine::of_call(name, arguments, move |arguments| {
        AttachedScratch::with(arguments.py, |scratch| enter_in(scratch, arguments, options, start))
    })
}

/// Python can take any value, and await a future.
const REQUEST: Request = Request::new(ResultForm::Value).awaiting();

enum Argument {
    Shared(Value),
    Moved(Value),
}

impl IntoValue for Argument {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output> {
        match self {
            Self::Shared(value) => sink.owned(value),
            Self::Moved(value) => sink.moved(value),
        }
    }
}

/// Converts the arguments and calls `function`. Scalars allocate nothing.
#[inline]
fn convert_and_call(
    invocation: Invocation<'_>,
    function: &Function,
    takes_opaque: bool,
) -> Result<Value> {
    let Invocation { frame, arguments, .. } = invocation;
    check_stack()?;
    if function.as_object().revision().is_none() {
        frame.convert_for_foreign();
    }
    let count = arguments.values().len();
    memory::make_room_for_arguments(count)?;
    let (mut values, mut moved) = (SmallVec::<[Value; 8]>::new(), Vec::new());
    if count > values.inline_size() {
        values.reserve_exact(count);
    }
    let tensor_parameters = function.summary().map_or(&[][..], |it| tensor_parameters::of(&it));
    for (index, object) in arguments.values().iter().enumerate() {
        if takes_opaque && is_for_opaque(function, arguments, index)? && !object.is_none() {
            values.push(frame.unconverted(object)?);
            continue;
        }
        // A plain tensor is on the CPU, so there is no stream to agree on.
        if let Some(tensor) = wrapper::tensor_of(object).filter(|tensor| tensor.is_plain()) {
            frame.note_tensor_class(Some(class_of(object)));
            frame.count(tensor);
            values.push(tensor.clone().into());
            continue;
        }
        let parameter = tensor_parameters.iter().find(|it| it.takes(arguments, index));
        if let Some(int) = exact_int(object).filter(|_| parameter.is_none()) {
            values.push(int.into());
            continue;
        }
        memory::pace(index)?;
        let blame = |mismatch: Mismatch| mismatch.about(format_args!("argument {}", index + 1));
        values.push(match parameter {
            Some(parameter) => parameter.read(object, index, frame)?,
            None => frame.read(object).map_err(blame)?,
        });
        if matches!(Route::of(object)?, Route::Moved) {
            moved.push(index);
        }
    }
    if moved.is_empty() && arguments.names().is_empty() {
        let call =
            |values: &[ValueRef]| function.call_requesting(Args::positional(values), REQUEST);
        run(invocation, function, || values.as_slice().lend(call))
    } else {
        call_with_extras(invocation, function, &mut values, &moved)
    }
}

#[cold]
fn is_for_opaque(function: &Function, arguments: Arguments<'_>, index: usize) -> Result<bool> {
    let keyword =
        index.checked_sub(arguments.positional()).and_then(|at| arguments.name_texts().nth(at));
    let keyword = keyword.transpose()?.unwrap_or_default();
    Ok(function.summary().is_some_and(|summary| summary.takes_opaque(index, keyword)))
}

/// The rest of a call that has keywords or moved arguments.
#[inline(never)]
fn call_with_extras(
    invocation: Invocation<'_>,
    function: &Function,
    values: &mut SmallVec<[Value; 8]>,
    moved: &[usize],
) -> Result<Value> {
    let names = invocation.arguments.name_texts().map(|name| name.and_then(Value::text));
    memory::make_room_for_arguments(values.len())?;
    let names = names.collect::<Result<SmallVec<[_; 4]>>>()?;
    let call = |values: &[ValueRef]| {
        names.as_slice().lend(|names| function.call_requesting(Args::new(values, names), REQUEST))
    };
    // A moved value that the callee does not take is dropped inside `run`, after any release of the
    // GIL, since its destructor may block.
    run(invocation, function, || {
        if moved.is_empty() {
            return values.as_slice().lend(call);
        }
        let pass = |(index, value)| match moved.binary_search(&index).is_ok() {
            true => Argument::Moved(value),
            false => Argument::Shared(value),
        };
        values.drain(..).enumerate().map(pass).collect::<Vec<_>>().lend(call)
    })
}

/// Like [`Invocation::run`], but the extension that made `function` lets the GIL go.
#[inline(always)]
fn run(
    invocation: Invocation<'_>,
    function: &Function,
    body: impl FnOnce() -> Result<Value> + Send,
) -> Result<Value> {
    invocation.frame.hand_over()?;
    if invocation.holds_gil() || function.as_object().makers_detach().is_none() {
        return invocation.run(body);
    }
    without_gil_for(invocation.frame.py(), function.as_object().clone(), |_| body())
}
