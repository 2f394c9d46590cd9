//! Options, results, sequences and maps of Rust.

use std::collections::{BTreeMap, HashMap};
use std::error::Error as StdError;
use std::hash::{BuildHasher, Hash};

use super::{FromValue, IntoValue, Mismatch, Read, Sink, Source, for_each_tuple, into_value};
use crate::convert::{Hint, hint_kinds as kinds};
use crate::error::memory;
use crate::{Error, Result, Shape, Value};

impl<'a, T: FromValue<'a>> FromValue<'a> for Option<T> {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        if source.is_none() { Ok(None) } else { T::from_value(source).map(Some) }
    }

    fn absent() -> Option<Self> {
        Some(None)
    }

    fn input_hint() -> Hint {
        kinds::OPTIONAL.of([T::input_hint()])
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Box<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        T::from_value(source).map(Self::new)
    }

    fn input_hint() -> Hint {
        T::input_hint()
    }
}

#[inline]
fn element<'a, T: FromValue<'a>>(source: &impl Source<'a>, index: usize) -> Read<T> {
    source.element(index).map_err(|mismatch| mismatch.at(index.into()))
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let length = source.length()?.ok_or_else(|| source.mismatch("a list or tuple"))?;
        let mut items = memory::with_capacity(length)?;
        source.leading_ints(&mut items);
        for index in items.len()..length {
            memory::pace(index)?;
            items.push(element(source, index)?);
        }
        Ok(items)
    }

    fn input_hint() -> Hint {
        kinds::LIST.of([T::input_hint()])
    }
}

/// Checks that `source` is a sequence of `length` elements.
fn read_tuple<'a>(source: &impl Source<'a>, length: usize) -> Read<()> {
    let expected = format_args!("a tuple or list of length {length}");
    match source.length()? {
        Some(found) if found == length => Ok(()),
        Some(found) => Err(Mismatch::wrong_value(expected, format_args!("length {found}"))),
        None => Err(source.mismatch(expected)),
    }
}

impl<'a, T: FromValue<'a>, const N: usize> FromValue<'a> for [T; N] {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        read_tuple(source, N)?;
        let items = (0..N).map(|index| element(source, index)).collect::<Read<Vec<T>>>()?;
        Ok(items.try_into().unwrap_or_else(|_| unreachable!("N elements were read")))
    }

    fn input_hint() -> Hint {
        Vec::<T>::input_hint()
    }
}

impl<'a> FromValue<'a> for Shape {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        Vec::from_value(source).map(Self)
    }

    fn input_hint() -> Hint {
        kinds::SHAPE.hint()
    }
}

macro_rules! tuple {
    ($($T:ident $index:tt),*) => {
        impl<'a, $($T: FromValue<'a>),*> FromValue<'a> for ($($T,)*) {
            fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
                read_tuple(source, [$($index),*].len())?;
                Ok(($(element::<$T>(source, $index)?,)*))
            }

            fn input_hint() -> Hint {
                kinds::TUPLE.of([$($T::input_hint()),*])
            }
        }

        into_value! {
            [$($T: IntoValue),*] ($($T,)*) => kinds::TUPLE.of([$($T::output_hint()),*]), |tuple, sink| sink.tuple([$(tuple.$index.into_value(sink)?),*]);
        }
    };
}

for_each_tuple!(tuple);

fn read_map<'a, M: Default, K: FromValue<'a>, V: FromValue<'a>>(
    source: &impl Source<'a>,
    insert: impl Fn(&mut M, K, V) -> Result<Option<V>>,
) -> Read<M> {
    let mut map = M::default();
    let is_mapping = source.entries(|key, value| insert(&mut map, key, value).map(drop))?;
    if is_mapping { Ok(map) } else { Err(source.mismatch("a dict")) }
}

impl<'a, K, V, H> FromValue<'a> for HashMap<K, V, H>
where
    K: FromValue<'a> + Eq + Hash,
    V: FromValue<'a>,
    H: BuildHasher + Default,
{
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        read_map(source, memory::insert)
    }

    fn input_hint() -> Hint {
        kinds::DICT.of([K::input_hint(), V::input_hint()])
    }
}

impl<'a, K: FromValue<'a> + Ord, V: FromValue<'a>> FromValue<'a> for BTreeMap<K, V> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        read_map(source, |map: &mut Self, key, value| Ok(map.insert(key, value)))
    }

    fn input_hint() -> Hint {
        kinds::DICT.of([K::input_hint(), V::input_hint()])
    }
}

/// Fails before a recursive type overflows the stack. A type without a destructor owns no box or
/// vector and so is not recursive, which saves the check.
#[inline]
fn check_stack<T>() -> Result<()> {
    if std::mem::needs_drop::<T>() { crate::process::host::check_stack() } else { Ok(()) }
}

fn write_list<'a, S: Sink<'a>, T: IntoValue + 'a>(
    items: impl IntoIterator<Item = T>,
    sink: S,
) -> Result<S::Output> {
    check_stack::<T>()?;
    sink.list(items.into_iter().map(|item| item.into_value(sink)))
}

fn write_map<'a, S: Sink<'a>, V: IntoValue + 'a>(
    entries: impl IntoIterator<Item = (impl IntoValue + 'a, V)>,
    sink: S,
) -> Result<S::Output> {
    check_stack::<V>()?;
    sink.map(
        entries
            .into_iter()
            .map(|(key, value)| Ok([key.into_value(sink)?, value.into_value(sink)?])),
    )
}

into_value! {
    [T: IntoValue] Option<T> => kinds::OPTIONAL.of([T::output_hint()]), |option, sink| match option {
        Some(value) => value.into_value(sink),
        None => sink.owned(Value::NONE),
    };
    [T: IntoValue, E: Into<Box<dyn StdError + Send + Sync>> + 'static] Result<T, E> => T::output_hint(), |result, sink| {
        result.map_err(Error::from_std)?.into_value(sink)
    };
    [T: IntoValue] Box<T> => T::output_hint(), |boxed, sink| check_stack::<T>().and_then(|()| (*boxed).into_value(sink));
    [T: IntoValue] Vec<T> => kinds::LIST.of([T::output_hint()]), |items, sink| write_list(items, sink);
    [T: IntoValue, const N: usize] [T; N] => kinds::LIST.of([T::output_hint()]), |items, sink| write_list(items, sink);
    [K: IntoValue, V: IntoValue, H] HashMap<K, V, H> => kinds::DICT.of([K::output_hint(), V::output_hint()]), |map, sink| write_map(map, sink);
    [K: IntoValue, V: IntoValue] BTreeMap<K, V> => kinds::DICT.of([K::output_hint(), V::output_hint()]), |map, sink| write_map(map, sink);
    [] Shape => kinds::SHAPE.hint(), |shape, sink| sink.owned(Value::shape(&shape.0)?);
}
