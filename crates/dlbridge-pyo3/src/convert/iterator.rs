//! Rust's iterators as Python's, and what Rust needs to use Python's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dlbridge_core::for_python::{SharedItems, catch_panic, not_the_end};
use dlbridge_core::{IntoValue, Items, Result};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::PySink;
use super::equivalent::is_a;
use crate::cpython::thread_exit::guard_attached_thread;
use crate::cpython::{
    AsException, OrError, call_method, class_of, optional_attribute, sparing_exception,
};
use crate::error::{Exception, Fallback, check_postponed, is_ordinary};
use crate::runtime::borrowed::anchor_all;
use crate::runtime::{OnceClass, check_stack, run_later, with_python_even_at_exit, without_gil};
use crate::{Obj, TensorClass};

/// A lazy iterator over items that Rust makes.
#[pyclass(frozen, weakref, module = "dlbridge", name = "Iterator")]
pub(super) struct RustIterator {
    steps: Arc<dyn Steps>,
    /// That of the call which returned the iterator.
    tensor_class: OnceClass,
}

/// [`SharedItems`] of any type.
trait Steps: Send + Sync {
    fn next<'py>(&self, py: Python<'py>, class: TensorClass<'_, 'py>) -> Result<Option<Obj<'py>>>;

    fn close(&self, py: Python<'_>) -> Result<()>;
}

impl<T: IntoValue + Send + 'static> Steps for SharedItems<T> {
    fn next<'py>(&self, py: Python<'py>, class: TensorClass<'_, 'py>) -> Result<Option<Obj<'py>>> {
        let item = self.next_with_gil().unwrap_or_else(|| without_gil(py, || self.next()))?;
        item.map(|item| item.into_value(PySink::new(py, class))).transpose()
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        // A destructor may join a thread that is waiting for the GIL.
        if self.has_ended() { Ok(()) } else { without_gil(py, || self.close()) }
    }
}

impl RustIterator {
    pub fn create<'py, T: IntoValue + Send + 'static>(
        py: Python<'py>,
        items: Items<T>,
        class: TensorClass<'_, '_>,
    ) -> Result<Obj<'py>> {
        let this =
            Self { steps: Arc::new(SharedItems::new(items)), tensor_class: OnceClass::new() };
        class.inspect(|class| this.tensor_class.set(pyo3::Borrowed::to_owned(*class)));
        Bound::new(py, this).map(Bound::into_any).or_error(py)
    }
}

/// Does for a PyO3 method what our own trampolines do.
pub(crate) fn guarded<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    guard_attached_thread();
    catch_panic(body)
}

#[pymethods]
impl RustIterator {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> Result<Option<Obj<'py>>, Exception> {
        let next = guarded(|| {
            // A loop that is written in C, as `sum` is, never looks for signals.
            check_postponed().and_then(|()| py.check_signals().or_error(py))?;
            check_stack()?;
            self.steps.next(py, self.tensor_class.get(py))
        });
        Ok(next.map_err(not_the_end)?)
    }

    /// Ends the iteration, and drops the Rust iterator.
    fn close(&self, py: Python<'_>) -> Result<(), Exception> {
        Ok(guarded(|| self.steps.close(py))?)
    }
}

impl Drop for RustIterator {
    fn drop(&mut self) {
        if check_stack().is_ok() {
            return finalize(|py| self.steps.close(py));
        }
        // Each iterator of a long pipeline frees the one before it.
        let steps = Arc::clone(&self.steps);
        run_later(move |_| finalize(|py| steps.close(py)));
    }
}

/// `iter(object)`, or `None` if its class has no way to iterate.
pub(super) fn iterator_of<'py>(object: &Obj<'py>) -> Result<Option<Obj<'py>>> {
    let py = object.py();
    let refusal = match object.try_iter().or_error(py) {
        Ok(iterator) => return Ok(Some(iterator.into_any())),
        Err(refusal) => refusal,
    };
    let is_own = optional_attribute(&class_of(object), "__iter__")?.is_some_and(|it| !it.is_none());
    if is_own || !is_ordinary(py, &refusal) { Err(refusal) } else { Ok(None) }
}

/// Closes a generator when it is freed.
///
/// Being a Python object, it is released as any other: never by waiting for the GIL, and never on a
/// thread whose state the generator's `with` blocks could spoil.
#[pyclass(frozen, module = "dlbridge")]
pub(super) struct GeneratorCloser {
    generator: Py<PyAny>,
    is_closed: AtomicBool,
}

impl GeneratorCloser {
    /// The closer of `iterator`, if that is a generator. A file has `close` too, but is not ours to
    /// close.
    pub fn of<'py>(iterator: &Obj<'py>) -> Result<Option<Obj<'py>>> {
        let py = iterator.py();
        let closer = || {
            let generator = iterator.clone().unbind();
            Bound::new(py, Self { generator, is_closed: false.into() }).map(Bound::into_any)
        };
        is_a(iterator, "_collections_abc", "Generator")?.then(closer).transpose().or_error(py)
    }

    pub fn close(&self) {
        if !self.is_closed.swap(true, Ordering::Relaxed) {
            finalize(|py| {
                anchor_all(py)?;
                call_method(self.generator.bind(py), "close").map(drop)
            });
        }
    }
}

#[pymethods]
impl GeneratorCloser {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.generator)
    }
}

impl Drop for GeneratorCloser {
    fn drop(&mut self) {
        self.close();
    }
}

/// Runs the clean-up of an object that Python frees, and reports an error as Python does for `__del__`.
pub(crate) fn finalize(clean_up: impl FnOnce(Python<'_>) -> Result<()>) {
    let run = |py: Python<'_>| match guarded(|| clean_up(py)) {
        Err(error) if is_ordinary(py, &error) => {
            error.raise(py);
            PyErr::fetch(py).write_unraisable(py, None);
        }
        outcome => outcome.ok_for_now(py).unwrap_or_default(),
    };
    // Python frees objects with the GIL, so this cannot be refused.
    let _ = with_python_even_at_exit(|py| sparing_exception(py, || run(py)));
}
