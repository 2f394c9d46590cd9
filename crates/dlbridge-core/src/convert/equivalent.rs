//! Values that stand for a plainer one, as a `range` does for a list.
//!
//! The call ABI has no type for most of them, so they travel as opaque objects. A Rust type that
//! does not find its usual value asks the source for the equivalent of the kind that it can read.

use super::{Mismatch, Read, Source};
use crate::error::memory;
use crate::tensor::{Number, for_each_number};
use crate::{Array, TensorRef, Value};

/// Which plainer value a Rust type asks for. Copies of dlbridge share the numbers.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Equivalent(pub u32);

impl Equivalent {
    /// A list of the elements of any sequence but a string.
    pub const LIST: Self = Self(0);
    /// How long that list would be.
    pub const LENGTH: Self = Self(1);
    /// A list of the members of a set.
    pub const MEMBERS: Self = Self(2);
    /// A dict of the entries of any mapping.
    pub const DICT: Self = Self(3);
    /// The value and the name of a member of an enumeration. Each is none unless it is text.
    pub const VALUE_AND_NAME: Self = Self(4);
    /// The nanoseconds of a time span.
    pub const NANOSECONDS: Self = Self(5);
    /// The dtype that a framework's own object stands for.
    pub const DTYPE: Self = Self(6);
    /// A list of the keys of any mapping.
    pub const KEYS: Self = Self(7);
}

/// The tensor that `source` holds, which must be fit to stand for a list.
pub(super) fn vector<'a>(source: &impl Source<'a>) -> Read<Option<&'a TensorRef>> {
    match source.tensor_to_read()? {
        Some(tensor) if tensor.rank() != 1 || !tensor.device().is_host() => Err(no_vector(tensor)),
        tensor => Ok(tensor),
    }
}

fn no_vector(tensor: &TensorRef) -> Mismatch {
    let expected = "a sequence, or a 1-d tensor of real numbers on the host";
    Mismatch::wrong_type(expected, format_args!("a tensor ({tensor})"))
}

/// The elements of a 1-d tensor.
pub(super) fn elements(vector: &TensorRef) -> Read<Array> {
    let mut values = memory::with_capacity(vector.len())?;
    let is_numeric = for_each_number(vector, &mut |number| {
        memory::pace(values.len())?;
        values.push(match number {
            Number::Bool(value) => value.into(),
            Number::Int(value) => Value::new(value)?,
            Number::Float(value) => value.into(),
            Number::Complex(_) => return Err(no_vector(vector)),
        });
        Ok(())
    })?;
    if is_numeric { Ok(Array::new(values)?) } else { Err(no_vector(vector)) }
}
