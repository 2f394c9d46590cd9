//! Equality and hashing of map keys, which follow Python's as far as values can.

use std::hash::{Hash, Hasher};

use crate::value::Unpacked;
use crate::{DataType, Device, Pointer, Value, ValueRef};

/// An owned key.
pub(super) struct Key(pub Value);

/// What makes two keys the same: content for leaves, identity for everything else.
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
    Shape(&'a [i64]),
    Identity(usize),
}

fn leaf(value: &ValueRef) -> Leaf<'_> {
    let object = value.as_object().map_or(0, |object| object.as_raw().addr());
    match value.unpack() {
        Unpacked::None => Leaf::None,
        Unpacked::Bool(value) => Leaf::Int(value.into()),
        Unpacked::Int(value) => Leaf::Int(value),
        Unpacked::BigInt(words) => Leaf::BigInt(words),
        Unpacked::Float(value) if value.fract() == 0.0 && value.abs() < i64::MAX as f64 => {
            Leaf::Int(value as i64)
        }
        Unpacked::Float(value) => Leaf::FloatBits(value.to_bits()),
        Unpacked::Str(text) => Leaf::Str(text),
        Unpacked::Bytes(bytes) => Leaf::Bytes(bytes),
        Unpacked::Pointer(pointer) => Leaf::Pointer(pointer),
        Unpacked::DataType(dtype) => Leaf::DataType(dtype),
        Unpacked::Device(device) => Leaf::Device(device),
        Unpacked::Shape(sizes) => Leaf::Shape(sizes),
        Unpacked::Opaque(host_object) => Leaf::Identity(host_object.addr()),
        _ => Leaf::Identity(object),
    }
}

/// The elements of an array of ours, whose depth is known to be bounded.
fn elements(value: &ValueRef) -> Option<&[Value]> {
    match value.unpack() {
        Unpacked::Array(array) if array.0.is_ours() => Some(array),
        _ => None,
    }
}

fn equal(a: &ValueRef, b: &ValueRef) -> bool {
    leaf(a) == leaf(b)
        || elements(a)
            .zip(elements(b))
            .is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b)))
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
