//! Equality and hashing of map keys, which follow Python's as far as values can.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use dlbridge_abi::call::type_index;

use crate::convert::big_to_float;
use crate::value::Unpacked;
use crate::{DataType, Device, Pointer, Value, ValueRef};

/// An owned key.
pub(super) struct Key(pub Value);

/// The form in which a key is compared: numbers, text and other scalars by their contents, and
/// everything else by its address.
#[derive(PartialEq, Eq, Hash)]
enum Leaf<'a> {
    None,
    Int(i64),
    BigInt(&'a [i64]),
    FloatBits(u64),
    Str(&'a [u8]),
    Bytes(&'a [u8]),
    Pointer(Pointer),
    DataType(DataType),
    Device(Device),
    Identity(usize),
}

/// The floats that an `i64` can hold.
const INTS: Range<f64> = i64::MIN as f64..i64::MAX as f64;

/// The float that equals a big integer, if there is one.
fn exact_float(words: &[i64]) -> Option<f64> {
    let (top, lowest) = (words.last()?, words.iter().position(|&word| word != 0)?);
    let unused = (top ^ (top >> 63)).leading_zeros() + words[lowest].trailing_zeros();
    let fits = 64 * (words.len() - lowest) <= (f64::MANTISSA_DIGITS + unused) as usize;
    fits.then(|| big_to_float(words)).filter(|float| float.is_finite())
}

/// Keys are compared under a lock, and unpacking such a map may search for `libtvm_ffi`.
fn is_foreign_map(value: &ValueRef) -> bool {
    matches!(value.as_raw().type_index, type_index::MAP | type_index::DICT)
}

fn leaf(value: &ValueRef) -> Leaf<'_> {
    let object = value.as_object().map_or(0, |object| object.as_raw().addr());
    if is_foreign_map(value) {
        return Leaf::Identity(object);
    }
    match value.unpack() {
        Unpacked::None => Leaf::None,
        Unpacked::Bool(value) => Leaf::Int(value.into()),
        Unpacked::Int(value) => Leaf::Int(value),
        Unpacked::BigInt(words) => {
            exact_float(words).map_or(Leaf::BigInt(words), |float| Leaf::FloatBits(float.to_bits()))
        }
        Unpacked::Float(value) if value.fract() == 0.0 && INTS.contains(&value) => {
            Leaf::Int(value as i64)
        }
        Unpacked::Float(value) => Leaf::FloatBits(value.to_bits()),
        Unpacked::Str(text) => Leaf::Str(text),
        Unpacked::Bytes(bytes) => Leaf::Bytes(bytes),
        Unpacked::Pointer(pointer) => Leaf::Pointer(pointer),
        Unpacked::DataType(dtype) => Leaf::DataType(dtype),
        Unpacked::Device(device) => Leaf::Device(device),
        Unpacked::Opaque(host_object) => {
            let instance = value.as_object().and_then(|proxy| proxy.proxied());
            Leaf::Identity(instance.map_or(host_object.as_ptr().addr(), |it| it.as_raw().addr()))
        }
        _ => Leaf::Identity(object),
    }
}

/// The elements of a shape, or of an array of ours, whose depth is known to be bounded.
fn elements(value: &ValueRef) -> Option<Cow<'_, [Value]>> {
    if is_foreign_map(value) {
        return None;
    }
    match value.unpack() {
        Unpacked::Array(array) if array.0.is_ours() => Some(Cow::Borrowed(array)),
        // Python sees a tuple, which comes back as an array.
        Unpacked::Shape(sizes) => Some(sizes.iter().copied().map(Value::from).collect()),
        _ => None,
    }
}

fn equal(a: &ValueRef, b: &ValueRef) -> bool {
    leaf(a) == leaf(b)
        || elements(a)
            .zip(elements(b))
            .is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(&*b).all(|(a, b)| equal(a, b)))
}

fn hash(value: &ValueRef, levels: usize, state: &mut impl Hasher) {
    match elements(value) {
        Some(items) if levels > 0 => items.iter().for_each(|item| hash(item, levels - 1, state)),
        Some(items) => items.len().hash(state),
        None => leaf(value).hash(state),
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        equal(&self.0, &other.0)
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        hash(&self.0, 3, state);
    }
}
