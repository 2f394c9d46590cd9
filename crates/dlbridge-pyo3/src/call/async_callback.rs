//! Awaited calls of Python callables.
//!
//! An `async def` is called on its loop. Anything else may block, so it is called on a thread of a
//! pool, and goes on to the loop only if it returns something to await.

use std::sync::{Arc, OnceLock, Weak};

use dlbridge_core::for_python::{
    AsyncCalls, Completion, OwnedCall, PerProcess, Pool, ResultForm, Starting, catch_panic,
};
use dlbridge_core::{Function, Result, Value};
use pyo3::prelude::*;

use super::callback::{call_python, name_of, push_arguments};
use super::py_func::coroutines::{finished, unfinished};
use super::shared_layouts::WaitingTask;
use super::{Caller, PythonCallee};
use crate::Obj;
use crate::cpython::{copy_context, in_context, is_awaitable};
use crate::event_loop::{Awaiter, Home, Mailbox, TaskHandle, discard, pump_of};
use crate::runtime::borrowed::callbacks;
use crate::runtime::{
    StrongRef, has_joined, is_attached, is_in_call_from_python, run_when_attached, runtime,
    with_python,
};
use crate::tensor::PassedTensors;

pub(crate) static ASYNC_CALLS: AsyncCalls = AsyncCalls { start, this_task, pump_of };

/// This copy's way to await Python. An extension that was loaded as a plain library has none.
pub fn async_calls() -> Option<&'static AsyncCalls> {
    has_joined().then_some(&ASYNC_CALLS)
}

/// Only a thread that is in a call from Python takes the GIL for this, and so no runtime's worker.
extern "C" fn this_task() -> Option<Function> {
    let ask = || catch_panic(|| with_python(WaitingTask::current)).ok()?;
    (callbacks::exist() && is_in_call_from_python()).then(ask)?
}

extern "C" fn start(mut call: OwnedCall, completion: Completion) -> Option<Function> {
    static POOL: PerProcess<Pool> = PerProcess::new();
    let start = || {
        call.task = call.task.take().or_else(|| this_task());
        let call = Call {
            call,
            passed: PassedTensors::new(true),
            returned: None,
            is_py_func: false,
            completion,
        };
        let caller = Caller::of(&call.call.function).filter(|caller| caller.is_async_def);
        if let Some(mailbox) = caller.and_then(|caller| caller.home.known_mailbox()) {
            return Ok(Function::holding(mailbox.spawn(call)));
        }
        let task = Arc::new(OnceLock::new());
        let place = Arc::downgrade(&task);
        POOL.get().run(move |starting| call.run_on_pool(starting, &place))?;
        Ok(Function::holding(task))
    };
    // A completion that is dropped tells the caller.
    catch_panic(start).ok()
}

/// One call, from its start until its outcome is sent.
struct Call {
    call: OwnedCall,
    passed: PassedTensors,
    /// What a plain function has returned to be awaited, and the context that it ran in.
    returned: Option<(Unawaited, StrongRef)>,
    is_py_func: bool,
    completion: Completion,
}

/// Something to await, which is closed if it never is.
struct Unawaited(Option<StrongRef>);

impl Drop for Unawaited {
    fn drop(&mut self) {
        if let Some(awaitable) = self.0.take() {
            run_when_attached(move |py| discard(awaitable.bind(py)));
        }
    }
}

impl Call {
    fn callee(call: &OwnedCall) -> &PythonCallee {
        PythonCallee::of(&call.function).expect("the core passes only Python's functions")
    }

    fn callables_home(&self) -> Option<&Home> {
        Caller::of(&self.call.function).map(|caller| &caller.home)
    }

    fn tasks_home(&self) -> Option<&Home> {
        WaitingTask::home(self.call.task.as_ref()?)
    }

    /// It is a copy, so that one call does not see what another has set.
    fn new_context<'py>(&self, py: Python<'py>) -> Result<Obj<'py>> {
        copy_context(py, self.tasks_home().or(self.callables_home()).map(|home| home.context(py)))
    }

    fn mailbox(&self, py: Python<'_>) -> Result<Mailbox> {
        let home = self.callables_home().or(self.tasks_home());
        home.map_or_else(|| Home::mailbox_of_no_loop(py), |home| home.mailbox(py))
    }

    /// `task` is where the handle of a task goes. It is gone once the caller has given up.
    fn run_on_pool(self, starting: Starting, task: &Weak<OnceLock<TaskHandle>>) {
        if task.strong_count() == 0 {
            return;
        }
        // During the exit this is refused, and the completion is dropped.
        let _ = catch_panic(|| {
            with_python(|py| {
                drop(starting);
                self.run_function(py, task);
                Ok(())
            })
        });
    }

    fn run_function(mut self, py: Python<'_>, task: &Weak<OnceLock<TaskHandle>>) {
        let _entered = match self.call.enter_streams() {
            Ok(entered) => entered,
            Err(error) => return self.send(Err(error)),
        };
        let outcome = catch_panic(|| {
            let context = self.new_context(py)?;
            let callee = Self::callee(&self.call);
            let (callable, class) = (callee.callable(py), callee.tensor_class(py));
            self.is_py_func = runtime().is_py_func(callable);
            let result = if self.is_py_func {
                let run = || self.call.lend(|args| runtime().run_py_func(callable, class, args));
                let outputs = in_context(&context, run)?;
                let Some(coroutine) = unfinished(py, &outputs) else { return Ok(Ok(outputs)) };
                coroutine
            } else {
                in_context(&context, || self.invoke(py))?
            };
            if !is_awaitable(&result)? {
                return self.convert(&result).map(Ok);
            }
            self.returned =
                Some((Unawaited(Some(StrongRef::new(result))), StrongRef::new(context)));
            self.mailbox(py).map(Err)
        });
        match outcome {
            Ok(Ok(result)) => self.send(Ok(result)),
            Ok(Err(mailbox)) => {
                if let Some(task) = task.upgrade() {
                    let _ = task.set(mailbox.spawn(self));
                }
            }
            Err(error) => self.send(Err(error)),
        }
    }

    fn invoke<'py>(&mut self, py: Python<'py>) -> Result<Obj<'py>> {
        let callee = Self::callee(&self.call);
        self.call.lend(|args| {
            let (callable, class) = (callee.callable(py), callee.tensor_class(py));
            call_python(callable, class, &self.passed, args.values().len(), |list, sink| {
                push_arguments(list, sink, args, |value| sink.builtins(value))
            })
        })
    }

    fn convert(&mut self, result: &Obj<'_>) -> Result<Value> {
        let (py, callee) = (result.py(), Self::callee(&self.call));
        self.passed.finish(py, || name_of(callee.callable(py)))?;
        match self.call.request.form() {
            ResultForm::Nothing => Ok(Value::NONE),
            form => callee.convert_result(result, form),
        }
    }

    /// The caller finds the arguments released.
    fn send(self, outcome: Result<Value>) {
        let Self { call, passed, returned, completion, .. } = self;
        drop((call, passed, returned));
        completion.send(outcome);
    }
}

impl Awaiter for Call {
    fn context<'py>(&mut self, py: Python<'py>) -> Result<Obj<'py>> {
        match &self.returned {
            Some((_, context)) => Ok(context.bind(py).clone()),
            None => self.new_context(py),
        }
    }

    fn awaitable<'py>(&mut self, py: Python<'py>) -> Result<Obj<'py>> {
        match self.returned.as_mut().and_then(|(unawaited, _)| unawaited.0.take()) {
            Some(awaitable) => Ok(awaitable.bind(py).clone()),
            None => self.invoke(py),
        }
    }

    fn finish(mut self: Box<Self>, outcome: Result<Obj<'_>>) {
        let _entered = match self.call.enter_streams() {
            Ok(entered) => entered,
            Err(error) => return self.send(Err(error)),
        };
        let outcome = catch_panic(|| match outcome {
            outcome if self.is_py_func && is_attached() => with_python(|py| finished(py, outcome)),
            outcome => self.convert(&outcome?),
        });
        self.send(outcome);
    }
}
