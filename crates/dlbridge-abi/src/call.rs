//! The call ABI of Apache TVM FFI 0.1.

use core::ffi::{c_int, c_void};
use core::sync::atomic::AtomicU64;

use crate::dlpack::{DLDataType, DLDevice};

/// Values of [`Any::type_index`], each with the part of the [`Payload`] that it uses.
pub mod type_index {
    /// No value.
    pub const NONE: i32 = 0;
    /// `int`.
    pub const INT: i32 = 1;
    /// `int`, 0 or 1.
    pub const BOOL: i32 = 2;
    /// `float`.
    pub const FLOAT: i32 = 3;
    /// `pointer`, which means nothing to the ABI.
    pub const OPAQUE_PTR: i32 = 4;
    /// `dtype`.
    pub const DATA_TYPE: i32 = 5;
    /// `device`.
    pub const DEVICE: i32 = 6;
    /// `pointer` to a borrowed `DLTensor`.
    pub const DL_TENSOR_PTR: i32 = 7;
    /// `pointer` to a borrowed C string.
    pub const RAW_STR: i32 = 8;
    /// `pointer` to a borrowed [`ByteArray`](super::ByteArray).
    pub const BYTE_ARRAY_PTR: i32 = 9;
    /// `pointer` to a slot whose object the callee may take.
    pub const OBJECT_RVALUE_REF: i32 = 10;
    /// Up to 7 `bytes` of text.
    pub const SMALL_STR: i32 = 11;
    /// Up to 7 `bytes`.
    pub const SMALL_BYTES: i32 = 12;
    /// A marker of structural rewriting.
    pub const UNCHANGED: i32 = 13;
    /// An object of no public type. This and every higher index is reference counted.
    pub const OBJECT: i32 = 64;
    /// An object with a [`ByteArray`](super::ByteArray) of text.
    pub const STR: i32 = 65;
    /// An object with a [`ByteArray`](super::ByteArray).
    pub const BYTES: i32 = 66;
    /// An object with an [`ErrorCell`](super::ErrorCell).
    pub const ERROR: i32 = 67;
    /// An object with a [`FunctionCell`](super::FunctionCell).
    pub const FUNCTION: i32 = 68;
    /// An object with a [`ShapeCell`](super::ShapeCell).
    pub const SHAPE: i32 = 69;
    /// An object with a `DLTensor`.
    pub const TENSOR: i32 = 70;
    /// An immutable object with a [`SeqCell`](super::SeqCell).
    pub const ARRAY: i32 = 71;
    /// An immutable map, which has no C layout.
    pub const MAP: i32 = 72;
    /// A loaded module, which has no C layout.
    pub const MODULE: i32 = 73;
    /// An object with an [`OpaqueCell`](super::OpaqueCell) that holds a `PyObject*`.
    pub const OPAQUE_PY_OBJECT: i32 = 74;
    /// A mutable object with a [`SeqCell`](super::SeqCell).
    pub const LIST: i32 = 75;
    /// A mutable map, which has no C layout.
    pub const DICT: i32 = 76;
    /// A marker of structural visiting.
    pub const VISIT_INTERRUPT: i32 = 77;
    /// An object with a [`BigIntCell`](super::BigIntCell).
    pub const BIG_INT: i32 = 78;
    /// The first index that is assigned at run time.
    pub const DYN_OBJECT_BEGIN: i32 = 128;
}

/// Asks a [`Deleter`] to destroy the object's contents.
pub const DELETE_STRONG: c_int = 1 << 0;
/// Asks a [`Deleter`] to free the object's memory.
pub const DELETE_WEAK: c_int = 1 << 1;

/// Asks [`ErrorCell::update_backtrace`] to replace the text.
pub const BACKTRACE_REPLACE: i32 = 0;
/// Asks [`ErrorCell::update_backtrace`] to append to the text.
pub const BACKTRACE_APPEND: i32 = 1;

/// Ends an object's life, in one step or two; see [`DELETE_STRONG`] and [`DELETE_WEAK`].
pub type Deleter = unsafe extern "C" fn(*mut ObjectHeader, c_int);

/// A call: the function object, the arguments and their count, and where the result goes.
///
/// It returns 0, or -1 after leaving an error in the thread's error slot.
pub type SafeCall = unsafe extern "C" fn(*mut c_void, *const Any, i32, *mut Any) -> c_int;

/// Any value, in 16 bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Any {
    /// One of [`type_index`], or an index assigned at run time.
    pub type_index: i32,
    /// The length of a small string or small bytes, and otherwise 0.
    pub small_len: u32,
    /// The contents. Bytes that the type does not use are 0.
    pub payload: Payload,
}

/// The contents of an [`Any`].
#[repr(C)]
#[derive(Clone, Copy)]
pub union Payload {
    /// An integer or a boolean.
    pub int: i64,
    /// A float.
    pub float: f64,
    /// A pointer that is not reference counted.
    pub pointer: *mut c_void,
    /// A reference-counted object.
    pub object: *mut ObjectHeader,
    /// A data type.
    pub dtype: DLDataType,
    /// A device.
    pub device: DLDevice,
    /// Small text or bytes, followed by a 0.
    pub bytes: [u8; 8],
}

/// The start of every object. The cell of its type follows directly.
#[repr(C)]
#[derive(Debug)]
pub struct ObjectHeader {
    /// Strong references in the low half and weak ones in the high half. The strong references
    /// together count as one weak one.
    pub ref_counts: AtomicU64,
    /// As in [`Any::type_index`].
    pub type_index: i32,
    /// Always 0.
    pub padding: u32,
    /// Null for an object that is never freed.
    pub deleter: Option<Deleter>,
}

/// What lies directly in front of every object.
#[repr(C)]
#[derive(Debug)]
pub struct AllocHeader {
    /// Frees the allocation. Null when the object's deleter does that itself.
    pub delete_space: Option<unsafe extern "C" fn(*mut c_void)>,
}

/// Borrowed bytes, and the cell of strings and bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ByteArray {
    /// The first byte.
    pub data: *const u8,
    /// How many there are.
    pub size: usize,
}

/// The cell of a shape.
#[repr(C)]
#[derive(Debug)]
pub struct ShapeCell {
    /// The first size.
    pub data: *const i64,
    /// How many there are.
    pub size: usize,
}

/// The cell of an array or a list.
#[repr(C)]
#[derive(Debug)]
pub struct SeqCell {
    /// The elements, which the cell owns.
    pub data: *mut Any,
    /// How many are in use.
    pub size: i64,
    /// How many fit.
    pub capacity: i64,
    /// Frees `data`. Null when `data` is part of the object.
    pub data_deleter: Option<unsafe extern "C" fn(*mut c_void)>,
}

/// The cell of an integer that does not fit 64 bits.
///
/// The words follow it: two's complement, least significant first, and no more than needed.
#[repr(C)]
#[derive(Debug)]
pub struct BigIntCell {
    /// How many `i64` words follow.
    pub size: usize,
}

/// The cell of an error.
#[repr(C)]
#[derive(Debug)]
pub struct ErrorCell {
    /// The name of the Python exception that fits.
    pub kind: ByteArray,
    /// What went wrong.
    pub message: ByteArray,
    /// One frame per line, innermost first.
    pub backtrace: ByteArray,
    /// Changes `backtrace`; see [`BACKTRACE_REPLACE`] and [`BACKTRACE_APPEND`].
    pub update_backtrace: Option<unsafe extern "C" fn(*mut ObjectHeader, *const ByteArray, i32)>,
    /// The error that led to this one, owned, or null.
    pub cause_chain: *mut ObjectHeader,
    /// Any object that travels with the error, owned, or null.
    pub extra_context: *mut ObjectHeader,
}

/// The cell of a function.
#[repr(C)]
#[derive(Debug)]
pub struct FunctionCell {
    /// Calls the function.
    pub safe_call: SafeCall,
    /// An entry that throws C++ exceptions, or null.
    pub cpp_call: *mut c_void,
}

/// The cell of an object that wraps another runtime's object.
#[repr(C)]
#[derive(Debug)]
pub struct OpaqueCell {
    /// The wrapped object.
    pub handle: *mut c_void,
}
