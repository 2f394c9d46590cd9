//! Keyword arguments that are given as one value.

use super::{Args, IntoArgs};
use crate::convert::{Equivalent, FromValue, Read, Source};
use crate::error::memory;
use crate::{Opaque, Value, ValueRef};

/// The names and values in a mapping, or in a sequence of pairs. No value is converted.
#[derive(Default)]
pub struct Keywords {
    /// Each is a string.
    pub names: Vec<Value>,
    /// One for each name.
    pub values: Vec<Value>,
}

impl Keywords {
    /// What an error message calls them.
    pub const SUBJECT: &str = "the value given as keywords";

    pub(super) fn push(&mut self, name: &str, value: Value) -> crate::Result<()> {
        memory::push(&mut self.names, Value::text(name)?)?;
        memory::push(&mut self.values, value)
    }

    /// Lends `call` the `positional` arguments and then these.
    pub(crate) fn after<R>(
        &self,
        positional: &[ValueRef],
        call: impl FnOnce(Args<'_>) -> crate::Result<R>,
    ) -> crate::Result<R> {
        let all = memory::collect(positional.iter().chain(Value::as_refs(&self.values)).map(Ok))?;
        all.as_slice().lend(|all| call(Args::new(all, Value::as_refs(&self.names))))
    }
}

impl<'a> FromValue<'a> for Keywords {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let mut keywords = Self::default();
        let mut push = |name, value: Opaque| keywords.push(name, value.into());
        if source.length()?.is_some() {
            Vec::from_value(source)?.into_iter().try_for_each(|(name, value)| push(name, value))?;
        } else if !source.is_none() && !source.entries(push)? {
            let other = source.equivalent(Equivalent::DICT)?;
            return other.ok_or_else(|| source.mismatch("a mapping, a struct or a list of pairs"));
        }
        Ok(keywords)
    }
}
