//! Options, results, sequences, sets and maps of Rust.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::error::Error as StdError;
use std::hash::{BuildHasher, Hash};

use super::number::plain_number;
use super::{
    Equivalent, FromValue, IntoValue, Mismatch, Read, Sink, Source, for_each_tuple, into_value,
};
use crate::convert::{Hint, hint_kinds as kinds};
use crate::error::memory;
use crate::function::ResultForm;
use crate::tensor::for_each_number;
use crate::{Error, Result, Shape, TensorRef, Value};

impl<'a, T: FromValue<'a>> FromValue<'a> for Option<T> {
    const RESULT_FORM: ResultForm = ResultForm::around(&[T::RESULT_FORM]);

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        if source.is_none() { Ok(None) } else { T::from_value(source).map(Some) }
    }

    #[inline(always)]
    fn set_subject(&mut self, subject: impl FnOnce() -> String) {
        if let Some(value) = self {
            value.set_subject(subject);
        }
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

#[cold]
#[inline(never)]
fn other_sequence<'a, T: FromValue<'a>>(source: &impl Source<'a>) -> Read<Vec<T>> {
    source.equivalent(Equivalent::LIST)?.ok_or_else(|| source.mismatch("a list or tuple"))
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const RESULT_FORM: ResultForm = ResultForm::around(&[T::RESULT_FORM]);

    // `other_sequence` is a second caller, which would keep this out of the first.
    #[inline(always)]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let Some(length) = source.length()? else { return other_sequence(source) };
        let mut items = memory::with_capacity(length)?;
        source.leading_ints(&mut items);
        for index in items.len()..length {
            memory::pace(index)?;
            items.push(element(source, index)?);
        }
        Ok(items)
    }

    fn from_vector(vector: &TensorRef) -> Read<Option<Self>> {
        let mut items = memory::with_capacity(vector.len())?;
        let is_numeric = for_each_number(vector, &mut |number| {
            items.extend(plain_number(number));
            Ok(())
        })?;
        Ok((is_numeric && items.len() == vector.len()).then_some(items))
    }

    fn input_hint() -> Hint {
        kinds::LIST.of([T::input_hint()])
    }
}

/// Reads a sequence of `length` elements. `read` does that for a list or tuple.
fn read_fixed<'a, T: FromValue<'a>>(
    source: &impl Source<'a>,
    length: usize,
    read: impl FnOnce() -> Read<T>,
) -> Read<T> {
    let found = match source.length()? {
        Some(found) if found == length => return read(),
        Some(found) => Some(found),
        // The length comes first, so that a long sequence is refused before it is copied.
        None => source.equivalent(Equivalent::LENGTH)?,
    };
    let expected = format_args!("a tuple or list of length {length}");
    match found {
        Some(found) if found != length => {
            Err(Mismatch::wrong_value(expected, format_args!("length {found}")))
        }
        _ => source.equivalent(Equivalent::LIST)?.ok_or_else(|| source.mismatch(expected)),
    }
}

impl<'a, T: FromValue<'a>, const N: usize> FromValue<'a> for [T; N] {
    const RESULT_FORM: ResultForm = ResultForm::around(&[T::RESULT_FORM]);

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        read_fixed(source, N, || {
            let items = (0..N).map(|index| element(source, index)).collect::<Read<Vec<T>>>()?;
            Ok(items.try_into().unwrap_or_else(|_| unreachable!("N elements were read")))
        })
    }

    fn input_hint() -> Hint {
        Vec::<T>::input_hint()
    }
}

impl<'a> FromValue<'a> for Shape {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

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
    const RESULT_FORM: ResultForm = ResultForm::around(&[$($T::RESULT_FORM),*]);

            fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
                read_fixed(source, [$($index),*].len(), || Ok(($(element::<$T>(source, $index)?,)*)))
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

/// The members of a set, or the elements of a sequence.
fn read_members<'a, T: FromValue<'a>>(source: &impl Source<'a>) -> Read<Vec<T>> {
    if source.length()?.is_some() {
        return Vec::from_value(source);
    }
    if let Some(members) = source.equivalent(Equivalent::MEMBERS)? {
        return Ok(members);
    }
    source.equivalent(Equivalent::LIST)?.ok_or_else(|| source.mismatch("a set or a sequence"))
}

impl<'a, T: FromValue<'a> + Eq + Hash, H: BuildHasher + Default> FromValue<'a> for HashSet<T, H> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let (members, mut set) = (read_members(source)?, Self::default());
        memory::make_room_for::<[(T, u8); 2]>(members.len())?;
        set.try_reserve(members.len()).map_err(Error::from)?;
        set.extend(members);
        Ok(set)
    }

    fn input_hint() -> Hint {
        kinds::SET.of([T::input_hint()])
    }
}

impl<'a, T: FromValue<'a> + Ord> FromValue<'a> for BTreeSet<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let members = read_members(source)?;
        // Sorting the members takes about as much room as they do, and so does the tree.
        memory::make_room_for::<[(T, usize); 2]>(members.len())?;
        Ok(members.into_iter().collect())
    }

    fn input_hint() -> Hint {
        kinds::SET.of([T::input_hint()])
    }
}

fn read_map<'a, M: Default + FromValue<'a>, K: FromValue<'a>, V: FromValue<'a>>(
    source: &impl Source<'a>,
    insert: impl Fn(&mut M, K, V) -> Result<Option<V>>,
) -> Read<M> {
    let mut map = M::default();
    if source.entries(|key, value| insert(&mut map, key, value).map(drop))? {
        return Ok(map);
    }
    source.equivalent(Equivalent::DICT)?.ok_or_else(|| source.mismatch("a dict"))
}

impl<'a, K, V, H> FromValue<'a> for HashMap<K, V, H>
where
    K: FromValue<'a> + Eq + Hash,
    V: FromValue<'a>,
    H: BuildHasher + Default,
{
    const RESULT_FORM: ResultForm = ResultForm::around(&[K::RESULT_FORM, V::RESULT_FORM]);

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        read_map(source, memory::insert)
    }

    fn input_hint() -> Hint {
        kinds::DICT.of([K::input_hint(), V::input_hint()])
    }
}

impl<'a, K: FromValue<'a> + Ord, V: FromValue<'a>> FromValue<'a> for BTreeMap<K, V> {
    const RESULT_FORM: ResultForm = ResultForm::around(&[K::RESULT_FORM, V::RESULT_FORM]);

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

fn write_set<'a, S: Sink<'a>, T: IntoValue + 'a>(
    members: impl IntoIterator<Item = T>,
    sink: S,
) -> Result<S::Output> {
    check_stack::<T>()?;
    sink.set(members.into_iter().map(|member| member.into_value(sink)))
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
    [T: IntoValue, H] HashSet<T, H> => kinds::SET.of([T::output_hint()]), |members, sink| write_set(members, sink);
    [T: IntoValue] BTreeSet<T> => kinds::SET.of([T::output_hint()]), |members, sink| write_set(members, sink);
    [K: IntoValue, V: IntoValue, H] HashMap<K, V, H> => kinds::DICT.of([K::output_hint(), V::output_hint()]), |map, sink| write_map(map, sink);
    [K: IntoValue, V: IntoValue] BTreeMap<K, V> => kinds::DICT.of([K::output_hint(), V::output_hint()]), |map, sink| write_map(map, sink);
    [] Shape => kinds::SHAPE.hint(), |shape, sink| sink.owned(Value::shape(&shape.0)?);
}
