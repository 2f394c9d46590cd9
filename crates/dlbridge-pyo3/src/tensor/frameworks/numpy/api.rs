//! NumPy's C API, found at run time, and the arrays that it makes.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr;
use std::sync::atomic::Ordering;

use dlbridge_core::for_python::MAX_RANK;
use dlbridge_core::{DataType, Error, Result, Tensor};
use pyo3::ffi::{PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::layout::{Array, DTYPES, TYPE_COUNT, WRITEABLE, type_number};
use super::{fields, spares};
use crate::cpython::{AsException, OrError, capsule_pointer, loaded_module, owned};
use crate::runtime::StrongRef;
use crate::tensor::buffer::byte_strides;
use crate::tensor::frameworks::{get_or_load, lookup};
use crate::tensor::tuned_routes_allowed;
use crate::{Obj, wrapper};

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

/// What `PyArray_GetNDArrayCFeatureVersion` gives in NumPy 2.1.
const FEATURES_OF_2_1: c_uint = 0x13;

pub(super) struct Api {
    pub array_class: StrongRef,
    /// NumPy's builtin dtype objects, indexed by type number.
    descriptors: [Option<StrongRef>; TYPE_COUNT],
    new_from_descr: NewFromDescr,
    set_base_object: unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> c_int,
    /// Whether `__dlpack__` takes `max_version`, as it does from NumPy 2.1 on.
    pub has_versioned_capsules: bool,
    /// Whether reading the struct has been seen to agree with the buffer protocol.
    pub struct_is_known: bool,
    /// Whether a reused array has been seen to equal a new one.
    pub reuses_arrays: bool,
}

static API: PyOnceLock<Api> = PyOnceLock::new();

impl Api {
    #[inline]
    pub fn get(py: Python<'_>) -> Result<&'static Self> {
        get_or_load(py, &API, Self::load)
    }

    /// The API, if it has been loaded and `class` is `numpy.ndarray` itself.
    #[inline(always)]
    pub fn of_class(py: Python<'_>, class: *mut PyTypeObject) -> Option<&'static Self> {
        API.get(py).filter(|api| api.array_class() == class)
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
        let table = capsule_pointer(&module.getattr("_ARRAY_API").or_error(py)?, None)
            .ok_or_else(unknown)?;
        // SAFETY: the table starts with its ABI version, which fixes the other entries' places.
        let mut api = unsafe {
            let entry = |index| table.cast::<*const ()>().add(index).read();
            let version =
                |index| transmute::<*const (), unsafe extern "C" fn() -> c_uint>(entry(index))();
            if !matches!(version(0) >> 24, 1 | 2) {
                return Err(unknown());
            }
            let descr_from_type =
                transmute::<*const (), unsafe extern "C" fn(c_int) -> *mut PyObject>(entry(45));
            let mut descriptors = [const { None }; TYPE_COUNT];
            for number in (0..TYPE_COUNT).filter(|&number| DTYPES[number].is_some()) {
                descriptors[number] =
                    Some(StrongRef::new(owned(py, descr_from_type(number as c_int))?));
            }
            Self {
                array_class: StrongRef::new(array_class),
                descriptors,
                new_from_descr: transmute::<*const (), NewFromDescr>(entry(94)),
                set_base_object: transmute::<*const (), unsafe extern "C" fn(_, _) -> _>(entry(
                    282,
                )),
                has_versioned_capsules: version(211) >= FEATURES_OF_2_1,
                struct_is_known: false,
                reuses_arrays: false,
            }
        };
        let has_known_layout = fields::agree_with_buffer_protocol(py)?;
        if has_known_layout {
            fields::ARRAY_CLASS.store(api.array_class(), Ordering::Relaxed);
        }
        api.struct_is_known = has_known_layout && tuned_routes_allowed();
        api.reuses_arrays = api.struct_is_known && spares::equal_new_arrays(py, &api)?;
        if api.struct_is_known {
            fields::READABLE_CLASS.store(api.array_class(), Ordering::Relaxed);
        }
        Ok(api)
    }

    #[inline(always)]
    pub fn array_class(&self) -> *mut PyTypeObject {
        self.array_class.as_ptr().cast()
    }

    #[inline(always)]
    pub fn descriptor_numbered<'py>(&self, py: Python<'py>, number: usize) -> Option<&Obj<'py>> {
        Some(self.descriptors.get(number)?.as_ref()?.bind(py))
    }

    #[inline(always)]
    pub fn builtin_descriptor<'py>(&self, py: Python<'py>, dtype: DataType) -> Option<&Obj<'py>> {
        self.descriptor_numbered(py, type_number(dtype)?)
    }

    /// An array on the memory of `tensor`, which is on the host and has `descriptor`'s dtype.
    #[inline]
    pub fn new_array<'py>(&self, tensor: Tensor, descriptor: &Obj<'py>) -> Result<Obj<'py>> {
        let py = descriptor.py();
        let mut room = [const { MaybeUninit::uninit() }; MAX_RANK];
        // NumPy is quicker to fill in the strides of C order than to examine ours.
        let strides = if tensor.is_plain() {
            ptr::null()
        } else {
            room.iter_mut()
                .zip(byte_strides(&tensor))
                .for_each(|(to, stride)| _ = to.write(stride));
            room.as_ptr().cast()
        };
        // Given null, NumPy would allocate.
        let data =
            if tensor.is_empty() { ptr::dangling_mut::<u128>().cast() } else { tensor.data_ptr() };
        let flags = if tensor.is_read_only() { 0 } else { WRITEABLE };
        let (rank, shape) = (tensor.rank() as c_int, tensor.shape().as_ptr());
        let base = wrapper::wrap_tensor_anew(py, tensor)?;
        // SAFETY: the address, shape and strides describe the tensor's memory, which `base` keeps
        // alive. The array takes over the references to the descriptor and to `base`. A new array
        // has no base, so writing that field overwrites no reference.
        unsafe {
            let array = (self.new_from_descr)(
                self.array_class(),
                descriptor.clone().into_ptr(),
                rank,
                shape,
                strides,
                data,
                flags,
                ptr::null_mut(),
            );
            let array = owned(py, array)?;
            if self.struct_is_known {
                (*array.as_ptr().cast::<Array>()).base = base.into_ptr();
            } else if (self.set_base_object)(array.as_ptr(), base.into_ptr()) != 0 {
                return Err(Error::fetch(py));
            }
            Ok(array)
        }
    }
}

/// A new array of zeros that owns its memory, if NumPy is in use and has `dtype` built in.
#[cfg(feature = "package")]
#[inline]
pub(in crate::tensor) fn zeros<'py>(
    py: Python<'py>,
    dtype: DataType,
    sizes: &[i64],
) -> Option<Result<Obj<'py>>> {
    let api = API.get(py).filter(|api| api.struct_is_known)?;
    let descriptor = api.builtin_descriptor(py, dtype)?.clone().into_ptr();
    let (class, rank, shape) = (api.array_class(), sizes.len() as c_int, sizes.as_ptr().cast());
    let (strides, data, parent) = (ptr::null(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the shape has `rank` sizes, and the array takes over the reference to the descriptor.
    // NumPy has checked the sizes, and allocated their product of elements in C order.
    unsafe {
        let array = (api.new_from_descr)(class, descriptor, rank, shape, strides, data, 0, parent);
        Some(owned(py, array).inspect(|array| {
            let count = sizes.iter().fold(1, |count: usize, &n| count.wrapping_mul(n as usize));
            let data = (*array.as_ptr().cast::<Array>()).data.cast::<u8>();
            data.write_bytes(0, count * usize::from(dtype.bits() / 8));
        }))
    }
}
