//! Rust's streams as Python's async iterators, and what Rust needs to read Python's.

use dlbridge_core::for_python::{ErasedStream, SharedStream};
use dlbridge_core::{Error, IntoValue, Result, Value, ValueRef};
use pyo3::prelude::*;

use super::embedded::Embedded;
use super::{Coroutine, running_loop};
use crate::call::WaitingTask;
use crate::convert::{finalize, guarded, read_object, to_object};
use crate::cpython::entry::returning_error;
use crate::cpython::{OrError, call};
use crate::error::Exception;
use crate::runtime::{OnceClass, check_stack, run_later, with_python, without_gil};
use crate::{Obj, TensorClass};

/// An async iterator over items that Rust makes.
#[pyclass(frozen, weakref, module = "dlbridge", name = "AsyncIterator")]
pub(crate) struct RustAsyncIterator {
    /// It is `None` only during the drop.
    stream: Option<Box<dyn AnyStream>>,
    /// That of the call which returned the stream.
    tensor_class: OnceClass,
}

/// A stream of any type, whose futures become coroutines.
pub(crate) trait AnyStream: Send + Sync + 'static {
    fn next<'py>(&self, py: Python<'py>, class: TensorClass<'_, '_>) -> Result<Obj<'py>>;

    fn close<'py>(&self, py: Python<'py>) -> Result<Obj<'py>>;
}

const NEXT: &str = "AsyncIterator.__anext__";
const CLOSE: &str = "AsyncIterator.aclose";

impl<T: IntoValue + Send + 'static> AnyStream for SharedStream<T> {
    fn next<'py>(&self, py: Python<'py>, class: TensorClass<'_, '_>) -> Result<Obj<'py>> {
        Coroutine::of(py, NEXT, self.next(|| WaitingTask::current(py))?, class)
    }

    fn close<'py>(&self, py: Python<'py>) -> Result<Obj<'py>> {
        Coroutine::of(py, CLOSE, self.close(), None)
    }
}

impl AnyStream for ErasedStream {
    fn next<'py>(&self, py: Python<'py>, class: TensorClass<'_, '_>) -> Result<Obj<'py>> {
        Coroutine::of(py, NEXT, self.request(false)?, class)
    }

    fn close<'py>(&self, py: Python<'py>) -> Result<Obj<'py>> {
        Coroutine::of(py, CLOSE, self.request(true)?, None)
    }
}

impl RustAsyncIterator {
    pub fn create<'py>(
        py: Python<'py>,
        stream: impl AnyStream,
        class: TensorClass<'_, '_>,
    ) -> Result<Obj<'py>> {
        let this = Self { stream: Some(Box::new(stream)), tensor_class: OnceClass::new() };
        class.inspect(|class| this.tensor_class.set(pyo3::Borrowed::to_owned(*class)));
        Bound::new(py, this).map(Bound::into_any).or_error(py)
    }

    fn stream(&self) -> &dyn AnyStream {
        self.stream.as_deref().expect("the iterator is alive")
    }
}

#[pymethods]
impl RustAsyncIterator {
    fn __aiter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __anext__<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(guarded(|| self.stream().next(py, self.tensor_class.get(py)))?)
    }

    /// Ends the iteration, and drops the Rust stream.
    fn aclose<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Exception> {
        Ok(guarded(|| self.stream().close(py))?)
    }
}

impl Drop for RustAsyncIterator {
    fn drop(&mut self) {
        let stream = self.stream.take();
        let release = move || {
            finalize(|py| {
                // A destructor may join a thread that is waiting for the GIL.
                without_gil(py, || drop(stream));
                Ok(())
            });
        };
        // Each stream of a long pipeline frees the one before it.
        if check_stack().is_ok() { release() } else { run_later(|_| release()) }
    }
}

/// Writes the `async def` that feeds Rust the items of `iterable`, if that has any.
pub(crate) extern "C" fn pump_of(iterable: &ValueRef, pump: &mut Value) -> Option<Error> {
    static PUMP_OF: Embedded = Embedded::new(include_str!("pump.py"), "pump_of");
    let find = |py: Python<'_>| {
        let event_loop = running_loop(py)?.unwrap_or_else(|| py.None().into_bound(py));
        let args = [&to_object(py, iterable, None)?, &event_loop];
        read_object(&call(PUMP_OF.get(py)?, &args)?, "a stream's pump")
    };
    returning_error(pump, || check_stack().and_then(|()| with_python(find)))
}
