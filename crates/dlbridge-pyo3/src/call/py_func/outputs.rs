//! Checks a function's results against its declared outputs.

use std::fmt::{self, Display};

use dlbridge_abi::dlpack::type_code;
use dlbridge_core::element::Complex;
use dlbridge_core::for_python::{MAX_RANK, Number, Read, Role, Unpacked, memory};
use dlbridge_core::{
    Array, DataType, Error, FromValue, IntoValue, Mismatch, Result, Sink, Source, Status, Tensor,
    Value,
};
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyList, PyTuple};

use super::text::Text;
use crate::Obj;
use crate::convert::{Frame, Lineage, Route, type_name};
use crate::cpython::{OrError, class_of, item, optional_attribute};
use crate::error::is_ordinary;
use crate::tensor::fast_path;

/// What a `dlbridge.Spec` declares.
pub(super) enum Output {
    Tensor { dtype: DataType, shape: Option<Vec<Option<usize>>> },
    Text(Text),
}

impl<'a> FromValue<'a> for Output {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let (dtype, shape): (Value, Option<_>) = FromValue::from_value(source)?;
        Ok(match dtype.unpack() {
            Unpacked::Str(name) => {
                Self::Text(Text { is_bytes: name == b"bytes", shape: shape.unwrap_or_default() })
            }
            _ => Self::Tensor { dtype: dtype.get()?, shape },
        })
    }
}

impl IntoValue for &Output {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output> {
        match self {
            // Earlier releases can read the pickle of one string in this form only.
            Output::Text(text) if text.shape.is_empty() => sink.str(text.name()),
            Output::Text(text) => (text.name(), memory::copy(&text.shape)?).into_value(sink),
            Output::Tensor { dtype, shape } => {
                (*dtype, shape.as_deref().map(memory::copy).transpose()?).into_value(sink)
            }
        }
    }
}

impl Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Tensor { dtype, shape: None } => write!(f, "a tensor of {dtype}"),
            Self::Tensor { dtype, shape: Some(shape) } => write_shaped(f, dtype, shape),
        }
    }
}

/// Writes something like `float32[None, 3]`.
pub(super) fn write_shaped(
    f: &mut fmt::Formatter<'_>,
    element: impl Display,
    shape: &[Option<usize>],
) -> fmt::Result {
    write!(f, "{element}[")?;
    for (axis, size) in shape.iter().enumerate() {
        let size: &dyn Display = size.as_ref().map_or(&"None", |size| size);
        write!(f, "{}{size}", if axis == 0 { "" } else { ", " })?;
    }
    f.write_str("]")
}

pub(super) fn sequence_length(object: &Obj<'_>) -> Option<usize> {
    object
        .cast::<PyList>()
        .map(|list| list.len())
        .or_else(|_| object.cast::<PyTuple>().map(|tuple| tuple.len()))
        .ok()
}

/// The checked outputs: `None` for none, the value for one, and an array for more.
pub(super) fn check(token: &str, outputs: &[Output], result: &Obj<'_>) -> Result<Value> {
    let py = result.py();
    // A native function returns several results as a `dlbridge.Array`, which counts as a tuple.
    let is_sequence = |value: &Value| {
        matches!(value.unpack(), Unpacked::Array(_) | Unpacked::List(_) | Unpacked::Shape(_))
    };
    let unpacked = (crate::wrapper::value_of(result).is_some_and(is_sequence))
        .then(|| py.get_type::<PyTuple>().call1((result,)).or_error(py))
        .transpose()?;
    let result = unpacked.as_ref().unwrap_or(result);

    let is_one_column = matches!(outputs, [Output::Text(text)] if text.is_whole_of(result)?);
    let length = sequence_length(result).filter(|_| !is_one_column);
    let count = length.unwrap_or(usize::from(!result.is_none()));
    if count != outputs.len() {
        let (declared, s) = (outputs.len(), if outputs.len() == 1 { "" } else { "s" });
        let fault = if count < declared {
            format!("output {count} is missing")
        } else {
            format!("output {declared} is not declared")
        };
        return Err(Error::value_error(format!(
            "{token}: declared {declared} output{s} but got {count}; {fault}"
        )));
    }
    Frame::for_result(py, None, |frame| {
        let convert = |(index, output): (usize, &Output)| {
            let object = length.map_or_else(|| Some(result.clone()), |_| item(result, index));
            let object = object.ok_or_else(|| Error::value_error("the list of results shrank"))?;
            output
                .convert(&object, frame)
                .map_err(|mismatch| output_error(py, mismatch, token, index))
        };
        match outputs {
            [] => Ok(Value::NONE),
            [only] => convert((0, only)),
            _ => Ok(Array::with_role(Role::TUPLE, outputs.iter().enumerate().map(convert))?.into()),
        }
    })
}

#[cold]
fn output_error(py: Python<'_>, mismatch: Mismatch, token: &str, index: usize) -> Error {
    let subject = format!("{token}: output {index}");
    let is_passed_on = mismatch.is_passed_on();
    let error = mismatch.about(&subject);
    let is_worded = error.status() == Status::InvalidArgument && !is_passed_on;
    if is_worded || !is_ordinary(py, &error) || error.status() == Status::ResourceExhausted {
        return error;
    }
    Error::value_error(format!("{subject} cannot be converted: {}", memory::brief(&error)))
        .with_cause(error)
}

impl Output {
    fn convert<'a>(&self, object: &Obj<'_>, frame: &'a Frame<'a>) -> Read<Value> {
        let got = || type_name(&class_of(object));
        let (dtype, shape) = match self {
            Self::Text(text) => return text.convert(object, frame),
            Self::Tensor { dtype, shape } => (*dtype, shape),
        };
        let by_route = || match Route::of(object)? {
            Route::Tensor(_) | Route::Buffer | Route::Wrapper | Route::Moved => frame.read(object),
            _ => self.literal(object, dtype, frame),
        };
        let tensor = fast_path::import(object)?.map_or_else(by_route, Ok)?;
        if tensor.dtype() != dtype {
            return Err(Mismatch::wrong_type(
                self,
                format_args!("{} {}; arrays are never cast", got(), *tensor),
            ));
        }
        let fits = |shape: &Vec<Option<usize>>| {
            shape.len() == tensor.rank()
                && shape
                    .iter()
                    .zip(tensor.shape())
                    .all(|(want, &size)| want.is_none_or(|want| want == size))
        };
        if shape.as_ref().is_none_or(fits) {
            Ok(tensor.into())
        } else {
            Err(Mismatch::wrong_value(self, format_args!("{} {}", got(), *tensor)))
        }
    }

    /// A tensor of a number, or of nested lists of numbers.
    fn literal<'a>(&self, object: &Obj<'_>, dtype: DataType, frame: &'a Frame<'a>) -> Read<Tensor> {
        let firsts = std::iter::successors(Some(object.clone()), |outer| item(outer, 0));
        let shape: Vec<_> =
            firsts.map_while(|level| sequence_length(&level)).take(MAX_RANK + 1).collect();
        if shape.len() > MAX_RANK {
            return Err(Mismatch::wrong_value(
                self,
                format_args!("lists nested deeper than {MAX_RANK}"),
            ));
        }
        let mut numbers = Vec::new();
        self.flatten(object, &shape, frame, &mut numbers)?;
        Tensor::from_numbers(dtype, &shape, &numbers)?.map_err(|unfit| {
            let number = match numbers[unfit] {
                Number::Bool(value) => value.to_string(),
                Number::Int(value) => value.to_string(),
                Number::Float(value) => format!("{value:?}"),
                Number::Complex(value) => value.to_string(),
            };
            Mismatch::wrong_value(self, format_args!("{number}, which {dtype} cannot hold"))
        })
    }

    fn flatten<'a>(
        &self,
        object: &Obj<'_>,
        shape: &[usize],
        frame: &'a Frame<'a>,
        numbers: &mut Vec<Number>,
    ) -> Read<()> {
        let ragged = || Mismatch::wrong_value(self, "lists of uneven length");
        let Some((&length, inner)) = shape.split_first() else {
            let got = || {
                if sequence_length(object).is_some() {
                    ragged()
                } else {
                    Mismatch::wrong_type(self, type_name(&class_of(object)))
                }
            };
            return Ok(memory::push(numbers, self.number(object, frame)?.ok_or_else(got)?)?);
        };
        if sequence_length(object) != Some(length) {
            return Err(ragged());
        }
        (0..length).try_for_each(|index| {
            self.flatten(&item(object, index).ok_or_else(ragged)?, inner, frame, numbers)
        })
    }

    fn number<'a>(&self, object: &Obj<'_>, frame: &'a Frame<'a>) -> Read<Option<Number>> {
        if !matches!(Route::of(object)?, Route::Leaf(_) | Route::Opaque) {
            return Ok(None);
        }
        let value: Value = frame.read(object)?;
        Ok(match value.unpack() {
            Unpacked::Bool(value) => Some(Number::Bool(value)),
            Unpacked::Int(_) | Unpacked::BigInt(_) => Some(Number::Int(value.get()?)),
            Unpacked::Float(value) => Some(Number::Float(value)),
            Unpacked::Opaque(_) if self.takes_as_complex(object)? => {
                let complex =
                    object.py().get_type::<PyComplex>().call1((object,)).or_error(object.py())?;
                let complex = complex.cast_into::<PyComplex>().or_error(object.py())?;
                Some(Number::Complex(Complex::new(complex.real(), complex.imag())))
            }
            _ => None,
        })
    }

    /// Real things such as a `Decimal` have `__complex__` too, so that method counts only where a
    /// complex number is declared.
    fn takes_as_complex(&self, object: &Obj<'_>) -> Result<bool> {
        let is_declared =
            matches!(self, Self::Tensor { dtype, .. } if dtype.code() == type_code::COMPLEX);
        Ok(object.is_instance_of::<PyComplex>()
            || (is_declared && optional_attribute(object, "__complex__")?.is_some())
            || Lineage::of(&class_of(object)).implements("numbers", "Complex")?)
    }
}
