//! NumPy's structs and numbers, which are the same in 1.x and 2.x.

use std::ffi::{c_char, c_int, c_long, c_void};

use dlbridge_abi::dlpack::type_code as code;
use dlbridge_core::DataType;
use pyo3::ffi::{PyObject, PyTypeObject};

#[repr(C)]
pub(super) struct Array {
    pub head: PyObject,
    pub data: *mut c_void,
    pub rank: c_int,
    pub shape: *mut isize,
    pub strides: *mut isize,
    pub base: *mut PyObject,
    pub descriptor: *mut Descriptor,
    pub flags: c_int,
    pub weak_references: *mut PyObject,
    /// What the buffer protocol has cached.
    pub buffer_info: *mut c_void,
    /// The allocator, in an array that owns its data.
    pub memory_handler: *mut PyObject,
}

#[repr(C)]
pub(super) struct Descriptor {
    head: PyObject,
    scalar_type: *mut PyTypeObject,
    kind: c_char,
    letter: c_char,
    pub byte_order: u8,
    unused: c_char,
    pub type_number: c_int,
}

/// `PyDataMem_Handler`, with the fields of its allocator.
#[repr(C)]
pub(super) struct Handler {
    pub name: [c_char; 127],
    pub version: u8,
    pub context: *mut c_void,
    pub malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    pub calloc: unsafe extern "C" fn(*mut c_void, usize, usize) -> *mut c_void,
    pub realloc: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void,
    pub free: unsafe extern "C" fn(*mut c_void, *mut c_void, usize),
}

pub(super) const C_CONTIGUOUS: c_int = 0x1;
pub(super) const F_CONTIGUOUS: c_int = 0x2;
pub(super) const OWNS_DATA: c_int = 0x4;
pub(super) const ALIGNED: c_int = 0x100;
pub(super) const WRITEABLE: c_int = 0x400;
/// On the results of `broadcast_arrays`, which NumPy means to make read-only.
pub(super) const WARNS_ON_WRITE: c_int = 1 << 31;

pub(super) const TYPE_COUNT: usize = 24;

/// The dtype of each of NumPy's type numbers.
pub(super) static DTYPES: [Option<DataType>; TYPE_COUNT] = {
    const fn of(code: u8, bits: u32) -> Option<DataType> {
        Some(DataType::new(code, bits as u8, 1))
    }
    let mut dtypes = [None; TYPE_COUNT];
    let integer_bits = [8, 16, 32, c_long::BITS, 64];
    let mut index = 0;
    while index < integer_bits.len() {
        dtypes[1 + 2 * index] = of(code::INT, integer_bits[index]);
        dtypes[2 + 2 * index] = of(code::UINT, integer_bits[index]);
        index += 1;
    }
    dtypes[0] = of(code::BOOL, 8);
    (dtypes[23], dtypes[11], dtypes[12]) =
        (of(code::FLOAT, 16), of(code::FLOAT, 32), of(code::FLOAT, 64));
    (dtypes[14], dtypes[15]) = (of(code::COMPLEX, 64), of(code::COMPLEX, 128));
    dtypes
};

/// The first of NumPy's type numbers for `dtype`.
#[inline(always)]
pub(super) fn type_number(dtype: DataType) -> Option<usize> {
    /// Indexed by DLPack's type code, and then by the base-2 logarithm of the width in bits.
    static NUMBERS: [[u8; 8]; 8] = {
        let (mut numbers, mut number) = ([[u8::MAX; 8]; 8], TYPE_COUNT);
        while number > 0 {
            number -= 1;
            if let Some(dtype) = DTYPES[number] {
                numbers[dtype.code() as usize][dtype.bits().ilog2() as usize] = number as u8;
            }
        }
        numbers
    };
    let by_width = NUMBERS.get(usize::from(dtype.code()))?;
    let number = usize::from(*by_width.get(dtype.bits().trailing_zeros() as usize)?);
    (*DTYPES.get(number)? == Some(dtype)).then_some(number)
}
