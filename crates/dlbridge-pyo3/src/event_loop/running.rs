//! A Rust future whose value Python waits for.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use dlbridge_core::for_python::{Kept, RustFuture};
use dlbridge_core::{Error, IntoValue, Result};
use pyo3::prelude::*;

use crate::convert::PySink;
use crate::error::with_fields_in;
use crate::runtime::{
    DropAttached, OnceClass, drain_releases, with_python_even_at_exit, without_gil,
};
use crate::{Obj, TensorClass};

/// A future's value, of any type, on its way to the thread that converts it.
pub(crate) type Delivery<'a> =
    Box<dyn for<'py> FnOnce(PySink<'_, 'py>) -> Result<Obj<'py>> + Send + 'a>;

pub(crate) fn delivery<'a>(value: impl IntoValue + Send + 'a) -> Delivery<'a> {
    Box::new(|sink| value.into_value(sink))
}

/// A value, and the arguments that it may borrow from. Those come back to the loop's thread with it,
/// where releasing them is cheap.
type Output = (Delivery<'static>, Option<DropAttached<Kept>>);

pub(crate) struct Running {
    future: RustFuture<Output>,
    /// That of the call which started the future.
    tensor_class: OnceClass,
    hold_gil: bool,
}

impl Running {
    pub fn new(future: RustFuture<Output>, class: TensorClass<'_, '_>, hold_gil: bool) -> Self {
        let tensor_class = OnceClass::new();
        class.inspect(|class| tensor_class.set(pyo3::Borrowed::to_owned(*class)));
        Self { future, tensor_class, hold_gil }
    }

    /// Like [`Running::new`], for a value that borrows nothing.
    pub fn of<T: IntoValue + Send + 'static>(
        future: RustFuture<T>,
        class: TensorClass<'_, '_>,
        hold_gil: bool,
    ) -> Self {
        Self::new(future.map(|value| (delivery(value), None)), class, hold_gil)
    }

    pub(super) fn poll<'py>(&mut self, py: Python<'py>, waker: &Waker) -> Poll<Result<Obj<'py>>> {
        let keeps_gil = self.hold_gil || self.future.runs_elsewhere();
        let mut poll = || Pin::new(&mut self.future).poll(&mut Context::from_waker(waker));
        let polled = if keeps_gil { poll() } else { without_gil(py, poll) };
        polled.map(|outcome| {
            // What a worker has left there includes telling torch of the tensors that it wrote.
            drain_releases(py);
            let class = self.tensor_class.get(py);
            let deliver = |(value, _kept): Output| value(PySink::new(py, class));
            outcome
                .and_then(deliver)
                .map_err(|error| with_fields_in(py, not_a_return(error), class))
        })
    }

    /// Cancels the future. This is pending while a worker is in the middle of polling it.
    pub(super) fn poll_stop(&mut self, py: Python<'_>, waker: &Waker) -> Poll<()> {
        without_gil(py, || self.future.poll_stop(&mut Context::from_waker(waker)))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.future.has_ended() {
            // A destructor may join a thread that is waiting for the GIL.
            let _ = with_python_even_at_exit(|py| without_gil(py, || self.future.end()));
        }
    }
}

/// An error of a coroutine, which is wrapped if it is a `StopIteration` and would pass for a result.
pub(super) fn not_a_return(error: Error) -> Error {
    match error.is_instance_of("StopIteration") {
        true => Error::runtime_error("coroutine raised StopIteration").with_cause(error),
        false => error,
    }
}
