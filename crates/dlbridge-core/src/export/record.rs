//! What the derived `FromValue` calls for named fields.

use crate::convert::{FromValue, Mismatch, Read, Segment, Source};

/// Accepts any value without reading it, for visiting only the keys of a mapping.
pub(super) struct Ignored;

impl<'a> FromValue<'a> for Ignored {
    fn from_value<S: Source<'a>>(_: &S) -> Read<Self> {
        Ok(Self)
    }
}

/// A struct that is being read, from a mapping or from an object's attributes.
pub struct Record<'s, S> {
    source: &'s S,
    fields: &'static [&'static str],
    is_mapping: bool,
}

pub(super) fn quoted(names: &[&str]) -> String {
    names.iter().map(|name| format!("'{name}'")).collect::<Vec<_>>().join(", ")
}

impl<'s, 'a, S: Source<'a>> Record<'s, S> {
    /// Starts reading. A key that is no field is refused, since it is most likely a typo.
    pub fn open(source: &'s S, fields: &'static [&'static str]) -> Read<Self> {
        let mut unknown = None;
        let is_mapping = source.entries(|key: &str, Ignored| {
            unknown = unknown.or(Some(key).filter(|key| !fields.contains(key)));
            Ok(())
        })?;
        match unknown {
            None => Ok(Self { source, fields, is_mapping }),
            Some(key) => Err(Mismatch::new(
                "TypeError",
                format_args!("has the unknown key '{key}'; the keys are {}", quoted(fields)),
            )),
        }
    }

    /// Reads one field.
    pub fn field<T: FromValue<'a>>(&self, name: &str) -> Read<T> {
        let segment =
            || Segment(if self.is_mapping { format!("['{name}']") } else { format!(".{name}") });
        match self.source.field(name).map_err(|mismatch| mismatch.at(segment()))? {
            Some(value) => Ok(value),
            None if self.is_mapping => T::absent()
                .ok_or_else(|| Mismatch::new("TypeError", format_args!("lacks the key '{name}'"))),
            None => Err(self.source.mismatch(format_args!(
                "a dict or an object with the fields {}",
                quoted(self.fields)
            ))),
        }
    }
}
