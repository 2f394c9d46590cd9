//! The first axis of a `dlbridge.Tensor` as a sequence, and its elements as Python's numbers.

use dlbridge_core::for_python::{Number, memory};
use dlbridge_core::{Error, Result, Tensor};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyRange, PySlice};

use super::tensor::tensor_of;
use super::{Definition, into_python};
use crate::Obj;
use crate::convert::type_name;
use crate::cpython::{OrError, call_method, class_of, new_list, optional_attribute};
use crate::error::is_builtin;
use crate::tensor::as_native;
use crate::tensor::frameworks::numpy;

pub(super) fn define(class: &Definition<'_>, py: Python<'_>) -> Result<()> {
    class.method(c"__len__", c"", |this, _| into_python(this.py(), length(tensor_of(this)?)?))?;
    class.method(c"__getitem__", c"", |this, arguments| {
        let ([index], tensor) = (arguments.exactly()?, tensor_of(this)?);
        let part = match index.cast::<PySlice>() {
            Ok(slice) => sliced(tensor, slice),
            Err(_) => tensor.select(0, position(tensor, index)?),
        };
        as_native(this.py(), &part?)
    })?;
    class.method(c"__iter__", c"", |this, _| {
        let (py, length) = (this.py(), length(tensor_of(this)?)?);
        let iterate = || {
            let arguments = (this.getattr("__getitem__")?, PyRange::new(py, 0, length as isize)?);
            py.import("builtins")?.call_method1("map", arguments)
        };
        iterate().or_error(py)
    })?;
    // Tensors are compared by identity, so a search through the items would never find a number.
    class.set("__contains__", py.None())?;
    class.method(
        c"tolist",
        c"tolist($self, /)\n--\n\nThe elements as nested lists of numbers, or one number if there is no axis.",
        |this, arguments| {
            let ([], tensor) = (arguments.exactly()?, tensor_of(this)?);
            to_list(this.py(), tensor, "tolist")
        },
    )?;
    class.method(
        c"item",
        c"item($self, /)\n--\n\nThe only element, as a number.",
        |this, arguments| {
            let ([], tensor) = (arguments.exactly()?, tensor_of(this)?);
            if tensor.len() != 1 {
                let message = format!("item(): the tensor must have one element, got {}", **tensor);
                return Err(Error::value_error(message));
            }
            to_list(this.py(), &tensor.reshape([])?, "item")
        },
    )
}

fn length(tensor: &Tensor) -> Result<usize> {
    let no_axis = || format!("a 0-d tensor ({}) has no length and no items; use item()", **tensor);
    tensor.shape().first().copied().ok_or_else(|| Error::type_error(no_axis()))
}

/// The position that `index` means, which counts from the end if it is negative.
fn position(tensor: &Tensor, index: &Obj<'_>) -> Result<usize> {
    let py = index.py();
    // To the frameworks a boolean is a mask, and not 0 or 1.
    if index.is_instance_of::<PyBool>() || optional_attribute(index, "__index__")?.is_none() {
        return Err(Error::type_error(format!(
            "a dlbridge.Tensor takes one int or slice, for its first axis, got {}; \
             give it to a framework for other indexing",
            type_name(&class_of(index))
        )));
    }
    let out_of_range = |what: &str| {
        Error::new("IndexError", format!("{what} is out of range for axis 0 of {}", **tensor))
    };
    match index.extract::<isize>().or_error(py) {
        Ok(index @ 0..) => Ok(index as usize),
        Ok(index) => {
            let size = tensor.shape().first().copied().unwrap_or(0);
            size.checked_add_signed(index).ok_or_else(|| out_of_range(&format!("index {index}")))
        }
        Err(error) if is_builtin::<PyOverflowError>(py, &error, "OverflowError") => {
            Err(out_of_range("the index"))
        }
        Err(error) => Err(error),
    }
}

fn sliced(tensor: &Tensor, slice: &Bound<'_, PySlice>) -> Result<Tensor> {
    // Without an axis, `narrow` gives the error.
    let size = tensor.shape().first().copied().unwrap_or(0);
    let range = slice.indices(size as isize).or_error(slice.py())?;
    let Some(steps) = range.slicelength.checked_sub(1) else { return tensor.narrow(0, ..0) };
    let [first, last] =
        [range.start, range.start + steps as isize * range.step].map(|at| at as usize);
    tensor.narrow(0, first.min(last)..=first.max(last))?.step(0, range.step)
}

fn to_list<'py>(py: Python<'py>, tensor: &Tensor, method: &str) -> Result<Obj<'py>> {
    if !tensor.device().is_host() {
        let message = format!("{method}(): the tensor ({}) is not on the host", **tensor);
        return Err(Error::new("BufferError", message + "; give it to a framework first"));
    }
    let mut numbers = memory::with_capacity(tensor.len())?;
    let is_numeric = Number::for_each(tensor, |number| {
        pace(py, numbers.len())?;
        numbers.push(match number {
            Number::Bool(value) => into_python(py, value)?,
            Number::Int(value) => into_python(py, value)?,
            Number::Float(value) => into_python(py, value)?,
            Number::Complex(value) => PyComplex::from_doubles(py, value.re, value.im).into_any(),
        });
        Ok(())
    })?;
    if !is_numeric {
        // Rust has only the bits of the narrow dtypes. `ml_dtypes` knows their values.
        return call_method(&numpy::as_array(py, tensor, None, None)?, "tolist");
    }
    nest(py, tensor.shape(), &mut numbers.into_iter())
}

fn nest<'py>(
    py: Python<'py>,
    shape: &[usize],
    numbers: &mut std::vec::IntoIter<Obj<'py>>,
) -> Result<Obj<'py>> {
    let Some((&size, inner)) = shape.split_first() else {
        return Ok(numbers.next().expect("there is a number for each element"));
    };
    let item = |index| pace(py, index).and_then(|()| nest(py, inner, numbers));
    new_list(py, memory::collect((0..size).map(item))?)
}

/// Lets a long loop end in a `MemoryError` or with Ctrl-C.
fn pace(py: Python<'_>, index: usize) -> Result<()> {
    if index % 4096 == 4095 {
        py.check_signals().or_error(py)?;
    }
    memory::pace(index)
}
