//! Values of any type, borrowed and owned.
#![allow(unsafe_code)]

pub(crate) mod container;
pub(crate) mod held;
pub(crate) mod instance;
mod make;
mod opaque;
mod unpack;

use std::ffi::c_void;
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;

use dlbridge_abi::call::{Any, Payload, type_index};

pub use self::opaque::Opaque;
pub use self::unpack::{HostObject, Unpacked};
use crate::convert::{Packer, read_value};
use crate::object::Object;
use crate::{Error, FromValue, IntoValue, Result};

/// A borrowed value of any type, always seen as `&ValueRef`.
///
/// It is to [`Value`] what `str` is to `String`. It may also point at memory that its caller
/// lends only for the length of a call.
#[repr(transparent)]
pub struct ValueRef(Words);

/// An [`Any`] as two words, which the compiler keeps in registers. It would copy an `Any` with one
/// wide load, and that stalls the processor if narrower stores have just written it.
#[repr(C)]
#[derive(Clone, Copy)]
struct Words(u64, MaybeUninit<*mut c_void>);

impl Words {
    #[inline(always)]
    const fn of(any: Any) -> Self {
        // SAFETY: the first word is an `Any`'s two integers, and the second may hold anything.
        unsafe { std::mem::transmute(any) }
    }
}

// SAFETY: what a value points at is immutable, or changes atomically or under a lock.
unsafe impl Send for ValueRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for ValueRef {}

/// An owned value of any type. Cloning shares it.
///
/// ```
/// use dlbridge::{Result, Value};
///
/// let value = Value::new((1, "two"))?;
/// assert_eq!(value.get::<(u8, String)>()?, (1, "two".into()));
/// # Result::<()>::Ok(())
/// ```
#[repr(transparent)]
pub struct Value(ValueRef);

/// Bytes, which Python sees as `bytes`. A `Vec<u8>` would be a list of numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bytes(pub Vec<u8>);

/// The sizes of a tensor's axes, which Python sees as a tuple of ints.
///
/// The sizes are signed, as the call ABI's are. To take a shape that a tensor can have, ask for a
/// `Vec<usize>`.
///
/// ```
/// use dlbridge::{Shape, Tensor};
///
/// assert_eq!(Shape::from(Tensor::zeros::<f32>([2, 3])?.shape()), Shape(vec![2, 3]));
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape(pub Vec<i64>);

/// An address that dlbridge never follows, which Python sees as a `ctypes.c_void_p`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pointer(pub usize);

impl ValueRef {
    /// # Safety
    /// `any` must be valid under the call ABI for as long as it is borrowed.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_raw(any: &Any) -> &Self {
        // SAFETY: it has the layout of an `Any`.
        unsafe { &*std::ptr::from_ref(any).cast() }
    }

    /// # Safety
    /// As for [`ValueRef::from_raw`], for each value.
    #[inline]
    pub(crate) unsafe fn from_raw_slice(values: &[Any]) -> &[Self] {
        // SAFETY: it has the layout of an `Any`.
        unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), values.len()) }
    }

    /// The ABI's form of the value, still borrowed.
    #[doc(hidden)]
    #[inline]
    pub fn as_raw(&self) -> &Any {
        // SAFETY: the words are an `Any`'s.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }

    /// The object, if the value is reference counted.
    #[doc(hidden)]
    #[inline]
    pub fn as_object(&self) -> Option<&Object> {
        if self.as_raw().type_index < type_index::OBJECT {
            return None;
        }
        // SAFETY: the payload is a pointer to an object or null, which is how `Option<Object>`
        // is laid out.
        unsafe { (*(&raw const self.0.1).cast::<Option<Object>>()).as_ref() }
    }

    /// The value's raw fields. Two values have the same ones if they are the same scalar or point
    /// at the same object.
    pub(crate) fn bits(&self) -> (i32, u32, i64) {
        let any = self.as_raw();
        // SAFETY: the ABI zeroes the bytes that a type does not use.
        (any.type_index, any.small_len, unsafe { any.payload.int })
    }

    /// Whether this is Python's `None`.
    #[inline]
    pub fn is_none(&self) -> bool {
        matches!(self.unpack(), Unpacked::None)
    }

    /// Converts to a Rust type.
    pub fn get<T: for<'a> FromValue<'a>>(&self) -> Result<T> {
        read_value(self).map_err(|mismatch| mismatch.about("the value"))
    }

    /// An owned value: objects are shared, lent text is copied, and a moved value is taken.
    ///
    /// A lent `DLTensor*` is an error, because its memory cannot be kept.
    pub fn to_value(&self) -> Result<Value> {
        if let Some(object) = self.as_object() {
            return Ok(object.clone().into());
        }
        match self.unpack() {
            Unpacked::Str(text) => Value::text(text),
            Unpacked::Bytes(bytes) => Value::bytes(bytes),
            Unpacked::Moved(slot) => slot.take(),
            Unpacked::LentTensor(_) => Err(Error::keeps_lent_tensor()),
            Unpacked::Unknown(index) => Err(Unpacked::unknown(index)),
            Unpacked::None => Ok(Value::NONE),
            _ => Ok(Value(Self(self.0))),
        }
    }
}

impl Value {
    /// Python's `None`.
    pub const NONE: Self = Self::plain(type_index::NONE, Payload { int: 0 });

    /// Converts from a Rust type.
    pub fn new(value: impl IntoValue) -> Result<Self> {
        value.into_value(Packer::new())?.into_value()
    }

    /// Like [`Value::new`], for a result that the host turns into its own objects at once.
    pub(crate) fn for_host(value: impl IntoValue) -> Result<Self> {
        value.into_value(Packer::for_host())?.into_value()
    }

    /// A value that owns nothing.
    #[inline]
    const fn plain(type_index: i32, payload: Payload) -> Self {
        Self(ValueRef(Words::of(Any { type_index, small_len: 0, payload })))
    }

    /// Takes over a value of the call ABI.
    ///
    /// # Safety
    /// `any` must be valid, and the caller must own it. It must not point at lent memory.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn steal(any: Any) -> Self {
        Self(ValueRef(Words::of(any)))
    }

    /// Gives the value away in the ABI's form.
    #[doc(hidden)]
    #[inline]
    pub fn into_raw(self) -> Any {
        *ManuallyDrop::new(self).as_raw()
    }

    /// The object, if the value is reference counted.
    #[doc(hidden)]
    #[inline]
    pub fn into_object(self) -> Result<Object, Self> {
        match self.as_object().map(Object::as_raw) {
            Some(header) => {
                std::mem::forget(self);
                // SAFETY: the forgotten value owned a reference to this object.
                Ok(unsafe { Object::steal(header).unwrap_unchecked() })
            }
            None => Err(self),
        }
    }

    #[inline]
    pub(crate) fn as_refs(values: &[Self]) -> &[ValueRef] {
        // SAFETY: the type is transparent.
        unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), values.len()) }
    }

    /// Reads an attribute of the host object that the value wraps, if it wraps one.
    pub(crate) fn attribute(value: &ValueRef, name: &str) -> Result<Option<Self>> {
        match value.unpack() {
            Unpacked::Opaque(object) => crate::process::host::attribute(object, name),
            _ => Ok(None),
        }
    }
}

impl Object {
    /// Lends the object as a value, without touching its count.
    #[inline]
    pub fn with_value<R>(&self, body: impl FnOnce(&ValueRef) -> R) -> R {
        body(&ManuallyDrop::new(Value::plain(self.type_index(), Payload { object: self.as_raw() })))
    }
}

#[doc(hidden)]
impl From<Object> for Value {
    #[inline]
    fn from(object: Object) -> Self {
        Self::plain(object.type_index(), Payload { object: object.into_raw() })
    }
}

/// A size beyond `i64::MAX`, which no tensor has, is clamped to `i64::MAX`.
impl From<&[usize]> for Shape {
    fn from(sizes: &[usize]) -> Self {
        Self(sizes.iter().map(|&size| size.try_into().unwrap_or(i64::MAX)).collect())
    }
}

impl Pointer {
    /// The address as a pointer.
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

impl Deref for Value {
    type Target = ValueRef;

    #[inline]
    fn deref(&self) -> &ValueRef {
        &self.0
    }
}

impl Default for Value {
    fn default() -> Self {
        Self::NONE
    }
}

impl Clone for Value {
    #[inline]
    fn clone(&self) -> Self {
        std::mem::forget(self.as_object().cloned());
        Self(ValueRef(self.0.0))
    }
}

impl Drop for Value {
    #[inline]
    fn drop(&mut self) {
        if let Some(object) = self.as_object() {
            // SAFETY: an owned value holds one strong reference, and is not used again.
            drop(unsafe { Object::steal(object.as_raw()) });
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for ValueRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.unpack() {
            Unpacked::None => f.write_str("None"),
            Unpacked::Bool(value) => f.write_str(if value { "True" } else { "False" }),
            Unpacked::Int(value) => value.fmt(f),
            Unpacked::Float(value) => value.fmt(f),
            Unpacked::Str(text) => write!(f, "'{}'", String::from_utf8_lossy(text).escape_debug()),
            Unpacked::Bytes(bytes) => write!(f, "b'{}'", bytes.escape_ascii()),
            _ => write!(f, "<{}>", self.type_name()),
        }
    }
}
