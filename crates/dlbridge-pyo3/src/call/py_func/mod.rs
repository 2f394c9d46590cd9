//! Python functions as operations of a native engine, with declared and checked outputs.
//!
//! The `Function` that users get is an ordinary callback around a [`PyFunc`]. A callback that
//! finds one as its callable runs it through [`run`], so nothing is converted twice.

pub(super) mod coroutines;
mod outputs;
mod text;

use std::sync::atomic::{AtomicU64, Ordering};

use dlbridge_core::for_python::{Args, RawArgs, Unpacked, memory};
use dlbridge_core::{
    Array, Error, Executor, IntoArgs, Map, Result, Status, Tensor, TensorRef, Value, ValueRef,
};
use pyo3::exceptions::PySystemError;
use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{PyTraverseError, PyVisit};

use self::outputs::Output;
use super::callback::invoke;
use crate::convert::{PySink, read_object};
use crate::cpython::entry::returning_error;
use crate::cpython::{OrError, is_awaitable, new_str, text_of};
use crate::error::{Exception, Fallback, is_builtin};
use crate::runtime::{check_stack, runtime, with_python, without_gil};
use crate::{Obj, TensorClass, TypeObj};

/// The shared `WeakValueDictionary` from tokens to operations. It is made with the first one.
const TABLE: &str = "py_funcs";

enum Mode {
    Numpy,
    Eager { asynchronous: bool },
}

/// A Python function with its declared outputs.
#[pyclass(frozen, weakref, module = "dlbridge")]
pub(crate) struct PyFunc {
    function: Py<PyAny>,
    /// What tensors arrive as, unless the caller's kind decides.
    tensor_class: Option<Py<PyType>>,
    outputs: Vec<Output>,
    mode: Mode,
    #[pyo3(get)]
    token: String,
}

#[pymethods]
impl PyFunc {
    #[new]
    fn new<'py>(
        function: &Obj<'py>,
        outputs: &Obj<'py>,
        tensor_class: Option<&Obj<'py>>,
        eager: bool,
        asynchronous: bool,
    ) -> Result<Bound<'py, Self>, Exception> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let py = function.py();
        let token = format!("pyfunc_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let this = Self {
            function: function.clone().unbind(),
            tensor_class: tensor_class
                .map(crate::tensor::check_producible)
                .transpose()?
                .map(Bound::unbind),
            outputs: read_object(outputs, "py_func(): argument 'out'")?,
            mode: if eager { Mode::Eager { asynchronous } } else { Mode::Numpy },
            token: token.clone(),
        };
        let this = Bound::new(py, this)?;
        let new_table = py.import("weakref")?.call_method0("WeakValueDictionary")?;
        runtime()
            .namespace(py)?
            .call_method1("setdefault", (TABLE, new_table))?
            .set_item(token, &this)?;
        Ok(this)
    }

    /// Only callbacks run an operation, but they are made of callables.
    fn __call__(&self) -> Result<(), Exception> {
        Err(Error::type_error("call the Function that py_func returned").into())
    }

    /// The checked outputs in what the function's coroutine has returned. Without a class, each
    /// tensor is the object that it came from.
    #[pyo3(signature = (result, class, /))]
    fn check<'py>(
        &self,
        result: &Obj<'py>,
        class: Option<TypeObj<'py>>,
    ) -> Result<Obj<'py>, Exception> {
        let outputs = outputs::check(&self.token, &self.outputs, result)?;
        let class = class.unwrap_or_else(|| result.py().get_type::<PyAny>());
        Ok(PySink::new(result.py(), Some(class.as_borrowed())).builtins(&outputs)?)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        let outputs = self.outputs.iter().map(|output| crate::to_python(py, output));
        let outputs = outputs.collect::<PyResult<Vec<_>>>()?;
        let (eager, asynchronous) = match self.mode {
            Mode::Numpy => (false, false),
            Mode::Eager { asynchronous } => (true, asynchronous),
        };
        let class = self.tensor_class.as_ref().filter(|_| eager);
        let fields = ("py_func", &self.function, outputs, class, eager, asynchronous);
        crate::classes::pickling::format(py)?.call_method1("record", fields)
    }

    fn __repr__(&self, py: Python<'_>) -> Result<String, Exception> {
        Ok(format!("{} ({})", self.token, text_of(&self.function.bind(py).repr()?)?))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&self.tensor_class)
    }
}

impl PyFunc {
    fn run(
        operation: &Bound<'_, Self>,
        args: Args<'_>,
        callers_class: TensorClass<'_, '_>,
    ) -> Result<Value> {
        let (this, py) = (operation.get(), operation.py());
        // With `object` as the tensor class, a tensor arrives as the Python object it came from.
        let any_class = py.get_type::<PyAny>();
        let class =
            this.tensor_class.as_ref().map(|class| class.bind_borrowed(py)).or(callers_class);
        let class = class.or(Some(any_class.as_borrowed()));
        let check = |result: &Obj<'_>| match is_awaitable(result)? {
            true => coroutines::complete(operation, result, callers_class),
            false => outputs::check(&this.token, &this.outputs, result),
        };
        let function = this.function.bind(py);
        match this.mode {
            Mode::Numpy => {
                memory::collect(args.values().iter().map(read_only)).and_then(|values| {
                    values.as_slice().lend(|values| {
                        invoke(function, class, Args::new(values, args.names()), true, |result| {
                            check(&result?)
                        })
                    })
                })
            }
            Mode::Eager { asynchronous } => {
                let executor =
                    if asynchronous { Executor::asynchronous() } else { Executor::synchronous() };
                let _current = executor.enter();
                invoke(function, class, args, true, |result| {
                    let pending = if executor.has_been_used() {
                        without_gil(py, || executor.wait())
                    } else {
                        Ok(())
                    };
                    // The function's own exception comes first, unless Ctrl-C ended the wait.
                    match result {
                        Ok(result) => pending.and_then(|()| check(&result)),
                        Err(error) => pending.unless_failed(py).and(Err(error)),
                    }
                })
            }
        }
        .map_err(|error| this.report(py, error))
    }

    /// Gives `error` the form that an engine gets.
    #[cold]
    fn report(&self, py: Python<'_>, mut error: Error) -> Error {
        if is_builtin::<PySystemError>(py, &error, "SystemError") {
            // With no Python frame, it is a C function that returned null and raised nothing.
            if error.traceback().is_empty() {
                let message = format!("{} failed without raising an exception", self.token);
                error = Error::new("SystemError", message).with_cause(error);
            }
            error = error.with_status(Status::Internal);
        }
        ask_to_log(py, &error);
        error
    }
}

/// Asks the engine to log `error`, unless it is routine or has been logged further in.
fn ask_to_log(py: Python<'_>, error: &Error) {
    if error.is_worth_logging() && !crate::error::was_logged(py, error) {
        error.request_logging();
    }
}

/// `value` with every tensor in it made read-only.
fn read_only(value: &ValueRef) -> Result<Value> {
    check_stack()?;
    Ok(match value.unpack() {
        Unpacked::Tensor(tensor) => tensor.to_read_only()?.into(),
        Unpacked::ForeignTensor(_) => value.get::<Tensor>()?.to_read_only()?.into(),
        Unpacked::LentTensor(_) => {
            let copy = |scratch: &_| {
                Ok::<_, Error>(
                    TensorRef::lent(value, scratch).map_err(|m| m.about("a tensor"))?.copy(),
                )
            };
            dlbridge_core::for_python::Scratch::with(copy)??.to_read_only()?.into()
        }
        Unpacked::Moved(slot) => read_only(&*slot.take()?)?,
        Unpacked::Array(array) => {
            Array::with_role(array.role(), array.iter().map(|element| read_only(element)))?.into()
        }
        Unpacked::Map(map) if map.as_dict().is_none() => {
            Map::new(map.try_entries()?.into_iter().map(|(key, value)| (key, read_only(&value))))?
                .into()
        }
        _ => value.to_value()?,
    })
}

/// What the first copy of dlbridge does for `Runtime::run_py_func`.
pub(crate) fn run(
    operation: &Obj<'_>,
    class: TensorClass<'_, '_>,
    args: Args<'_>,
) -> Result<Value> {
    PyFunc::run(operation.cast_exact().or_error(operation.py())?, args, class)
}

/// Runs the operation whose token is the first of `args`.
pub(crate) extern "C" fn call_by_token(args: RawArgs<'_>, result: &mut Value) -> Option<Error> {
    let call = |py: Python<'_>| {
        let (token, args) =
            args.get().values().split_first().expect("the core passes the token first");
        let token: String = token.get()?;
        let key = new_str(py, token.as_bytes())?;
        let namespace = runtime().namespace(py)?;
        let found = || {
            namespace.get_item(TABLE)?.map(|table| table.call_method1("get", (&key,))).transpose()
        };
        match found().or_error(py)?.and_then(|found| found.cast_into::<PyFunc>().ok()) {
            Some(operation) => {
                let outputs = PyFunc::run(&operation, Args::positional(args), None)?;
                coroutines::waited_for(&operation, outputs, None)
            }
            None => Err(Error::value_error(format!(
                "the token '{}' is unknown: no py_func had it, or its Function has been dropped",
                memory::brief(&token)
            ))),
        }
    };
    returning_error(result, || check_stack().and_then(|()| with_python(call)))
}
