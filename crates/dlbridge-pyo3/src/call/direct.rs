//! The calls of a `Callback`, whose arguments and result go straight between Rust and Python.
//!
//! They use the sink and the source of an export's result and arguments. Any function that is not a
//! plain Python callable is left to the core, which calls it with type-erased values.

use dlbridge_core::for_python::{Keywords, Read, ResultForm};
use dlbridge_core::layout::Layout;
use dlbridge_core::place::Place;
use dlbridge_core::{
    Element, Error, FromValue, Function, IntoArgs, IntoValue, Result, TensorView, Value,
};
use pyo3::prelude::*;

use super::PythonCallee;
use super::callback::{call_python, name_of, name_tuple};
use super::interrupt::check_before_calling;
use crate::Obj;
use crate::convert::{Frame, PySink};
use crate::runtime::{check_stack, has_joined, runtime, visit_python, with_python, without_gil};
use crate::tensor::{PassedTensors, fast_path};

/// The callee of `function`, if this copy of dlbridge can call it without the core.
#[inline(always)]
fn python_callee(function: &Function) -> Option<&PythonCallee> {
    // An extension that was loaded as a plain library has not started.
    PythonCallee::of(function).filter(|_| has_joined())
}

/// The arguments come as a new pair, so that only this path needs them to be in memory.
#[inline(never)]
fn call_erased<R: for<'a> FromValue<'a>>(
    function: &Function,
    (args, keywords): (impl IntoArgs, Option<impl IntoValue>),
) -> Result<R> {
    function.call_with_builtins(args, keywords)
}

/// Like [`call_erased`], for [`call_and_view`].
#[inline(never)]
fn view_erased<T: Element, const N: usize, L: Layout, P: Place, R>(
    function: &Function,
    (args, read): (impl IntoArgs, impl FnOnce(TensorView<'_, T, N, L, P>) -> Result<R>),
) -> Result<R> {
    function.call_and_view(args, read)
}

/// The body of `Callback::call` and `Callback::call_with_keywords`.
#[inline(always)]
pub fn call<R: for<'a> FromValue<'a>>(
    function: &Function,
    args: impl IntoArgs,
    keywords: Option<impl IntoValue>,
) -> Result<R> {
    let Some(callee) = python_callee(function) else {
        return call_erased(function, (args, keywords));
    };
    check_stack()?;
    with_python(
        #[inline(always)]
        |py| {
            if runtime().is_py_func(callee.callable(py)) {
                return call_erased(function, (args, keywords));
            }
            let passed = &mut PassedTensors::new(true);
            let result = callee.call_directly(py, passed, args, keywords)?;
            callee.read(&result).map_err(|mismatch| callee.blame(py, mismatch))
        },
    )
}

/// The body of `Callback::call_and_view`.
#[inline(always)]
pub fn call_and_view<T: Element, const N: usize, L: Layout, P: Place, R: Send>(
    function: &Function,
    args: impl IntoArgs,
    read: impl FnOnce(TensorView<'_, T, N, L, P>) -> Result<R> + Send,
) -> Result<R> {
    let Some(callee) = python_callee(function) else { return view_erased(function, (args, read)) };
    check_stack()?;
    visit_python(
        #[inline(always)]
        |py, holds_gil| {
            let passed = &mut PassedTensors::new(true);
            let result = match runtime().is_py_func(callee.callable(py)) {
                true => {
                    let output: Value = call_erased(function, (args, None::<()>))?;
                    PySink::new(py, None).leaf(&output)?
                }
                false => callee.call_directly(py, passed, args, None::<()>)?,
            };
            Frame::for_result(
                py,
                None,
                #[inline(always)]
                |frame| {
                    let view = frame
                        .read_quickly(&result)
                        .map_err(|mismatch| callee.blame(py, mismatch))?;
                    // `read` may be slow, or wait for a thread that needs the GIL.
                    if holds_gil { read(view) } else { without_gil(py, || read(view)) }
                },
            )
        },
    )
}

impl PythonCallee {
    #[inline(always)]
    fn call_directly<'py>(
        &self,
        py: Python<'py>,
        passed: &mut PassedTensors,
        args: impl IntoArgs,
        keywords: Option<impl IntoValue>,
    ) -> Result<Obj<'py>> {
        let (callable, class) = (self.callable(py), self.tensor_class(py));
        check_before_calling(callable)?;
        let sink = PySink::new(py, class).for_callback(passed);
        let keywords = keywords.map(|keywords| split(&keywords.into_value(sink)?)).transpose()?;
        let count = args.argument_count() + keywords.as_ref().map_or(0, |it| it.names.len());
        let outcome = call_python(
            callable,
            class,
            passed,
            count,
            #[inline(always)]
            |list, sink| {
                args.convert_each(
                    sink,
                    #[inline(always)]
                    |argument| list.push(argument),
                )?;
                let Some(Keywords { names, values }) = keywords.filter(|it| !it.names.is_empty())
                else {
                    return Ok(None);
                };
                for value in &values {
                    list.push(sink.leaf(value)?);
                }
                name_tuple(py, names.iter().map(|name| &**name)).map(Some)
            },
        );
        let result = outcome.inspect_err(Error::log_if_requested)?;
        passed.finish(py, || name_of(callable))?;
        Ok(result)
    }

    #[inline(always)]
    fn read<R: for<'a> FromValue<'a>>(&self, result: &Obj<'_>) -> Read<R> {
        let ready = match R::RESULT_FORM {
            ResultForm::Nothing => self.ignore(result).map(|()| Some(Value::NONE))?,
            ResultForm::Tensor => fast_path::import(result)?.map(Value::from),
            ResultForm::Value | ResultForm::Plain | ResultForm::Unconverted => None,
        };
        if let Some(Ok(ready)) = ready.map(R::take) {
            return Ok(ready);
        }
        let py = result.py();
        Frame::for_result(py, self.tensor_class(py), |frame| frame.read(result))
    }
}

fn split(keywords: &Obj<'_>) -> Result<Keywords> {
    Frame::for_result(keywords.py(), None, |frame| frame.read(keywords))
        .map_err(|mismatch| mismatch.about(Keywords::SUBJECT))
}
