//! Decodes a raw value into an enum, so that other code can match on it safely.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;

use dlbridge_abi::call::{BigIntCell, ByteArray, OpaqueCell, ShapeCell, type_index as index};
use dlbridge_abi::dlpack::DLTensor;

use super::instance::class_of;
use crate::function::MoveSlot;
use crate::object::{Object, Role};
use crate::sys::c_types::slice_or_empty;
use crate::tvm::{self, ForeignType};
use crate::{Array, DataType, Device, Error, Function, List, Map, Pointer, Tensor, ValueRef};

/// What a value holds. The forms of one type, such as small and heap strings, are merged.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the variants are the ABI's types")]
pub enum Unpacked<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// Two's-complement words, least significant first.
    BigInt(&'a [i64]),
    Float(f64),
    /// Text that has not been checked for UTF-8.
    Str(&'a [u8]),
    Bytes(&'a [u8]),
    Pointer(Pointer),
    DataType(DataType),
    Device(Device),
    Shape(&'a [i64]),
    Tensor(&'a Tensor),
    /// A tensor object of another library, which has not been validated.
    ForeignTensor(&'a Object),
    LentTensor(&'a DLTensor),
    Moved(&'a MoveSlot),
    Function(&'a Function),
    Array(&'a Array),
    List(&'a List),
    Map(&'a Map),
    Error(&'a Object),
    Opaque(HostObject<'a>),
    Object(&'a Object),
    Unknown(i32),
}

/// A `PyObject*` that stays alive for `'a`. Another library may have left it null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct HostObject<'a>(*mut c_void, PhantomData<&'a Object>);

impl HostObject<'_> {
    /// The object's address.
    pub fn as_ptr(self) -> *mut c_void {
        self.0
    }
}

impl Unpacked<'_> {
    /// The error for [`Unpacked::Unknown`].
    #[cold]
    pub fn unknown(type_index: i32) -> Error {
        Error::value_error(format!("a value has the unknown type index {type_index}"))
    }
}

/// # Safety
/// `T` must be transparent over `Object`, and `object` must meet its invariant.
#[inline]
unsafe fn typed<T>(object: &Object) -> &T {
    // SAFETY: the caller's promise.
    unsafe { &*std::ptr::from_ref(object).cast() }
}

impl ValueRef {
    /// What the value holds. A null pointer of any type is `None`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn unpack(&self) -> Unpacked<'_> {
        let any = self.as_raw();
        // SAFETY: the type index says which part of the payload is set.
        unsafe {
            match any.type_index {
                index::NONE => Unpacked::None,
                index::INT => Unpacked::Int(any.payload.int),
                index::BOOL => Unpacked::Bool(any.payload.int != 0),
                index::FLOAT => Unpacked::Float(any.payload.float),
                index::TENSOR => match self.as_object() {
                    Some(object) if object.is_ours() => Unpacked::Tensor(typed(object)),
                    Some(object) => Unpacked::ForeignTensor(object),
                    None => Unpacked::None,
                },
                _ => self.unpack_rare(),
            }
        }
    }

    #[inline(never)]
    fn unpack_rare(&self) -> Unpacked<'_> {
        let any = self.as_raw();
        let known_object = matches!(
            any.type_index,
            index::OBJECT..=index::BIG_INT | index::DYN_OBJECT_BEGIN..
        );
        // SAFETY: the type index says which part of the payload is set and what it points at,
        // which lives as long as `self` is borrowed.
        unsafe {
            let small = || &any.payload.bytes[..any.small_len.min(7) as usize];
            let pointer = || any.payload.pointer;
            match any.type_index {
                index::OPAQUE_PTR => Unpacked::Pointer(Pointer(pointer().expose_provenance())),
                index::DATA_TYPE => Unpacked::DataType(any.payload.dtype.into()),
                index::DEVICE => Unpacked::Device(any.payload.device.into()),
                index::SMALL_STR => Unpacked::Str(small()),
                index::SMALL_BYTES => Unpacked::Bytes(small()),
                index::DL_TENSOR_PTR..=index::OBJECT_RVALUE_REF
                | index::OBJECT..=index::BIG_INT
                    if pointer().is_null() =>
                {
                    Unpacked::None
                }
                index::DL_TENSOR_PTR => Unpacked::LentTensor(&*pointer().cast()),
                index::RAW_STR => Unpacked::Str(CStr::from_ptr(pointer().cast()).to_bytes()),
                index::BYTE_ARRAY_PTR => Unpacked::Bytes(bytes(&*pointer().cast())),
                index::OBJECT_RVALUE_REF => Unpacked::Moved(&*pointer().cast()),
                unknown => match self.as_object() {
                    Some(object) if known_object => unpack_object(object),
                    _ => Unpacked::Unknown(unknown),
                },
            }
        }
    }

    /// The name of the value's type, as an error message would give it.
    pub fn type_name(&self) -> String {
        let name = match self.unpack() {
            Unpacked::None => "None",
            Unpacked::Bool(_) => "bool",
            Unpacked::Int(_) | Unpacked::BigInt(_) => "int",
            Unpacked::Float(_) => "float",
            Unpacked::Str(_) => "str",
            Unpacked::Bytes(_) => "bytes",
            Unpacked::Pointer(_) => "pointer",
            Unpacked::DataType(_) => "dtype",
            Unpacked::Device(_) => "device",
            Unpacked::Shape(_) => "shape",
            Unpacked::Tensor(_) | Unpacked::ForeignTensor(_) | Unpacked::LentTensor(_) => "tensor",
            Unpacked::Moved(_) => "moved value",
            Unpacked::Function(_) => "function",
            Unpacked::Array(_) => "sequence",
            Unpacked::List(_) => "list",
            Unpacked::Map(_) => "mapping",
            Unpacked::Error(_) => "error",
            Unpacked::Opaque(_) => {
                let instance = self.as_object().and_then(Object::proxied);
                instance.and_then(class_of).map_or("Python object", |class| class.name())
            }
            Unpacked::Object(object) => match class_of(object) {
                Some(class) => class.name(),
                None => ForeignType::of(object).map_or("object", ForeignType::key),
            },
            Unpacked::Unknown(index) => return format!("a value of unknown type index {index}"),
        };
        name.into()
    }
}

/// # Safety
/// `array` must describe bytes that live as long as it does.
unsafe fn bytes(array: &ByteArray) -> &[u8] {
    // SAFETY: the caller's promise.
    unsafe { slice_or_empty(array.data, array.size) }
}

fn unpack_object(object: &Object) -> Unpacked<'_> {
    // SAFETY: the object's type index and role say which cell it has.
    unsafe {
        match (object.type_index(), object.role()) {
            (index::STR, _) => Unpacked::Str(bytes(object.body())),
            (index::BYTES, _) => Unpacked::Bytes(bytes(object.body())),
            (index::SHAPE, _) => {
                let cell = object.body::<ShapeCell>();
                Unpacked::Shape(slice_or_empty(cell.data, cell.size))
            }
            (index::BIG_INT, _) => {
                let cell = object.body_ptr::<BigIntCell>();
                Unpacked::BigInt(slice_or_empty(cell.add(1).cast(), (*cell).size))
            }
            (index::TENSOR, Some(_)) => Unpacked::Tensor(typed(object)),
            (index::TENSOR, None) => Unpacked::ForeignTensor(object),
            (index::FUNCTION, _) => Unpacked::Function(typed(object)),
            (index::ARRAY, _) => Unpacked::Array(typed(object)),
            (index::LIST, _) => Unpacked::List(typed(object)),
            (index::OBJECT, Some(Role::MAP | Role::DICT)) => Unpacked::Map(typed(object)),
            (index::MAP | index::DICT, None) if tvm::is_loaded() => Unpacked::Map(typed(object)),
            (index::ERROR, _) => Unpacked::Error(object),
            (index::OPAQUE_PY_OBJECT, _) => {
                Unpacked::Opaque(HostObject(object.body::<OpaqueCell>().handle, PhantomData))
            }
            _ => Unpacked::Object(object),
        }
    }
}
