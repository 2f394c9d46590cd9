//! Booleans, integers and floats.

use std::fmt::Display;

use super::{FromValue, Mismatch, Read, Sink, Source, into_value};
use crate::convert::{Hint, hint_kinds as kinds};
use crate::element::Bool;
use crate::function::ResultForm;
use crate::tensor::Number;
use crate::value::Unpacked;
use crate::{Function, Result, Value};

/// Any real number that `source` holds, a 0-d tensor on the host included.
#[cold]
fn real<'a>(source: &impl Source<'a>, expected: impl Display) -> Read<Real<'a>> {
    let number = match source.value_ref()?.unpack() {
        Unpacked::Bool(value) => Some(Number::Bool(value)),
        Unpacked::Int(value) => Some(Number::Int(value.into())),
        Unpacked::Float(value) => Some(Number::Float(value)),
        Unpacked::BigInt(words) => return Ok(Real::Big(words)),
        Unpacked::Tensor(_) | Unpacked::ForeignTensor(_) | Unpacked::LentTensor(_) => {
            source.tensor_ref()?.map(Number::of_scalar).transpose()?.flatten()
        }
        Unpacked::Opaque(_) => match Value::attribute(source.value_ref()?, "__index__")? {
            Some(method) => Some(Number::Int(method.get::<Function>()?.call(())?)),
            None => None,
        },
        _ => None,
    };
    match number {
        Some(Number::Bool(value)) => Ok(Real::Bool(value)),
        Some(Number::Int(value)) => Ok(Real::Int(value)),
        Some(Number::Float(value)) => Ok(Real::Float(value)),
        Some(Number::Complex(_)) | None => Err(source.mismatch(expected)),
    }
}

/// Like [`real`]. An integer that no dtype holds is rounded, to a float that no integer dtype holds.
pub(super) fn any_number<'a>(source: &impl Source<'a>, expected: impl Display) -> Read<Number> {
    if let Some(value) = source.quick_bool() {
        return Ok(Number::Bool(value));
    }
    Ok(match real(source, expected)? {
        Real::Bool(value) => Number::Bool(value),
        Real::Int(value) => Number::Int(value),
        Real::Float(value) => Number::Float(value),
        Real::Big(&[low, 0]) => Number::Int((low as u64).into()),
        Real::Big(words) => Number::Float(match big_to_float(words) {
            rounded if rounded.is_infinite() => return Err(overflow("f64")),
            rounded if rounded == i64::MIN as f64 => rounded.next_down(),
            rounded => rounded,
        }),
    })
}

enum Real<'a> {
    Bool(bool),
    Int(i128),
    Big(&'a [i64]),
    Float(f64),
}

fn overflow(range: impl Display) -> Mismatch {
    Mismatch::new("OverflowError", format_args!("is out of the range of {range}"))
}

#[cold]
fn wide_int<'a, T: TryFrom<i128> + TryFrom<u128>>(source: &impl Source<'a>) -> Read<Option<T>> {
    let join = |low: i64, high: i64| (i128::from(high) << 64) | i128::from(low as u64);
    Ok(match real(source, "an int")? {
        Real::Bool(value) => T::try_from(i128::from(value)).ok(),
        Real::Int(value) => T::try_from(value).ok(),
        Real::Big(&[low, high]) => T::try_from(join(low, high)).ok(),
        Real::Big(&[low, high, 0]) => T::try_from(join(low, high) as u128).ok(),
        Real::Big(_) => None,
        Real::Float(_) => return Err(source.mismatch("an int")),
    })
}

/// Users cannot name this type, so they can neither call nor override a method that takes it.
pub struct Unnameable;

/// `value` as a `T`, if `T` is a number that it fits. This never runs a user's code.
#[inline]
pub fn plain_int<'a, T: FromValue<'a>>(value: i64) -> Option<T> {
    T::from_plain_int(value, Unnameable)
}

/// Like [`plain_int`], for an element of a tensor.
#[inline]
pub(super) fn plain_number<'a, T: FromValue<'a>>(number: Number) -> Option<T> {
    match number {
        Number::Int(value) => plain_int(value.try_into().ok()?),
        Number::Float(value) => T::from_plain_float(value, Unnameable),
        Number::Bool(_) | Number::Complex(_) => None,
    }
}

macro_rules! integers {
    ($($type:ident)*) => {$(
        impl<'a> FromValue<'a> for $type {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

            #[inline]
            fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
                if let Some(Ok(value)) = source.quick_int().map(Self::try_from) {
                    return Ok(value);
                }
                let range = || format!("{} ({} to {})", stringify!($type), Self::MIN, Self::MAX);
                wide_int(source)?.ok_or_else(|| overflow(range()))
            }

            #[inline]
            fn from_plain_int(value: i64, _: Unnameable) -> Option<Self> {
                value.try_into().ok()
            }

            fn input_hint() -> Hint {
                kinds::INT.hint()
            }
        }

        into_value! {
            [] $type => kinds::INT.hint(), |value, sink| match i64::try_from(value) {
                Ok(small) => sink.owned(small.into()),
                Err(_) => write_wide(value as u128, value < 1, sink),
            };
            [] &$type => kinds::INT.hint(), |value, sink| (*value).into_value(sink);
        }
    )*};
}

integers!(i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize);

/// An integer that does not fit an `i64`, given in two's complement.
#[cold]
#[inline(never)]
fn write_wide<'a, S: Sink<'a>>(wide: u128, is_negative: bool, sink: S) -> Result<S::Output> {
    sink.owned(Value::integer(&[wide as i64, (wide >> 64) as i64, -i64::from(is_negative)]))
}

/// The nearest float to a big integer, or an infinity.
pub(crate) fn big_to_float(words: &[i64]) -> f64 {
    let (low, &[middle, top]) = words.split_last_chunk().unwrap_or((&[], &[0, 0]));
    // The top two words hold at least 63 significant bits, more than a float keeps. Setting their
    // lowest bit if any lower word is not zero therefore makes the rounding come out right.
    let sticky = i128::from(low.iter().any(|&word| word != 0));
    let leading = (i128::from(top) << 64) | i128::from(middle as u64) | sticky;
    leading as f64 * 2f64.powi(64 * low.len().min(32) as i32)
}

/// Any real number as a float. An error says that it must be `expected`.
#[inline]
pub(super) fn float<'a>(source: &impl Source<'a>, expected: &str) -> Read<f64> {
    if let Some(value) = source.quick_float().or_else(|| Some(source.quick_int()? as f64)) {
        return Ok(value);
    }
    match real(source, expected)? {
        Real::Bool(value) => Ok(value.into()),
        Real::Int(value) => Ok(value as f64),
        Real::Float(value) => Ok(value),
        Real::Big(words) => {
            Some(big_to_float(words)).filter(|it| it.is_finite()).ok_or_else(|| overflow("f64"))
        }
    }
}

impl<'a> FromValue<'a> for f64 {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        float(source, "a float")
    }

    #[inline]
    fn from_plain_int(value: i64, _: Unnameable) -> Option<Self> {
        Some(value as f64)
    }

    #[inline]
    fn from_plain_float(value: f64, _: Unnameable) -> Option<Self> {
        Some(value)
    }

    fn input_hint() -> Hint {
        kinds::FLOAT.hint()
    }
}

impl<'a> FromValue<'a> for f32 {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        Self::from_plain_float(f64::from_value(source)?, Unnameable).ok_or_else(|| overflow("f32"))
    }

    #[inline]
    fn from_plain_int(value: i64, _: Unnameable) -> Option<Self> {
        Some(value as f64 as f32)
    }

    #[inline]
    fn from_plain_float(wide: f64, _: Unnameable) -> Option<Self> {
        Some(wide as f32).filter(|narrow| narrow.is_finite() == wide.is_finite())
    }

    fn input_hint() -> Hint {
        kinds::FLOAT.hint()
    }
}

impl<'a> FromValue<'a> for Bool {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        bool::from_value(source).map(Self::from)
    }

    fn input_hint() -> Hint {
        kinds::BOOL.hint()
    }
}

impl<'a> FromValue<'a> for bool {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        if let Some(value) = source.quick_bool() {
            return Ok(value);
        }
        match real(source, "a bool")? {
            Real::Bool(value) => Ok(value),
            _ => Err(source.mismatch("a bool")),
        }
    }

    fn input_hint() -> Hint {
        kinds::BOOL.hint()
    }
}

impl<'a> FromValue<'a> for () {
    const RESULT_FORM: ResultForm = ResultForm::Nothing;

    #[inline]
    fn from_value<S: Source<'a>>(_: &S) -> Read<Self> {
        Ok(())
    }

    #[inline]
    fn take(_: Value) -> Result<Self, Value> {
        Ok(())
    }

    fn input_hint() -> Hint {
        kinds::NONE.hint()
    }
}

into_value! {
    [] () => kinds::NONE.hint(), |(), sink| sink.owned(Value::NONE);
    [] bool => kinds::BOOL.hint(), |value, sink| sink.owned(value.into());
    [] f64 => kinds::FLOAT.hint(), |value, sink| sink.owned(value.into());
    [] f32 => kinds::FLOAT.hint(), |value, sink| f64::from(value).into_value(sink);
    [] Bool => kinds::BOOL.hint(), |value, sink| value.get().into_value(sink);
    [] &bool => kinds::BOOL.hint(), |value, sink| (*value).into_value(sink);
    [] &f64 => kinds::FLOAT.hint(), |value, sink| (*value).into_value(sink);
    [] &f32 => kinds::FLOAT.hint(), |value, sink| (*value).into_value(sink);
}
