//! NumPy's C API, found at run time, and its array struct, which is the same in 1.x and 2.x.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr;

use dlbridge_abi::dlpack::{DLTensor, FLAG_READ_ONLY, type_code as code};
use dlbridge_core::internal::{Hooks, MAX_RANK, Read, Spec};
use dlbridge_core::{DataType, Device, Error, Result, Tensor, TensorRef};
use pyo3::ffi::{PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::convert::Frame;
use crate::cpython::{capsule_pointer, loaded_module, owned};
use crate::exception::{Lift, fetch};
use crate::frameworks::lookup;
use crate::tensor::buffer::{self, byte_strides, element_stride};
use crate::tensor::{as_native, share_with, tuned_routes_allowed};
use crate::thread::Held;
use crate::{Obj, PyClass};

#[repr(C)]
struct Array {
    base: PyObject,
    data: *mut c_void,
    rank: c_int,
    shape: *mut isize,
    strides: *mut isize,
    owner: *mut PyObject,
    descriptor: *const Descriptor,
    flags: c_int,
}

#[repr(C)]
struct Descriptor {
    base: PyObject,
    scalar_type: *mut PyTypeObject,
    kind: c_char,
    letter: c_char,
    byte_order: u8,
    unused: c_char,
    type_number: c_int,
}

const WRITEABLE: c_int = 0x400;
/// On the results of `broadcast_arrays`, which NumPy means to make read-only.
const WARNS_ON_WRITE: c_int = 1 << 31;

/// The dtype of each of NumPy's type numbers.
static DTYPES: [Option<DataType>; 24] = {
    const fn of(code: u8, bits: u32) -> Option<DataType> {
        Some(DataType::new(code, bits as u8, 1))
    }
    let mut dtypes = [None; 24];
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

type NewFromDescr = unsafe extern "C" fn(
    *mut PyTypeObject,
    *mut PyObject,
    c_int,
    *const usize,
    *const isize,
    *mut c_void,
    c_int,
    *mut PyObject,
) -> *mut PyObject;

pub(super) struct Api {
    array_class: Held,
    descr_from_type: unsafe extern "C" fn(c_int) -> *mut PyObject,
    new_from_descr: NewFromDescr,
    set_base_object: unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> c_int,
    /// Whether reading the struct has been seen to agree with the buffer protocol.
    struct_is_known: bool,
}

static API: PyOnceLock<Api> = PyOnceLock::new();

#[inline(always)]
pub(in crate::frameworks) fn is_array_class(class: &PyClass<'_>) -> bool {
    API.get(class.py()).is_some_and(|api| api.array_class.as_ptr() == class.as_ptr())
}

impl Api {
    #[inline]
    pub fn get(py: Python<'_>) -> Result<&'static Self> {
        API.get_or_try_init(py, || Self::load(py))
    }

    #[cold]
    fn load(py: Python<'_>) -> Result<Self> {
        let array_class = lookup(py, "numpy", "ndarray")?;
        let unknown =
            || Error::new("ImportError", "this NumPy has a C API that dlbridge does not know");
        let module = match loaded_module(py, "numpy._core._multiarray_umath")? {
            Some(module) => module,
            None => loaded_module(py, "numpy.core._multiarray_umath")?.ok_or_else(unknown)?,
        };
        let table =
            capsule_pointer(&module.getattr("_ARRAY_API").lift(py)?, None).ok_or_else(unknown)?;
        // SAFETY: the table starts with its ABI version, which fixes the other entries' places.
        let mut api = unsafe {
            let entry = |index| table.cast::<*const ()>().add(index).read();
            if !matches!(
                transmute::<*const (), unsafe extern "C" fn() -> c_uint>(entry(0))() >> 24,
                1 | 2
            ) {
                return Err(unknown());
            }
            Self {
                array_class: Held::new(array_class),
                descr_from_type: transmute::<*const (), unsafe extern "C" fn(_) -> _>(entry(45)),
                new_from_descr: transmute::<*const (), NewFromDescr>(entry(94)),
                set_base_object: transmute::<*const (), unsafe extern "C" fn(_, _) -> _>(entry(
                    282,
                )),
                struct_is_known: tuned_routes_allowed(),
            }
        };
        api.struct_is_known = api.struct_is_known && api.agrees_with_buffer_protocol(py)?;
        Ok(api)
    }

    fn agrees_with_buffer_protocol(&self, py: Python<'_>) -> Result<bool> {
        let sample = lookup(py, "numpy", "zeros")?
            .call1(((2, 3), "int16"))
            .and_then(|zeros| zeros.getattr("T"))
            .lift(py)?;
        let facts =
            |tensor: Tensor| (tensor.to_string(), tensor.data_ptr(), tensor.strides().to_vec());
        let ours = self.import(&sample).ok().flatten().map(facts);
        Ok(ours.is_some() && ours == buffer::import(&sample).ok().map(facts))
    }

    /// Passes a description of `array` to `build`, unless that needs the slower route.
    #[inline(always)]
    fn describe<R>(
        &self,
        array: &Obj<'_>,
        build: impl FnOnce(&Spec) -> Read<R>,
    ) -> Read<Option<R>> {
        // SAFETY: both are live classes.
        let is_array = || unsafe {
            let (class, expected) = (array.get_type_ptr(), self.array_class.as_ptr().cast());
            class == expected || pyo3::ffi::PyType_IsSubtype(class, expected) != 0
        };
        if !self.struct_is_known || !is_array() {
            return Ok(None);
        }
        // SAFETY: the object is an array, and no Python runs while its fields are in use.
        let (fields, descriptor) = unsafe {
            let fields = &*array.as_ptr().cast::<Array>();
            (fields, &*fields.descriptor)
        };
        let foreign_order = if cfg!(target_endian = "little") { b'>' } else { b'<' };
        let rank = fields.rank as usize;
        let dtype = match DTYPES.get(descriptor.type_number as usize) {
            Some(&Some(dtype)) if descriptor.byte_order != foreign_order && rank <= MAX_RANK => {
                dtype
            }
            _ => return Ok(None),
        };
        let mut strides = [MaybeUninit::<i64>::uninit(); MAX_RANK];
        for (axis, stride) in strides[..rank].iter_mut().enumerate() {
            // SAFETY: both arrays have `rank` entries.
            let (bytes, size) = unsafe { (*fields.strides.add(axis), *fields.shape.add(axis)) };
            let Some(elements) = element_stride(bytes, size, isize::from(dtype.bits() / 8)) else {
                return Ok(None);
            };
            stride.write(elements);
        }
        let dl = DLTensor {
            data: fields.data,
            device: Device::CPU.into(),
            ndim: fields.rank,
            dtype: dtype.into(),
            shape: fields.shape.cast(),
            strides: strides.as_mut_ptr().cast(),
            byte_offset: 0,
        };
        let flags = if fields.flags & (WRITEABLE | WARNS_ON_WRITE) == WRITEABLE {
            0
        } else {
            FLAG_READ_ONLY
        };
        build(&Spec { origin: array.as_ptr().cast(), hooks: Some(&HOOKS), ..Spec::new(dl, flags) })
            .map(Some)
    }

    #[inline(always)]
    fn import(&self, array: &Obj<'_>) -> Read<Option<Tensor>> {
        // SAFETY: an array keeps its memory in place while others refer to it.
        self.describe(array, |spec| unsafe { Tensor::wrap(*spec, Held::new(array.clone())) })
    }

    #[inline]
    pub fn builtin_descriptor<'py>(
        &self,
        py: Python<'py>,
        dtype: DataType,
    ) -> Result<Option<Obj<'py>>> {
        let type_number = DTYPES.iter().position(|known| *known == Some(dtype));
        // SAFETY: the function takes a type number and returns a new reference.
        type_number
            .map(|number| unsafe { owned(py, (self.descr_from_type)(number as c_int)) })
            .transpose()
    }

    /// An array on the memory of `tensor`, which is on the host and has `descriptor`'s dtype.
    #[inline]
    pub fn new_array<'py>(&self, tensor: &Tensor, descriptor: Obj<'py>) -> Result<Obj<'py>> {
        let py = descriptor.py();
        let owner = as_native(py, tensor)?;
        let mut strides = [MaybeUninit::uninit(); MAX_RANK];
        strides
            .iter_mut()
            .zip(byte_strides(tensor))
            .for_each(|(place, stride)| _ = place.write(stride));
        // Given null, NumPy would allocate.
        let data =
            if tensor.is_empty() { ptr::dangling_mut::<u128>().cast() } else { tensor.data_ptr() };
        let (rank, flags) =
            (tensor.rank() as c_int, if tensor.is_read_only() { 0 } else { WRITEABLE });
        // SAFETY: the layout is the tensor's, which `owner` keeps alive. The two calls take over
        // the references to the descriptor and the owner.
        unsafe {
            let (class, shape) = (self.array_class.as_ptr().cast(), tensor.shape().as_ptr());
            let array = (self.new_from_descr)(
                class,
                descriptor.into_ptr(),
                rank,
                shape,
                strides.as_ptr().cast(),
                data,
                flags,
                ptr::null_mut(),
            );
            let array = owned(py, array)?;
            if (self.set_base_object)(array.as_ptr(), owner.into_ptr()) == 0 {
                Ok(array)
            } else {
                Err(fetch(py))
            }
        }
    }
}

static HOOKS: Hooks = Hooks { share, on_write: None };

extern "C" fn share(tensor: &TensorRef, shared: &mut Option<Tensor>) -> Option<Error> {
    share_with(tensor, shared, |array, _| Ok(Held::new(array.clone())))
}

pub(super) fn borrow<'a>(array: &'a Obj<'a>, frame: &Frame<'a>) -> Read<Option<&'a TensorRef>> {
    // SAFETY: the array lives as long as the frame, and keeps its memory in place.
    Api::get(array.py())?
        .describe(array, |spec| unsafe { TensorRef::borrow(spec, frame.scratch()) })
}

#[inline(always)]
pub(super) fn import(array: &Obj<'_>) -> Read<Option<Tensor>> {
    Api::get(array.py())?.import(array)
}
