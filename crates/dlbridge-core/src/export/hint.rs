//! Describes the types of an exported function, from which `dlbridge stubs` writes Python's.
//!
//! A hint is an array of a kind and its parts, such as `["list", ["int"]]`. Tools of any release
//! read it, so a kind never changes; one that they do not know stands for any value.

use std::any::type_name;
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use crate::convert::for_each_tuple;
use crate::layout::{Layout, Strided};
use crate::place::{Host, Place};
use crate::{
    ANY_RANK, Array, Bytes, Class, Converted, DataType, Device, Dict, Element, Function, Handle,
    List, Map, Move, Pointer, Result, Shape, Tensor, TensorMut, TensorRef, TensorView, Value,
    ValueRef,
};

/// The description of one type.
pub type Hint = Result<Value>;

/// The direction of parameters.
pub enum Taken {}

/// The direction of results.
pub enum Given {}

/// A type that can describe itself, as it crosses in the direction `D`.
pub trait Hinted<D> {
    /// The description.
    fn hint(seen: &mut Seen) -> Hint;
}

/// A hint of `kind`.
pub fn node(kind: &str, parts: Vec<Hint>) -> Hint {
    Ok(Array::new(std::iter::once(word(kind)).chain(parts))?.into())
}

/// Text as a part of a hint.
pub fn word(text: &str) -> Hint {
    Ok(text.into())
}

/// The hint of a function, or none if there is no memory for it.
pub fn function(params: Vec<Hint>, result: Hint) -> Value {
    node("function", std::iter::once(result).chain(params).collect()).unwrap_or_default()
}

/// A field of a record, whose key a caller may leave out if it `has_default`.
pub fn field(name: &str, hint: Hint, has_default: bool) -> Hint {
    node("field", vec![word(name), hint, Ok(has_default.into())])
}

/// The derived types that have been defined so far. They may be recursive.
#[derive(Default)]
pub struct Seen(Vec<&'static str>);

impl Seen {
    /// The path of `T`, followed the first time by its documentation and definition.
    pub fn named<T>(&mut self, doc: &str, define: fn(&mut Self) -> Hint) -> Hint {
        let path = type_name::<T>();
        if self.0.contains(&path) {
            return node("named", vec![word(path)]);
        }
        self.0.push(path);
        node("named", vec![word(path), word(doc), define(self)])
    }
}

/// Finds the hint of a type that need not have one, such as one with its own `FromValue`.
///
/// The inherent `hint` applies where it can, and otherwise that of [`Unhinted`].
pub struct Probe<T, D>(PhantomData<fn() -> (T, D)>);

impl<T, D> Default for Probe<T, D> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T> Probe<T, Taken> {
    /// Stands for an argument in a call that never runs, so that `T` is inferred.
    pub fn argument(&self) -> T {
        unreachable!("the call is only compiled")
    }
}

impl<T> Probe<T, Given> {
    /// The probe for the result of a call, which is not made.
    pub fn of_result(_: impl FnOnce() -> T) -> Self {
        Self::default()
    }
}

impl<T: Hinted<D>, D> Probe<T, D> {
    /// The hint of `T`.
    pub fn hint(&self, seen: &mut Seen) -> Hint {
        T::hint(seen)
    }
}

/// The fallback of [`Probe`].
pub trait Unhinted {
    /// The hint for any value.
    fn hint(&self, _: &mut Seen) -> Hint {
        node("any", vec![])
    }
}

impl<T, D> Unhinted for Probe<T, D> {}

/// The hint of a Rust class.
pub fn class<T: Class>() -> Hint {
    node("class", vec![word(T::info().name())])
}

fn tensor<T: Element, const N: usize, L: Layout, P: Place>(prefix: &str) -> Hint {
    let rank = if N == ANY_RANK { String::new() } else { format!("{N}-d ") };
    let place = if P::PHRASE == Host::PHRASE { "" } else { P::PHRASE };
    node("tensor", vec![word(&format!("{prefix}{}{rank}{} tensor{place}", L::ADJECTIVE, T::DTYPE))])
}

macro_rules! hinted {
    ($([$($generics:tt)*] $type:ty, |$seen:pat_param| $hint:expr;)*) => {$(
        impl<D, $($generics)*> Hinted<D> for $type {
            fn hint($seen: &mut Seen) -> Hint {
                $hint
            }
        }
    )*};
}

macro_rules! leaves {
    ($($kind:literal: $($type:ty),*;)*) => {
        hinted!($($([] $type, |_| node($kind, vec![]);)*)*);
    };
}

leaves! {
    "any": Value, ValueRef;
    "none": ();
    "bool": bool;
    "int": i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize;
    "float": f32, f64;
    "str": str, String, Cow<'_, str>;
    "bytes": [u8], Bytes;
    "path": Path, PathBuf;
    "dtype": DataType;
    "device": Device;
    "pointer": Pointer;
    "shape": Shape;
    "callable": Function;
    "tensor": Tensor, TensorRef;
    "Array": Array;
    "List": List;
    "Map": Map;
    "Dict": Dict;
}

hinted! {
    [T: Hinted<D> + ?Sized] &T, |seen| T::hint(seen);
    [T: Hinted<D>] Box<T>, |seen| T::hint(seen);
    [T: Hinted<D>] Move<T>, |seen| T::hint(seen);
    [T: Hinted<D>, E] Result<T, E>, |seen| T::hint(seen);
    [T: Class] Handle<T>, |_| class::<T>();
    [T: Hinted<D>] Option<T>, |seen| node("optional", vec![T::hint(seen)]);
    [T: Hinted<D>] Vec<T>, |seen| node("list", vec![T::hint(seen)]);
    [T: Hinted<D>, const N: usize] [T; N], |seen| Vec::<T>::hint(seen);
    [K: Hinted<D>, V: Hinted<D>] BTreeMap<K, V>, |seen| {
        node("dict", vec![K::hint(seen), V::hint(seen)])
    };
    [K: Hinted<D>, V: Hinted<D>, H] HashMap<K, V, H>, |seen| BTreeMap::<K, V>::hint(seen);
    [T: Element, const N: usize, L: Layout, P: Place] TensorView<'_, T, N, L, P>, |_| {
        tensor::<T, N, L, P>("")
    };
    [T: Element, const N: usize, L: Layout, P: Place] TensorMut<'_, T, N, L, P>, |_| {
        tensor::<T, N, L, P>("writable ")
    };
    [T: Element, const N: usize] Converted<'_, T, N>, |_| {
        tensor::<T, N, Strided, Host>("converted to ")
    };
}

#[cfg(feature = "ndarray")]
hinted! {
    [T: Element, Dim] ndarray::Array<T, Dim>, |_| tensor::<T, ANY_RANK, Strided, Host>("");
}

macro_rules! tuple {
    ($($T:ident $index:tt),*) => {
        impl<Direction, $($T: Hinted<Direction>),*> Hinted<Direction> for ($($T,)*) {
            fn hint(seen: &mut Seen) -> Hint {
                node("tuple", vec![$($T::hint(seen)),*])
            }
        }
    };
}

for_each_tuple!(tuple);
