//! What a handler needs of XLA's FFI, API 0.5.
//!
//! Every struct begins with its size and a list of extensions. XLA only appends fields, so a
//! struct that XLA makes may be declared up to the last field that is used.

use core::ffi::{c_char, c_int, c_void};
use core::marker::{PhantomData, PhantomPinned};

/// The major version that these types describe.
pub const API_MAJOR: c_int = 0;
/// The minor version that these types describe.
pub const API_MINOR: c_int = 5;

/// The [`Extension::kind`] of a [`MetadataExtension`].
pub const EXTENSION_METADATA: c_int = 1;
/// The bit of [`Metadata::traits`] by which XLA may record a handler's work in a command buffer.
pub const TRAIT_CAPTURABLE: u32 = 1;
/// The kind of an argument or result that is a [`Buffer`].
pub const KIND_BUFFER: c_int = 1;
/// The kind of an attribute that is [`Numbers`].
pub const KIND_NUMBERS: c_int = 1;
/// The kind of an attribute that is a [`Scalar`].
pub const KIND_SCALAR: c_int = 3;
/// The kind of an attribute that is [`Text`].
pub const KIND_TEXT: c_int = 4;

/// Values of [`Buffer::dtype`] and [`Scalar::dtype`], for types of whole bytes.
#[allow(missing_docs, reason = "the names are XLA's")]
pub mod data_type {
    use core::ffi::c_int;

    pub const PRED: c_int = 1;
    pub const S8: c_int = 2;
    pub const S16: c_int = 3;
    pub const S32: c_int = 4;
    pub const S64: c_int = 5;
    pub const U8: c_int = 6;
    pub const U16: c_int = 7;
    pub const U32: c_int = 8;
    pub const U64: c_int = 9;
    pub const F16: c_int = 10;
    pub const F32: c_int = 11;
    pub const F64: c_int = 12;
    pub const C64: c_int = 15;
    pub const BF16: c_int = 16;
    pub const C128: c_int = 18;
    pub const F8E5M2: c_int = 19;
    pub const F8E4M3FN: c_int = 20;
    pub const F8E4M3B11FNUZ: c_int = 23;
    pub const F8E5M2FNUZ: c_int = 24;
    pub const F8E4M3FNUZ: c_int = 25;
    pub const F8E4M3: c_int = 28;
    pub const F8E3M4: c_int = 29;
    pub const F8E8M0FNU: c_int = 33;
}

/// Serves one call, or one query for metadata. It returns null, or an error that XLA frees.
pub type Handler = unsafe extern "C" fn(*mut CallFrame) -> *mut Error;

/// An error, which only XLA can make or read.
#[repr(C)]
pub struct Error([u8; 0], PhantomData<(*mut u8, PhantomPinned)>);

/// A link in a struct's list of extensions.
#[repr(C)]
#[derive(Debug)]
pub struct Extension {
    /// The size in bytes.
    pub struct_size: usize,
    /// Which struct this is the start of.
    pub kind: c_int,
    /// The next link, or null.
    pub next: *mut Extension,
}

/// Turns a call into a query, which XLA makes when the handler is registered.
#[repr(C)]
#[derive(Debug)]
pub struct MetadataExtension {
    /// Its kind is [`EXTENSION_METADATA`].
    pub base: Extension,
    /// Where the answer goes.
    pub metadata: *mut Metadata,
}

/// The start of what a handler says about itself.
#[repr(C)]
#[derive(Debug)]
pub struct Metadata {
    /// The size in bytes.
    pub struct_size: usize,
    /// The version that the handler speaks.
    pub api_version: ApiVersion,
    /// Promises that let XLA capture the handler's device work, as bits.
    pub traits: u32,
}

/// A version of this API.
#[repr(C)]
#[derive(Debug)]
pub struct ApiVersion {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// Changes when a layout does.
    pub major: c_int,
    /// Changes when something is appended.
    pub minor: c_int,
}

/// A dense tensor, in the layout that the program asked for.
#[repr(C)]
#[derive(Debug)]
pub struct Buffer {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// One of [`data_type`], or another of XLA's types.
    pub dtype: c_int,
    /// The first element.
    pub data: *mut c_void,
    /// The number of axes.
    pub rank: i64,
    /// The size of each axis.
    pub dims: *mut i64,
}

/// An attribute that is one number.
#[repr(C)]
#[derive(Debug)]
pub struct Scalar {
    /// As in [`Buffer::dtype`].
    pub dtype: c_int,
    /// The number.
    pub value: *mut c_void,
}

/// An attribute that is an array.
#[repr(C)]
#[derive(Debug)]
pub struct Numbers {
    /// As in [`Buffer::dtype`].
    pub dtype: c_int,
    /// How many there are.
    pub count: usize,
    /// The first of them.
    pub data: *mut c_void,
}

/// An attribute that is a string.
#[repr(C)]
#[derive(Debug)]
pub struct Text {
    /// The first byte.
    pub data: *const c_char,
    /// The number of bytes.
    pub len: usize,
}

/// A call's arguments, or its results.
#[repr(C)]
#[derive(Debug)]
pub struct Operands {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// How many there are.
    pub count: i64,
    /// What each item points at, such as [`KIND_BUFFER`].
    pub kinds: *mut c_int,
    /// The operands.
    pub items: *mut *mut c_void,
}

/// A call's attributes, sorted by name.
#[repr(C)]
#[derive(Debug)]
pub struct Attributes {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// How many there are.
    pub count: i64,
    /// What each item points at, such as [`KIND_SCALAR`].
    pub kinds: *mut c_int,
    /// Each points at the address and length of a name.
    pub names: *mut *mut c_void,
    /// The attributes.
    pub items: *mut *mut c_void,
}

/// The start of a handler's one argument.
#[repr(C)]
#[derive(Debug)]
pub struct CallFrame {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// XLA's functions. It may be null in a query.
    pub api: *const Api,
    /// The handle that those functions know this call by.
    pub context: *mut c_void,
    /// Which stage of the execution this is.
    pub stage: c_int,
    /// The inputs, which must not be written.
    pub arguments: Operands,
    /// The outputs, which XLA has allocated.
    pub results: Operands,
    /// The constants of the call site.
    pub attributes: Attributes,
}

/// The argument of [`Api::error_create`].
#[repr(C)]
#[derive(Debug)]
pub struct ErrorCreateArgs {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// A C string, which XLA copies.
    pub message: *const c_char,
    /// A canonical status code.
    pub code: c_int,
}

/// The argument of a function that tells one thing about a call.
#[repr(C)]
#[derive(Debug)]
pub struct GetArgs<T> {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// From [`CallFrame::context`].
    pub context: *mut c_void,
    /// Where the answer goes.
    pub answer: T,
}

/// Tells one thing about a call. It returns null, or an error that the caller owns.
pub type Getter<T> = unsafe extern "C" fn(*mut GetArgs<T>) -> *mut Error;

/// The start of XLA's table of functions. An old release may end before `device_ordinal_get`.
#[repr(C)]
#[derive(Debug)]
pub struct Api {
    /// The size in bytes.
    pub struct_size: usize,
    /// A list, or null.
    pub extensions: *mut Extension,
    /// XLA's own version.
    pub api_version: ApiVersion,
    /// For handlers that are built with XLA.
    pub internal_api: *const c_void,
    /// Makes an error for a handler to return.
    pub error_create: unsafe extern "C" fn(*mut ErrorCreateArgs) -> *mut Error,
    _errors_and_handlers: [*const c_void; 3],
    /// The stream that the call's work must be queued on.
    pub stream_get: Getter<*mut c_void>,
    _state_memory_and_threads: [*const c_void; 12],
    /// The index of the call's device.
    pub device_ordinal_get: Getter<i32>,
}
