//! An eager call of an op, for the common case that needs no Python.
//!
//! It allocates the outputs and calls the function as its user would have. Anything unusual, and any
//! wrong input, is left to the op's Python code before the function has run.

use std::sync::Arc;

use dlbridge_core::for_python::shapes::{ShapeRule, Spec};
use dlbridge_core::{Error, Result, TensorRef};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyString, PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;

use super::autograd::differentiate;
use super::rule::Rule;
use crate::Obj;
use crate::convert::Frame;
use crate::cpython::interception::{Interceptor, intercept_calls};
use crate::cpython::{CallArgs, OrError, exact_int, new_tuple};
use crate::error::{Exception, Fallback, to_exception};
use crate::tensor::{EagerFramework, fits_an_op};

pub(super) type Few<T> = SmallVec<[T; 6]>;
pub(super) type Attributes<'a, 'py> = Option<&'a Bound<'py, PyDict>>;

/// Calls a function whose outputs follow from a rule, on ordinary tensors of NumPy or torch.
#[pyclass(frozen, module = "dlbridge._native")]
pub(super) struct Shortcut {
    rule: Arc<ShapeRule>,
    function: Py<PyAny>,
}

enum Outcome<'py> {
    Result(Obj<'py>),
    /// Nothing has run, only because a gradient is wanted.
    Tracked,
    Declined,
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(rule: &Rule, function: Py<PyAny>) -> Self {
        Self { rule: rule.0.clone(), function }
    }

    /// The op's result, or NotImplemented. The caller has dealt with whatever should see the op.
    fn run<'py>(
        &self,
        inputs: Vec<Obj<'py>>,
        attributes: &Bound<'py, PyDict>,
    ) -> Result<Obj<'py>, Exception> {
        let (py, result) = (attributes.py(), self.call(&inputs, Some(attributes))?);
        Ok(result.unwrap_or_else(|| py.NotImplemented().into_bound(py)))
    }

    /// Makes a call of an instance of this class try the instance's `shortcut` first.
    #[staticmethod]
    fn install(op_class: &Bound<'_, PyType>) -> Result<(), Exception> {
        Ok(intercept_calls::<Self>(op_class)?)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)
    }
}

impl Shortcut {
    /// Like [`Shortcut::run`], with `None` for NotImplemented.
    pub(super) fn call<'py>(
        &self,
        inputs: &[Obj<'py>],
        attributes: Attributes<'_, 'py>,
    ) -> Result<Option<Obj<'py>>> {
        let Some(framework) = inputs.first().and_then(EagerFramework::of) else { return Ok(None) };
        let Outcome::Result(result) = self.attempt(framework, inputs, attributes)? else {
            return Ok(None);
        };
        Ok(Some(result))
    }

    /// There must be an input.
    fn attempt<'py>(
        &self,
        framework: EagerFramework,
        inputs: &[Obj<'py>],
        attributes: Attributes<'_, 'py>,
    ) -> Result<Outcome<'py>> {
        Frame::with(inputs[0].py(), |frame| {
            let (mut tensors, mut is_tracked) = (Few::new(), false);
            for input in inputs {
                let Some((tensor, wants_gradient)) = framework.borrow(frame.keep(input), frame)
                else {
                    return Ok(Outcome::Declined);
                };
                is_tracked |= wants_gradient;
                tensors.push(tensor);
            }
            if is_tracked && self.rule.mutated().next().is_none() {
                return Ok(Outcome::Tracked);
            }
            if is_tracked || !tensors.iter().all(|tensor| fits_an_op(tensor)) {
                return Ok(Outcome::Declined);
            }
            let result = self.call_function(framework, inputs, &tensors, attributes)?;
            Ok(result.map_or(Outcome::Declined, Outcome::Result))
        })
    }

    #[inline(always)]
    fn call_function<'py>(
        &self,
        framework: EagerFramework,
        inputs: &[Obj<'py>],
        tensors: &[&TensorRef],
        attributes: Attributes<'_, 'py>,
    ) -> Result<Option<Obj<'py>>> {
        let (py, mut outputs) = (inputs[0].py(), Few::new());
        let allocate = |output: Spec<'_>| framework.zeros(py, output).map(|it| outputs.push(it));
        // If an allocation has failed, Python's own attempt says why in the framework's words.
        if self.rule.for_each_output(tensors, allocate).unless_failed(py)?.is_none()
            || !self.rule.mutated().all(|at| framework.begin_mutation(&inputs[at], tensors[at]))
        {
            return Ok(None);
        }
        let (mut names, mut values) = (Few::new(), Few::new());
        for (name, value) in attributes.into_iter().flatten() {
            names.push(name);
            values.push(value);
        }
        let names = (!names.is_empty()).then(|| new_tuple(py, &names)).transpose()?;
        self.rule.reserving(tensors, || {
            CallArgs::with(inputs.len() + outputs.len() + values.len(), |arguments| {
                for group in [inputs, &outputs, &values] {
                    group.iter().for_each(|argument| arguments.push(argument.clone()));
                }
                arguments.pass_to(self.function.bind(py), names.as_ref())
            })
        })?;
        Ok(Some(match outputs.as_slice() {
            [] => py.None().into_bound(py),
            [output] => output.clone(),
            outputs => new_tuple(py, outputs)?.into_any(),
        }))
    }
}

impl Interceptor for Shortcut {
    #[inline]
    fn call<'a>(
        op: &'a Obj<'a>,
        inputs: &'a Bound<'a, PyTuple>,
        attributes: Attributes<'a, 'a>,
    ) -> Result<Option<Obj<'a>>> {
        let (py, inputs) = (op.py(), inputs.as_slice());
        let Some(framework) = inputs.first().and_then(EagerFramework::of) else {
            return Ok(None);
        };
        if !(framework.is_unobserved() && attributes.is_none_or(are_builtin_scalars)) {
            return Ok(None);
        }
        let shortcut = op.getattr(intern!(py, "shortcut")).or_error(py)?;
        let Ok(shortcut) = shortcut.cast_exact::<Self>() else { return Ok(None) };
        let result = match shortcut.get().attempt(framework, inputs, attributes) {
            Ok(Outcome::Result(result)) => Ok(Some(result)),
            Ok(Outcome::Tracked) => differentiate(op, inputs, attributes).map(Some),
            Ok(Outcome::Declined) => Ok(None),
            Err(error) => Err(error),
        };
        result.map_err(|error| signed(py, error, |it| op.call_method1("sign", (it, inputs))))
    }
}

/// Whether Python would pass these attributes on as they are.
fn are_builtin_scalars(attributes: &Bound<'_, PyDict>) -> bool {
    attributes.iter().all(|(_, value)| {
        value.is_exact_instance_of::<PyFloat>()
            || exact_int(&value).is_some()
            || value.is_exact_instance_of::<PyBool>()
            || value.is_exact_instance_of::<PyString>()
            || value.is_none()
    })
}

/// `error` with the note that `sign` adds to its exception.
#[cold]
pub(super) fn signed<'py>(
    py: Python<'py>,
    error: Error,
    sign: impl FnOnce(&Obj<'py>) -> PyResult<Obj<'py>>,
) -> Error {
    let Ok(exception) = to_exception(py, &error) else { return error };
    sign(&exception).or_error(py).ok_for_now(py);
    Err::<(), _>(PyErr::from_value(exception.into_any())).or_error(py).err().unwrap_or(error)
}
