//! Numbers and nested sequences as tensors, for [`Converted`](crate::Converted).
//!
//! `np.asarray` could read these, but it drops the masks of arrays within a list, and turns
//! `[2**53 + 1, 0.0]` into floats, which an integer parameter would take for exact.

use std::fmt::Display;

use super::number::any_number;
use super::{Equivalent, FromValue, Mismatch, Read, Source};
use crate::element::{Bool, Complex, Numeric};
use crate::error::memory;
use crate::tensor::{MAX_RANK, Number, for_each_number};
use crate::{Error, Result, Tensor, TensorRef, check_interrupt};

/// What `source` holds, as a tensor of the dtype that suits it. That is a copy if it must be.
#[inline]
pub fn array_like<'a>(source: &impl Source<'a>, expected: &dyn Display) -> Read<&'a TensorRef> {
    source.tensor_to_convert()?.map_or_else(|| gather(source, expected), Ok)
}

#[inline(never)]
fn gather<'a>(source: &impl Source<'a>, expected: &dyn Display) -> Read<&'a TensorRef> {
    let tensor = match Part::of_sequence_or_number(source, expected)? {
        Part::Number(number) => tensor_of(&[number], &[])?,
        Part::Numbers { numbers, shape } => tensor_of(&numbers, &shape)?,
        Part::Tensor(tensor) => tensor,
    };
    Ok(source.keep_tensor(tensor))
}

/// An argument, or any of its elements.
enum Part {
    Number(Number),
    /// Their dtype is still open.
    Numbers {
        numbers: Vec<Number>,
        shape: Vec<usize>,
    },
    Tensor(Tensor),
}

impl<'a> FromValue<'a> for Part {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        if let Some(float) = source.quick_float() {
            return Ok(Self::Number(Number::Float(float)));
        }
        if let Some(int) = source.quick_int() {
            return Ok(Self::Number(Number::Int(int.into())));
        }
        Self::of_any(source)
    }
}

impl Part {
    fn of_any<'a>(source: &impl Source<'a>) -> Read<Self> {
        // Within a list, bytes are far likelier to be text than a row of numbers.
        if source.bytes()?.is_some() {
            return Err(source.mismatch("a number"));
        }
        match source.tensor_to_convert()? {
            Some(tensor) if tensor.device().is_host() => Ok(Self::Tensor(tensor.share()?)),
            Some(tensor) => Err(Mismatch::wrong_type("on the CPU", tensor)),
            None => Self::of_sequence_or_number(source, &"a number"),
        }
    }

    fn of_sequence_or_number<'a>(source: &impl Source<'a>, expected: &dyn Display) -> Read<Self> {
        let Some(length) = source.length()? else {
            return match any_number(source, expected) {
                Err(refusal) if !refusal.is_passed_on() => {
                    source.equivalent(Equivalent::LIST)?.ok_or(refusal)
                }
                number => number.map(Self::Number),
            };
        };
        let mut rows = Rows { length, ..Rows::default() };
        for index in 0..length {
            memory::pace(index)?;
            let pushed = source.element(index).and_then(|row| rows.push(index, row));
            pushed.map_err(|mismatch| mismatch.at(index.into()))?;
        }
        rows.finish()
    }

    #[inline]
    fn shape(&self) -> &[usize] {
        match self {
            Self::Number(_) => &[],
            Self::Numbers { shape, .. } => shape,
            Self::Tensor(tensor) => tensor.shape(),
        }
    }
}

/// The elements of one sequence, so far.
#[derive(Default)]
struct Rows {
    length: usize,
    /// That of each row.
    shape: Vec<usize>,
    /// The rows, for as long as all are tensors of one dtype. A `Number` is many times as large as
    /// a tensor's element.
    tensors: Vec<Tensor>,
    numbers: Vec<Number>,
}

impl Rows {
    #[inline]
    fn push(&mut self, index: usize, row: Part) -> Read<()> {
        if index == 0 {
            self.shape = row.shape().to_vec();
        } else if !row.shape().iter().eq(&self.shape) {
            return Err(self.ragged(&row));
        }
        let is_like_all = |tensor: &Tensor| {
            self.tensors.len() == index
                && self.tensors.first().is_none_or(|first| first.dtype() == tensor.dtype())
        };
        match row {
            Part::Tensor(tensor) if is_like_all(&tensor) => {
                memory::push(&mut self.tensors, tensor)?
            }
            Part::Tensor(tensor) => append_elements(&tensor, self.numbers()?)?,
            Part::Numbers { numbers, .. } => self.numbers()?.extend(numbers),
            Part::Number(number) => self.numbers()?.push(number),
        }
        Ok(())
    }

    /// The rows so far as numbers, with room for all that follow.
    #[inline]
    fn numbers(&mut self) -> Read<&mut Vec<Number>> {
        if self.numbers.capacity() == 0 {
            let count =
                self.shape.iter().fold(self.length, |count, &size| count.saturating_mul(size));
            self.numbers = memory::with_capacity(count)?;
            for tensor in self.tensors.drain(..) {
                append_elements(&tensor, &mut self.numbers)?;
            }
        }
        Ok(&mut self.numbers)
    }

    #[cold]
    fn ragged(&self, row: &Part) -> Mismatch {
        let (own, first) = (row.shape(), &self.shape);
        let predicate = format!("has the shape {own:?}, but those before it have {first:?}");
        Mismatch::new("ValueError", predicate + "; a tensor cannot be ragged")
    }

    fn finish(self) -> Read<Part> {
        let Self { length, mut shape, tensors, numbers } = self;
        shape.insert(0, length);
        if shape.len() > MAX_RANK {
            return Err(Mismatch::new("ValueError", format!("has more than {MAX_RANK} axes")));
        }
        // `x = [x, x]`, repeated, takes exponential time.
        if shape.len() > 4 {
            check_interrupt()?;
        }
        if tensors.is_empty() {
            return Ok(Part::Numbers { numbers, shape });
        }
        let about_the_rows = |error: Error| match error.kind() {
            "ValueError" => {
                Mismatch::new("ValueError", format!("cannot be read: {}", error.message()))
            }
            _ => error.into(),
        };
        Tensor::stack(tensors, 0).map(Part::Tensor).map_err(about_the_rows)
    }
}

fn append_elements(tensor: &TensorRef, numbers: &mut Vec<Number>) -> Read<()> {
    let is_numeric = for_each_number(tensor, &mut |number| Ok(memory::push(numbers, number)?))?;
    is_numeric.then_some(()).ok_or_else(|| Mismatch::wrong_type("of a dtype that converts", tensor))
}

/// `numbers` in the dtype that NumPy would give them, unless only another keeps them exact.
fn tensor_of(numbers: &[Number], shape: &[usize]) -> Result<Tensor> {
    fn attempt<T: Numeric>(numbers: &[Number], shape: &[usize]) -> Option<Result<Tensor>> {
        let elements = memory::with_capacity::<T>(numbers.len()).map(|mut elements| {
            elements.extend(numbers.iter().map_while(|&number| T::narrow(number)));
            (elements.len() == numbers.len()).then_some(elements)
        });
        Some(elements.transpose()?.and_then(|elements| Tensor::from_vec(elements, shape)))
    }
    let (mut has_int, mut has_float, mut has_long_int) = (false, numbers.is_empty(), false);
    for number in numbers {
        match number {
            Number::Bool(_) => {}
            Number::Int(int) if int.unsigned_abs() >> f64::MANTISSA_DIGITS != 0 => {
                has_long_int = true
            }
            Number::Int(_) => has_int = true,
            Number::Float(_) | Number::Complex(_) => has_float = true,
        }
    }
    let candidates: &[fn(&_, &_) -> _] = if has_long_int || (has_int && !has_float) {
        &[attempt::<i64>, attempt::<u64>, attempt::<f64>]
    } else if has_float {
        &[attempt::<f64>]
    } else {
        &[attempt::<Bool>]
    };
    let real = candidates.iter().find_map(|attempt| attempt(numbers, shape));
    real.or_else(|| attempt::<Complex<f64>>(numbers, shape)).expect("complex128 holds any number")
}
