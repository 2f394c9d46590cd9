//! `dlbridge.Executor`, `dlbridge.Future` and `dlbridge.submit`.

use std::cell::RefCell;
use std::future::ready;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use dlbridge_core::for_python::{RustFuture, catch_panic};
use dlbridge_core::{Error, ExecutorGuard, Function, Result, Status, Value};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit};

use crate::Obj;
use crate::call::PythonCallee;
use crate::convert::{Frame, finalize, to_object, type_name};
use crate::cpython::thread_exit::guard_attached_thread;
use crate::cpython::{OrError, call, class_of, sparing_exception};
use crate::error::{Exception, is_ordinary, to_exception};
use crate::event_loop::Coroutine;
use crate::runtime::{StrongRef, check_stack, with_python, without_gil, without_gil_for};

thread_local! {
    /// The `with` blocks that this thread's tasks are in, latest last, with their executors' ids.
    static ENTERED: RefCell<Vec<(usize, ExecutorGuard)>> = const { RefCell::new(Vec::new()) };
}

/// Runs submitted functions in order: on a thread of its own, or at once if not asynchronous.
///
/// In a `with` block it is the current executor of the thread, asyncio task or greenlet,
/// and the block's end waits for it.
#[pyclass(frozen, module = "dlbridge")]
pub(crate) struct Executor(dlbridge_core::Executor);

#[pymethods]
impl Executor {
    #[new]
    #[pyo3(signature = (asynchronous = true))]
    fn new(asynchronous: bool) -> Self {
        use dlbridge_core::Executor as Native;
        Self(if asynchronous { Native::asynchronous() } else { Native::synchronous() })
    }

    /// The current executor. Unless one has been entered, that is a new synchronous one.
    #[staticmethod]
    fn current() -> Self {
        Self(dlbridge_core::Executor::current())
    }

    /// Whether tasks run on a thread of their own.
    #[getter]
    fn asynchronous(&self) -> bool {
        self.0.is_asynchronous()
    }

    /// Runs f(*args, **kwargs) once the earlier tasks are done, and returns its Future.
    #[pyo3(signature = (f, /, *args, **kwargs))]
    fn submit(
        &self,
        f: &Obj<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> Result<Future, Exception> {
        let py = f.py();
        Frame::with(py, |frame| {
            let function: Function =
                frame.read(f).map_err(|mismatch| mismatch.about("submit(): argument 'f'"))?;
            let is_native = PythonCallee::of(&function).is_none();
            let (function, args): (Function, Vec<Value>) = if is_native && kwargs.is_none() {
                let args = frame.read(args);
                (function, args.map_err(|mismatch| mismatch.about("submit(): argument 'args'"))?)
            } else {
                (python_task(f, args, kwargs), Vec::new())
            };
            let future = without_gil_for(py, function.as_object().clone(), |_| {
                catch_panic(|| self.0.submit(&function, args))
            })?;
            Ok(Future {
                native: Mutex::new(Some(future)),
                settled: OnceLock::new(),
                tensor_class: frame.tensor_class().map(|class| class.to_owned().unbind()),
            })
        })
    }

    /// Waits until no task is left, and raises the first failure since the last time.
    fn wait(&self, py: Python<'_>) -> Result<(), Exception> {
        Ok(without_gil(py, || self.0.wait())?)
    }

    fn _has_been_used(&self) -> bool {
        self.0.has_been_used()
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        let executor = &this.get().0;
        let entry = (executor.id(), executor.open_scope(true));
        ENTERED.with_borrow_mut(|entered| entered.push(entry));
        this
    }

    /// The block's own exception comes before a task's.
    fn __exit__(
        &self,
        class: &Obj<'_>,
        _value: &Obj<'_>,
        _traceback: &Obj<'_>,
    ) -> Result<(), Exception> {
        let (_, own_scope) = dlbridge_core::Executor::current_with_scope();
        let innermost = ENTERED.with_borrow_mut(|entered| {
            // Where the caller has no block of its own, it may end one that another task began, as
            // the task that finalises an async generator does.
            let own = entered.iter().rposition(|(_, guard)| guard.scope() == own_scope);
            let index = own.or_else(|| entered.iter().rposition(|(id, _)| *id == self.0.id()))?;
            (entered[index].0 == self.0.id()).then(|| entered.remove(index))
        });
        drop(innermost.ok_or_else(|| {
            Error::runtime_error("this executor is not the one that was entered last")
        })?);
        match without_gil(class.py(), || self.0.wait()) {
            Err(error) if class.is_none() || !is_ordinary(class.py(), &error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.0.id() == other.0.id()
    }

    fn __hash__(&self) -> usize {
        self.0.id() >> 4
    }

    fn __reduce__(&self) -> PyResult<()> {
        crate::classes::pickling::refuse("Executor", "runs the tasks of this process")
    }

    fn __repr__(&self) -> String {
        format!(
            "dlbridge.Executor(asynchronous={})",
            if self.asynchronous() { "True" } else { "False" }
        )
    }
}

/// A call from Python to Python, whose arguments and result need no conversion.
fn python_task(
    callable: &Obj<'_>,
    args: &Bound<'_, PyTuple>,
    kwargs: Option<&Bound<'_, PyDict>>,
) -> Function {
    let hold = |object: &Obj<'_>| StrongRef::new(object.clone());
    let call = Mutex::new(Some((hold(callable), hold(args), kwargs.map(|kwargs| hold(kwargs)))));
    Function::new(move || {
        check_stack()?;
        with_python(|py| {
            // Taking them lets the thread that runs the task also release them, with the GIL.
            let call = call.lock().unwrap_or_else(PoisonError::into_inner).take();
            let (callable, args, kwargs) = call.expect("a task runs once");
            let kwargs = kwargs.as_ref().map(|kwargs| kwargs.bind(py).cast()).transpose();
            let (args, kwargs) =
                (args.bind(py).cast::<PyTuple>().or_error(py)?, kwargs.or_error(py)?);
            callable.bind(py).call(args, kwargs).or_error(py).map(StrongRef::opaque)
        })
    })
}

/// The outcome of a submitted task. Awaiting it gives the result, and cancelling that leaves the task
/// running.
#[pyclass(frozen, module = "dlbridge")]
pub(crate) struct Future {
    /// The native future, which is dropped once `settled` has been filled.
    native: Mutex<Option<dlbridge_core::Future>>,
    /// The outcome as Python objects, which `__traverse__` shows to the garbage collector. An
    /// exception's traceback often refers back to this future, forming a cycle.
    settled: OnceLock<Settled>,
    tensor_class: Option<Py<PyType>>,
}

type Outcome = Result<Py<PyAny>, Py<PyBaseException>>;

struct Settled {
    outcome: Outcome,
    is_cancelled: bool,
}

impl Future {
    fn native(&self) -> Option<dlbridge_core::Future> {
        self.native.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn outcome(&self, py: Python<'_>, timeout: Option<f64>) -> Result<&Outcome, Exception> {
        let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.)).ok());
        self.settle(py, timeout.unwrap_or(Duration::MAX))?;
        Ok(&self.settled.get().expect("the outcome has been settled").outcome)
    }

    fn settle(&self, py: Python<'_>, timeout: Duration) -> Result<()> {
        let Some(native) = self.native() else { return Ok(()) };
        guard_attached_thread();
        if !without_gil(py, || native.wait_for(timeout))? {
            return Err(Error::new("TimeoutError", "the task is not done")
                .with_status(Status::DeadlineExceeded));
        }
        let class = self.tensor_class.as_ref().map(|class| class.bind_borrowed(py));
        let outcome = match native.wait::<Value>() {
            Ok(value) => Ok(to_object(py, &value, class)?.unbind()),
            Err(error) => Err(to_exception(py, &error)?.unbind()),
        };
        let _ = self.settled.set(Settled { outcome, is_cancelled: native.is_cancelled() });
        let given_up = self.native.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(given_up);
        Ok(())
    }
}

#[pymethods]
impl Future {
    /// Waits for the task, and returns its result or raises its exception.
    ///
    /// A cancelled task raises the exception that cancelled it. After timeout seconds this raises
    /// TimeoutError.
    #[pyo3(signature = (timeout = None))]
    fn result(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        match self.outcome(py, timeout)? {
            Ok(result) => Ok(result.clone_ref(py)),
            Err(exception) => Err(PyErr::from_value(exception.bind(py).clone().into_any())),
        }
    }

    /// Waits as result does, and returns the exception that it would raise for the task, or None.
    #[pyo3(signature = (timeout = None))]
    fn exception(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
    ) -> PyResult<Option<&Py<PyBaseException>>> {
        Ok(self.outcome(py, timeout)?.as_ref().err())
    }

    /// Whether the task has run or been cancelled.
    fn done(&self) -> bool {
        self.native().is_none_or(|native| native.is_done())
    }

    /// Whether the task will never run, because an earlier one failed.
    fn cancelled(&self) -> bool {
        let settled = || self.settled.get().is_some_and(|settled| settled.is_cancelled);
        self.native().map_or_else(settled, |native| native.is_cancelled())
    }

    /// Calls f(future) once the task is done: at once, or else on the executor's thread before its
    /// next task. An exception from f goes to sys.unraisablehook.
    #[pyo3(signature = (f, /))]
    fn add_done_callback(this: Bound<'_, Self>, f: Obj<'_>) -> Result<(), Exception> {
        if !f.is_callable() {
            let got = type_name(&class_of(&f));
            let message = format!("add_done_callback(): argument 'f' must be callable, got {got}");
            return Err(Error::type_error(message).into());
        }
        let (py, native) = (this.py(), this.get().native());
        let (this, f) = (StrongRef::new(this.into_any()), StrongRef::new(f));
        let run = move |_: Python<'_>| {
            finalize(|py| call(f.bind(py), &[this.bind(py)]).map(drop));
            Ok(())
        };
        Ok(match native {
            // Once Python exits, the callback is dropped instead.
            Some(native) => native.add_done_callback(|_| drop(with_python(run))),
            None => run(py),
        }?)
    }

    fn __await__<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        let future = match self.native() {
            Some(native) => RustFuture::new(native.into_future()),
            None => {
                let result = self.result(py, None).or_error(py);
                RustFuture::new(ready(result.map(|it| StrongRef::opaque(it.into_bound(py)))))
            }
        };
        let class = self.tensor_class.as_ref().map(|class| class.bind_borrowed(py));
        Ok(Coroutine::of(py, "Future", future, class)?)
    }

    fn __reduce__(&self) -> PyResult<()> {
        crate::classes::pickling::refuse(
            "Future",
            "waits for a task of this process; pickle its result",
        )
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match self.settled.get().map(|settled| &settled.outcome) {
            Some(Ok(result)) => visit.call(result)?,
            Some(Err(exception)) => visit.call(exception)?,
            None => {}
        }
        visit.call(&self.tensor_class)
    }
}

/// An unread result may be a native object whose destructor waits for a thread that needs the GIL.
impl Drop for Future {
    fn drop(&mut self) {
        if let Some(native) = self.native.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            Python::attach(|py| sparing_exception(py, || without_gil(py, || drop(native))));
        }
    }
}

/// Puts f(*args, **kwargs) on the current executor, and returns its Future.
#[pyfunction]
#[pyo3(signature = (f, /, *args, **kwargs))]
pub(crate) fn submit(
    f: &Obj<'_>,
    args: &Bound<'_, PyTuple>,
    kwargs: Option<&Bound<'_, PyDict>>,
) -> Result<Future, Exception> {
    Executor::current().submit(f, args, kwargs)
}
