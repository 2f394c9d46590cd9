//! What the derived `FromValue` of an enum calls.

use super::record::{Ignored, quoted};
use crate::convert::{Equivalent, FromValue, MappingKind, Mismatch, Read, Segment, Source};
use crate::error::memory;

/// One variant of an enum.
pub struct Variant {
    /// The name that callers use.
    pub name: &'static str,
    /// Without fields, it crosses as its bare name.
    pub has_fields: bool,
}

/// An enum that has variants with fields.
pub trait Enum<'a>: Sized {
    /// Makes the variant at `index`, with the fields that `source` holds.
    fn read_fields<S: Source<'a>>(index: usize, source: &S) -> Read<Self>;
}

/// The variant `INDEX` of `T`, as a type that a source can read from one of its entries.
struct Fields<T, const INDEX: usize>(T);

impl<'a, T: Enum<'a>, const INDEX: usize> FromValue<'a> for Fields<T, INDEX> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        T::read_fields(INDEX, source).map(Self)
    }
}

/// The index of the variant that `source` names, either by itself or as the one key of a mapping.
pub fn read_tag<'a>(source: &impl Source<'a>, variants: &[Variant]) -> Read<usize> {
    let refusal = match read_name(source, variants)? {
        Ok(index) => return Ok(index),
        Err(refusal) => refusal,
    };
    let has_keys = variants.iter().any(|variant| variant.has_fields);
    let Some(keys) = has_keys.then(|| keys_of(source)).transpose()?.flatten() else {
        return Err(refusal.into_mismatch(source, expected(variants)));
    };
    let [key] = keys[..] else {
        return Err(Mismatch::wrong_value(expected(variants), format_args!("{} keys", keys.len())));
    };
    let index = variants.iter().position(|variant| variant.has_fields && variant.name == key);
    index.ok_or_else(|| Mismatch::wrong_value(expected(variants), format_args!("the key '{key}'")))
}

/// The keys of any mapping.
fn keys_of<'a>(source: &impl Source<'a>) -> Read<Option<Vec<&'a str>>> {
    let mut keys = Vec::new();
    if source.entries(|key, Ignored| memory::push(&mut keys, key))? {
        return Ok(Some(keys));
    }
    source.equivalent(Equivalent::KEYS).map_err(Mismatch::in_key)
}

/// The variant `INDEX`, from the entry that [`read_tag`] has found under `name`.
pub fn read_tagged<'a, T: Enum<'a>, const INDEX: usize>(
    source: &impl Source<'a>,
    name: &str,
) -> Read<T> {
    let found = match source.mapping_kind()? {
        MappingKind::Other => source.entry::<Fields<T, INDEX>>(name),
        MappingKind::Dict | MappingKind::None => source.field(name),
    };
    match found {
        Ok(Some(Fields(variant))) => Ok(variant),
        Ok(None) => Err(Mismatch::new("TypeError", format_args!("lacks the key '{name}'"))),
        Err(mismatch) => Err(mismatch.at(Segment(format!("['{name}']")))),
    }
}

/// The variant without fields that `source` names, or else the first whose fields it fits.
pub fn read_untagged<'a, T: Enum<'a>>(source: &impl Source<'a>, variants: &[Variant]) -> Read<T> {
    let names = names(variants, false);
    let mut faults = Vec::new();
    if !names.is_empty() {
        match read_name(source, variants)? {
            Ok(index) => return T::read_fields(index, source),
            Err(_) => faults.push(format!("it is none of {names}")),
        }
    }
    for (index, Variant { name, .. }) in variants.iter().enumerate().filter(|it| it.1.has_fields) {
        match T::read_fields(index, source) {
            Err(mismatch) if !mismatch.is_passed_on() => {
                faults.push(mismatch.about(format_args!("as {name}, it")).message().into());
            }
            outcome => return outcome,
        }
    }
    Err(Mismatch::new("TypeError", format_args!("fits no variant: {}", faults.join("; "))))
}

/// Why a value names no variant.
enum Refusal<'a> {
    NoName,
    Unknown(&'a str),
    UnknownMember(&'a str),
}

impl Refusal<'_> {
    fn into_mismatch<'a>(self, source: &impl Source<'a>, expected: String) -> Mismatch {
        match self {
            Self::NoName => source.mismatch(expected),
            Self::Unknown(text) => Mismatch::wrong_value(expected, format_args!("'{text}'")),
            Self::UnknownMember(name) => {
                Mismatch::wrong_value(expected, format_args!("the member {name}"))
            }
        }
    }
}

/// The index of the variant without fields that a string or a member of an `enum.Enum` names.
fn read_name<'a>(
    source: &impl Source<'a>,
    variants: &[Variant],
) -> Read<Result<usize, Refusal<'a>>> {
    let find = |is_it: &dyn Fn(&str) -> bool| {
        let mut found = (0..).zip(variants).filter(|(_, it)| !it.has_fields && is_it(it.name));
        found.next().filter(|_| found.next().is_none()).map(|(index, _)| index)
    };
    let named = |text: Option<&str>| find(&|name| Some(name) == text);
    let text = source.str()?;
    if let Some(index) = named(text) {
        return Ok(Ok(index));
    }
    let member = source.equivalent::<(Option<&str>, Option<&str>)>(Equivalent::VALUE_AND_NAME)?;
    let Some((value, name)) = member else {
        return Ok(Err(text.map_or(Refusal::NoName, Refusal::Unknown)));
    };
    // The value comes first, since it is all that the call ABI carries of a `StrEnum`.
    let index = named(value)
        .or_else(|| named(name))
        .or_else(|| name.and_then(|name| find(&|own| letters(own).eq(letters(name)))));
    Ok(index.ok_or(Refusal::UnknownMember(name.unwrap_or("without a name"))))
}

/// What `RUNGE_KUTTA`, `RungeKutta` and `runge-kutta` have in common.
fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase)
}

fn names(variants: &[Variant], have_fields: bool) -> String {
    let variants = variants.iter().filter(|variant| variant.has_fields == have_fields);
    quoted(&variants.map(|variant| variant.name).collect::<Vec<_>>())
}

fn expected(variants: &[Variant]) -> String {
    match (&*names(variants, false), &*names(variants, true)) {
        (plain, "") => format!("one of {plain}"),
        ("", keys) => format!("a dict with one of the keys {keys}"),
        (plain, keys) => format!("one of {plain} or a dict with one of the keys {keys}"),
    }
}
