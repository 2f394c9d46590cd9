//! What the derived `FromValue` calls for named fields.

use crate::convert::{Equivalent, FromValue, MappingKind, Mismatch, Read, Segment, Source};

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
    /// Whether the fields are its keys.
    kind: MappingKind,
}

pub(super) fn quoted(names: &[&str]) -> String {
    names.iter().map(|name| format!("'{name}'")).collect::<Vec<_>>().join(", ")
}

impl<'s, 'a, S: Source<'a>> Record<'s, S> {
    /// Starts reading, and ignores any key that is no field.
    pub fn open_ignoring_unknown(source: &'s S, fields: &'static [&'static str]) -> Read<Self> {
        let mut kind = source.mapping_kind()?;
        // Mappings such as a tokenizer's output are objects too, and may have other keys besides.
        if kind == MappingKind::Other && has_attributes(source, fields)? {
            kind = MappingKind::None;
        }
        Ok(Self { source, fields, kind })
    }

    /// Starts reading. A key that is no field is refused, since it is most likely a typo.
    pub fn open(source: &'s S, fields: &'static [&'static str]) -> Read<Self> {
        let mut unknown = None;
        let mut note = |key| unknown = unknown.or(Some(key).filter(|key| !fields.contains(key)));
        let is_dict = source.entries(|key: &str, Ignored| {
            note(key);
            Ok(())
        })?;
        let record = match is_dict {
            true => Self { source, fields, kind: MappingKind::Dict },
            false => Self::open_ignoring_unknown(source, fields)?,
        };
        if record.kind == MappingKind::Other {
            let keys =
                source.equivalent::<Vec<&str>>(Equivalent::KEYS).map_err(Mismatch::in_key)?;
            keys.into_iter().flatten().for_each(note);
        }
        match unknown {
            None => Ok(record),
            Some(key) => Err(key_fault(
                source,
                format_args!("has the unknown key '{key}'; the keys are {}", quoted(fields)),
            )),
        }
    }

    /// Reads one field.
    pub fn field<T: FromValue<'a>>(&self, name: &str) -> Read<T> {
        let has_keys = self.kind != MappingKind::None;
        let segment = || Segment(if has_keys { format!("['{name}']") } else { format!(".{name}") });
        let found = match self.kind {
            MappingKind::Other => self.source.entry(name),
            MappingKind::Dict | MappingKind::None => self.source.field(name),
        };
        match found.map_err(|mismatch| mismatch.at(segment()))? {
            Some(value) => Ok(value),
            None if has_keys => T::absent()
                .ok_or_else(|| key_fault(self.source, format_args!("lacks the key '{name}'"))),
            None => Err(self.lacks_attribute(name)),
        }
    }

    /// The mismatch of an object without the attribute `name`.
    #[cold]
    fn lacks_attribute(&self, name: &str) -> Mismatch {
        let expected = format!("a dict or an object with the fields {}", quoted(self.fields));
        // An object with none of the fields is of the wrong kind, so no field is singled out.
        for field in self.fields.iter().filter(|&&field| field != name) {
            match self.source.field::<Ignored>(field) {
                Ok(None) => {}
                Ok(Some(_)) => {
                    let got = format!("{}, which lacks '{name}'", self.source.type_name());
                    return Mismatch::wrong_type(expected, got);
                }
                Err(raised) => return raised.at(Segment(format!(".{field}"))),
            }
        }
        self.source.mismatch(expected)
    }
}

/// Whether a mapping has each of `names` as an attribute, other than the methods that all have.
fn has_attributes<'a>(source: &impl Source<'a>, names: &[&str]) -> Read<bool> {
    const METHODS: [&str; 10] = [
        "clear",
        "copy",
        "get",
        "items",
        "keys",
        "pop",
        "popitem",
        "setdefault",
        "update",
        "values",
    ];
    for name in names {
        if METHODS.contains(name) || source.field::<Ignored>(name)?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The mismatch of a mapping whose keys are wrong. It names the class, unless that is the usual one.
#[cold]
fn key_fault<'a>(source: &impl Source<'a>, fault: std::fmt::Arguments<'_>) -> Mismatch {
    match &*source.type_name() {
        "dict" | "mapping" => Mismatch::new("TypeError", fault),
        class => Mismatch::new("TypeError", format_args!("({class}) {fault}")),
    }
}
