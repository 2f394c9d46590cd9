//! The two passes of the autograd Function through which a [`Shortcut`] goes for a gradient.
//!
//! They do the common case of `for_torch/gradients.py`, keep the same record on the context, and
//! leave any other case to that code.

use dlbridge_core::{Error, Result};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyList, PyTuple, PyType};

use super::shortcut::{Attributes, Few, Shortcut, signed};
use crate::Obj;
use crate::cpython::{
    Arguments, CallArgs, OrError, call, new_dict, new_method, new_static_method, new_tuple,
};
use crate::error::Exception;
use crate::tensor::frameworks::torch::Eager;

/// The package's functions of the same names.
#[derive(FromPyObject)]
struct InPython {
    apply: Py<PyAny>,
    forward: Py<PyAny>,
    backward: Py<PyAny>,
    checked: Py<PyAny>,
}

static IN_PYTHON: PyOnceLock<InPython> = PyOnceLock::new();

/// Lets shortcuts take torch's tensors, and gives the Function class `function` native passes.
#[pyfunction]
pub(super) fn op_start_torch(
    function: &Bound<'_, PyType>,
    in_python: &Obj<'_>,
) -> Result<(), Exception> {
    let (py, in_python) = (function.py(), in_python.extract()?);
    IN_PYTHON.get_or_init(py, || in_python);
    let node = function.getattr("_backward_cls")?.cast_into::<PyType>().or_error(py)?;
    function.setattr("forward", new_static_method(function, [c"forward", c""], forward)?)?;
    node.setattr("apply", new_method(&node, [c"apply", c""], backward)?)?;
    Ok(Eager::get(py).map(drop)?)
}

fn in_python(py: Python<'_>) -> Result<&'static InPython> {
    IN_PYTHON.get(py).ok_or_else(|| Error::runtime_error("torch's side of ops has not started"))
}

/// Calls `op` under autograd.
pub(super) fn differentiate<'a>(
    op: &Obj<'a>,
    inputs: &[Obj<'a>],
    attributes: Attributes<'_, 'a>,
) -> Result<Obj<'a>> {
    let py = op.py();
    // The backward pass reads the attributes later, and the caller may have passed its own dict.
    let attributes = attributes.map_or_else(|| new_dict(py), |it| it.copy().or_error(py))?;
    let this = new_tuple(py, &[op.clone(), attributes.into_any()])?;
    call_after(in_python(py)?.apply.bind(py), &this, inputs)
}

fn call_after<'a>(callable: &Obj<'a>, first: &Obj<'a>, rest: &[Obj<'a>]) -> Result<Obj<'a>> {
    CallArgs::with(1 + rest.len(), |arguments| {
        [first].into_iter().chain(rest).for_each(|it| arguments.push(it.clone()));
        arguments.pass_to(callable, None)
    })
}

fn items<'a, 'py, const N: usize>(tuple: &'a Obj<'py>) -> Result<&'a [Obj<'py>; N]> {
    let items = tuple.cast::<PyTuple>().ok().and_then(|it| it.as_slice().try_into().ok());
    items.ok_or_else(|| Error::type_error(format!("expected a tuple of {N}")))
}

/// Whether `backward` gets the inputs, and whether it gets the output.
fn saves(op: &Obj<'_>) -> Result<(bool, bool)> {
    let py = op.py();
    let flag = |name| op.getattr(name).and_then(|flag| flag.is_truthy()).or_error(py);
    Ok((flag(intern!(py, "saves_inputs"))?, flag(intern!(py, "saves_output"))?))
}

/// The dtype and the shape.
fn kind_of<'py>(tensor: &Obj<'py>) -> Result<[Obj<'py>; 2]> {
    let py = tensor.py();
    let [dtype, shape] = [intern!(py, "dtype"), intern!(py, "shape")];
    Ok([tensor.getattr(dtype).or_error(py)?, tensor.getattr(shape).or_error(py)?])
}

/// Takes `(context, (op, attributes), *inputs)`.
fn forward<'a>(_: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    let py = arguments.py;
    let leave_to_python = || arguments.pass_to(in_python(py)?.forward.bind(py));
    let [context, this, inputs @ ..] = arguments.values() else { return leave_to_python() };
    let [op, attributes] = items(this)?;
    let shortcut = op.getattr(intern!(py, "shortcut")).or_error(py)?;
    let shortcut = shortcut.cast_exact::<Shortcut>().or_error(py)?.get();
    let Some(result) = shortcut.call(inputs, attributes.cast::<PyDict>().ok())? else {
        return leave_to_python();
    };

    let outputs = result.cast_exact::<PyTuple>().ok().map(|outputs| outputs.as_slice());
    let mut kinds = Few::new();
    for input in inputs {
        kinds.push(new_tuple(py, &kind_of(input)?)?.into_any());
    }
    let is_single = PyBool::new(py, outputs.is_none()).to_owned().into_any();
    let record = [op.clone(), attributes.clone(), is_single, new_tuple(py, &kinds)?.into_any()];
    context.setattr(intern!(py, "call"), new_tuple(py, &record)?).or_error(py)?;

    let (saves_inputs, saves_output) = saves(op)?;
    if saves_inputs || saves_output {
        let inputs = inputs.iter().filter(|_| saves_inputs);
        let outputs = outputs.unwrap_or(std::slice::from_ref(&result)).iter();
        let saved: Few<_> = inputs.chain(outputs.filter(|_| saves_output)).collect();
        call(&context.getattr(intern!(py, "save_for_backward")).or_error(py)?, &saved)?;
    }
    Ok(result)
}

/// Takes the gradient of each output.
fn backward<'a>(context: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    let py = arguments.py;
    let (in_python, none) = (in_python(py)?, py.None().into_bound(py));
    let leave_to_python = || call_after(in_python.backward.bind(py), context, arguments.values());
    let torch = Eager::loaded(py).filter(|torch| torch.is_unobserved());
    let ([grad], Some(torch)) = (arguments.values(), torch) else { return leave_to_python() };
    let record = context.getattr(intern!(py, "call")).or_error(py)?;
    let [op, attributes, _, kinds] = items(&record)?;

    let (mut inputs, mut output) = (none.clone(), none.clone());
    let (saves_inputs, saves_output) = saves(op)?;
    if saves_inputs || saves_output {
        // A failure cannot be left to Python: unpacking runs hooks, and a checkpoint that has
        // refused its recomputed tensors hands them out when it is asked again.
        let sign = |exception: &Obj<'a>| op.call_method1("sign_saved", (exception,));
        let saved = context.getattr(intern!(py, "saved_tensors")).or_error(py);
        let saved = saved.map_err(|error| signed(py, error, sign))?;
        let mut saved = saved.cast::<PyTuple>().or_error(py)?.as_slice();
        if saves_output && let [rest @ .., last] = saved {
            (saved, output) = (rest, last.clone());
        }
        if saves_inputs {
            inputs = new_tuple(py, saved)?.into_any();
        }
    }

    let plain = op.getattr(intern!(py, "plain_backward")).or_error(py)?;
    let result = if plain.is_none() || attributes.is_truthy().or_error(py)? {
        let method = op.getattr(intern!(py, "call_backward")).or_error(py)?;
        call(&method, &[&inputs, &output, grad, attributes])?
    } else {
        let sign = |exception: &Obj<'a>| op.call_method1("sign_backward", (exception,));
        call(&plain, &[&inputs, &output, grad]).map_err(|error| signed(py, error, sign))?
    };

    // The Function's first argument has no gradient.
    let mut gradients = Few::from_iter([none]);
    gradients.extend(elements_of(&result));
    if !are_right(torch, &gradients[1..], &elements_of(kinds))? {
        gradients.truncate(1);
        gradients.extend(elements_of(&call(in_python.checked.bind(py), &[op, &result, kinds])?));
    }
    Ok(new_tuple(py, &gradients)?.into_any())
}

/// The elements of a tuple or a list, and anything else as itself.
fn elements_of<'py>(object: &Obj<'py>) -> Few<Obj<'py>> {
    match (object.cast_exact::<PyTuple>(), object.cast_exact::<PyList>()) {
        (Ok(tuple), _) => tuple.iter().collect(),
        (_, Ok(list)) => list.iter().collect(),
        _ => Few::from_iter([object.clone()]),
    }
}

/// Whether there is one gradient per input, and each has that input's very dtype and shape.
fn are_right(torch: &Eager, gradients: &[Obj<'_>], kinds: &[Obj<'_>]) -> Result<bool> {
    for (gradient, kind) in gradients.iter().zip(kinds) {
        // A lone None may be a forgotten `return`.
        if gradient.is_none() && kinds.len() > 1 {
            continue;
        }
        if !torch.is_ordinary(gradient) {
            return Ok(false);
        }
        let ([dtype, shape], wanted) = (kind_of(gradient)?, items::<2>(kind)?);
        if !dtype.is(&wanted[0]) || !shape.eq(&wanted[1]).or_error(shape.py())? {
            return Ok(false);
        }
    }
    Ok(gradients.len() == kinds.len())
}
