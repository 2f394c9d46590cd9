//! Rust's futures as Python's coroutines.

use std::ffi::CString;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use dlbridge_core::for_python::RustFuture;
use dlbridge_core::{Error, IntoValue, Result};
use pyo3::exceptions::{PyBaseException, PyRuntimeWarning, PyStopIteration};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::alarm::Alarm;
use super::running::{Running, not_a_return};
use super::waiter::Waiter;
use super::{running_loop, trio};
use crate::convert::{finalize, guarded};
use crate::cpython::thread_exit::guard_attached_thread;
use crate::cpython::{Arguments, OrError, OwnedArguments};
use crate::error::Exception;
use crate::runtime::{check_stack, runtime};
use crate::{Obj, TensorClass};

/// What an async function of Rust returns.
#[pyclass(frozen, weakref, module = "dlbridge")]
pub(crate) struct Coroutine {
    name: &'static str,
    /// It is locked only briefly, by attached threads that run no Python meanwhile.
    state: Mutex<State>,
    alarm: Arc<Alarm>,
}

type Start = Box<dyn FnOnce(Arguments<'_>) -> Result<Running> + Send>;

enum State {
    /// As in Python, nothing happens before the first step. So the arguments are converted in the
    /// task that awaits them, and one that is never awaited borrows nothing.
    Called(OwnedArguments, Start),
    Suspended(Suspended),
    /// A thread has taken the state out, to make a step.
    Stepping,
    Over,
}

struct Suspended {
    running: Running,
    /// What was thrown in. It is raised once a worker's last poll of the future has ended.
    thrown: Option<Error>,
    trio: Option<trio::Sleep>,
}

enum Step<'py> {
    Yield(Obj<'py>, Suspended),
    Return(Obj<'py>),
}

impl Coroutine {
    /// A coroutine that gives the value of `future`, with tensors as `class`. Python shows it as `name`.
    ///
    /// The future is polled without the GIL, and dropped when the awaiting task is cancelled.
    pub fn of<'py, T: IntoValue + Send + 'static>(
        py: Python<'py>,
        name: &'static str,
        future: RustFuture<T>,
        class: TensorClass<'_, '_>,
    ) -> Result<Obj<'py>> {
        Self::create(py, name, State::Suspended(Running::of(future, class, false).into()))
    }

    /// A coroutine whose first step passes `arguments` to `start`.
    pub fn of_call<'py>(
        name: &'static str,
        arguments: Arguments<'py>,
        start: impl FnOnce(Arguments<'_>) -> Result<Running> + Send + 'static,
    ) -> Result<Obj<'py>> {
        Self::create(arguments.py, name, State::Called(arguments.to_owned()?, Box::new(start)))
    }

    fn create<'py>(py: Python<'py>, name: &'static str, state: State) -> Result<Obj<'py>> {
        let this = Self { name, state: Mutex::new(state), alarm: Arc::default() };
        Bound::new(py, this).map(Bound::into_any).or_error(py)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_state(&self) -> Result<State> {
        match mem::replace(&mut *self.state(), State::Stepping) {
            State::Stepping => Err(Error::value_error("coroutine already executing")),
            state => Ok(state),
        }
    }

    fn end(&self) {
        *self.state() = State::Over;
        // A task that is still asleep here must learn that someone else has ended it.
        self.alarm.ring();
    }

    /// Makes one step with what was sent or thrown in.
    fn resume<'py>(&self, py: Python<'py>, input: Result<&Obj<'py>>) -> PyResult<Obj<'py>> {
        if input.is_ok() && self.alarm.has_sleeper.load(Relaxed) {
            Err(Exception::from(Error::runtime_error("coroutine is being awaited already")))?;
        }
        let state = self.take_state().map_err(Exception::from)?;
        let outcome = match guarded(|| self.step(py, state, input).or_else(|it| self.fail(py, it)))
        {
            Ok(Step::Yield(object, suspended)) => {
                *self.state() = State::Suspended(suspended);
                return Ok(object);
            }
            Ok(Step::Return(value)) => PyStopIteration::new_err((value.unbind(),)),
            Err(error) => Exception::from(error).into(),
        };
        self.end();
        Err(outcome)
    }

    fn step<'py>(
        &self,
        py: Python<'py>,
        state: State,
        input: Result<&Obj<'py>>,
    ) -> Result<Step<'py>> {
        let mut suspended = match state {
            State::Called(arguments, start) => {
                input.clone().map_err(not_a_return)?;
                check_stack()?;
                start(arguments.bind(py))?.into()
            }
            State::Suspended(suspended) => suspended,
            _ => return Err(Error::runtime_error("cannot reuse already awaited coroutine")),
        };
        let trio = suspended.trio.take();
        match input.and_then(|value| trio.as_ref().map_or(Ok(None), |sleep| sleep.send(value))) {
            Ok(Some(object)) => return Ok(Step::Yield(object, Suspended { trio, ..suspended })),
            Ok(None) => {}
            // It is not the task that throws, so nobody would resume the wait.
            Err(thrown) if self.alarm.has_sleeper.load(Relaxed) => {
                return Err(not_a_return(thrown));
            }
            // Whoever throws a second time does not want to wait. But trio and anyio repeat a
            // cancellation at every step.
            Err(thrown) if suspended.thrown.is_some() && !is_cancellation(&thrown) => {
                return Err(not_a_return(thrown));
            }
            Err(thrown) => suspended.thrown = Some(not_a_return(thrown)),
        }
        self.alarm.reset();
        let (waker, running) = (Waker::from(Arc::clone(&self.alarm)), &mut suspended.running);
        let polled = match &suspended.thrown {
            Some(thrown) => running.poll_stop(py, &waker).map(|()| Err(thrown.clone())),
            None => running.poll(py, &waker),
        };
        match polled {
            Poll::Ready(outcome) => outcome.map(Step::Return),
            Poll::Pending => self.sleep(py, suspended),
        }
    }

    /// Passes `error` on, unless it is the exit that has failed a daemon thread's task. That task sleeps
    /// for good, as the loop's others do, since asyncio would log its `SystemExit`.
    #[cold]
    fn fail<'py>(&self, py: Python<'py>, error: Error) -> Result<Step<'py>> {
        let is_left_behind = runtime().was_closed_by_another_thread() && error.is_shutdown();
        if !is_left_behind || running_loop(py)?.is_none() {
            return Err(error);
        }
        self.alarm.reset();
        let never = RustFuture::<()>::new(std::future::pending());
        self.sleep(py, Running::of(never, None, false).into())
    }

    /// Has the task sleep until the alarm rings.
    fn sleep<'py>(&self, py: Python<'py>, suspended: Suspended) -> Result<Step<'py>> {
        let none = py.None().into_bound(py);
        if let Some(event_loop) = running_loop(py)? {
            // For `None`, asyncio resumes the task in the loop's next round.
            let object = match self.alarm.has_rung() {
                true => none,
                false => Waiter::create(event_loop, &self.alarm)?,
            };
            return Ok(Step::Yield(object, suspended));
        }
        if runtime().was_closed_by_this_thread() {
            return Err(Error::shutdown());
        }
        if let Some(sleep) = trio::Sleep::new(py, &self.alarm)?
            && let Some(object) = sleep.send(&none)?
        {
            return Ok(Step::Yield(object, Suspended { trio: Some(sleep), ..suspended }));
        }
        let no_loop = || format!("{}() has to wait, and there is no running event loop", self.name);
        Err(suspended.thrown.unwrap_or_else(|| Error::runtime_error(no_loop())))
    }
}

fn is_cancellation(error: &Error) -> bool {
    error.is_instance_of("asyncio.CancelledError") || error.is_instance_of("trio.Cancelled")
}

impl From<Running> for Suspended {
    fn from(running: Running) -> Self {
        Self { running, thrown: None, trio: None }
    }
}

#[pymethods]
impl Coroutine {
    fn __await__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        self.resume(py, Ok(&py.None().into_bound(py)))
    }

    #[pyo3(signature = (value, /))]
    fn send<'py>(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        self.resume(value.py(), Ok(value))
    }

    #[pyo3(signature = (exception, value = None, traceback = None, /))]
    fn throw<'py>(
        &self,
        exception: Obj<'py>,
        value: Option<Obj<'py>>,
        traceback: Option<Obj<'py>>,
    ) -> PyResult<Obj<'py>> {
        let py = exception.py();
        let thrown = PyErr::from_value(match value {
            Some(value) if value.is_instance_of::<PyBaseException>() => value,
            Some(value) => exception.call1((value,))?,
            None => exception,
        });
        if let Some(traceback) = traceback {
            thrown.set_traceback(py, Some(traceback.cast_into()?));
        }
        self.resume(py, Err(thrown).or_error(py))
    }

    /// Drops the future.
    fn close(&self) -> Result<(), Exception> {
        let state = self.take_state()?;
        self.end();
        guard_attached_thread();
        drop(state);
        Ok(())
    }

    #[getter]
    fn __name__(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or(self.name)
    }

    #[getter]
    fn __qualname__(&self) -> &str {
        self.name
    }

    fn __repr__(&self) -> String {
        format!("<coroutine object {} at {:p}>", self.name, self)
    }

    // `inspect.getcoroutinestate`, on which anyio relies, reads these three.

    #[getter]
    fn cr_running(&self) -> bool {
        matches!(*self.state(), State::Stepping)
    }

    #[getter]
    fn cr_suspended(&self) -> bool {
        matches!(*self.state(), State::Suspended(_))
    }

    #[getter]
    fn cr_frame(&self, py: Python<'_>) -> Py<PyAny> {
        py.None()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match &*self.state() {
            State::Called(arguments, _) => arguments.traverse(&visit),
            _ => Ok(()),
        }
    }
}

impl Drop for Coroutine {
    fn drop(&mut self) {
        let state = mem::replace(&mut *self.state(), State::Over);
        if matches!(state, State::Over) {
            return;
        }
        finalize(|py| {
            if !matches!({ state }, State::Called(..)) {
                return Ok(());
            }
            let text = CString::new(format!("coroutine '{}' was never awaited", self.name));
            let class = py.get_type::<PyRuntimeWarning>();
            PyErr::warn(py, &class, &text.unwrap_or_default(), 1).or_error(py)
        });
    }
}
