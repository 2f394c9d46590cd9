//! What the derived `FromValue` reads for a field that has a default.

use crate::convert::Read;
use crate::{FromValue, Source};

/// A field's value, or `None` if its key is missing.
pub struct Defaulted<T>(pub Option<T>);

impl<'a, T: FromValue<'a>> FromValue<'a> for Defaulted<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        T::from_value(source).map(|value| Self(Some(value)))
    }

    fn absent() -> Option<Self> {
        Some(Self(None))
    }
}
