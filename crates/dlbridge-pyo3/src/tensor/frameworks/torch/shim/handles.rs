//! Tensors that we own a handle of: an op's outputs, and the arguments on the dispatcher's stack.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;

use dlbridge_core::for_python::{Scratch, SharedLibrary, shapes};
use dlbridge_core::{DataType, Error, Result, TensorRef};
use pyo3::ffi::{PyObject, PyTypeObject};
use pyo3::prelude::*;

use super::{Handle, Shim};
use crate::Obj;
use crate::cpython::owned;
use crate::tensor::frameworks::torch::{HiddenState, check_storage};

type EmptyStrided =
    unsafe extern "C" fn(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> i32;

/// The functions of the stable shim that make and free tensors.
pub(super) struct Handles {
    pub shim: &'static Shim,
    empty_strided: EmptyStrided,
    copy: unsafe extern "C" fn(Handle, Handle, i32) -> i32,
    delete: unsafe extern "C" fn(Handle) -> i32,
    to_object: unsafe extern "C" fn(Handle, *mut PyTypeObject, *mut *mut PyObject) -> i32,
    last_failure: unsafe extern "C" fn() -> *const c_char,
}

/// An `at::Tensor` on the heap, which is deleted with this.
pub(super) struct Owned<'h> {
    pub handle: Handle,
    handles: &'h Handles,
}

impl Handles {
    pub fn link(shim: &'static Shim, library: &SharedLibrary) -> Option<Self> {
        // SAFETY: the types are those of torch's `shim.h`.
        unsafe {
            Some(Self {
                shim,
                empty_strided: library.symbol("aoti_torch_empty_strided")?,
                copy: library.symbol("aoti_torch_copy_")?,
                delete: library.symbol("aoti_torch_delete_tensor_object")?,
                to_object: library.symbol("torch_tensor_to_pyobject")?,
                last_failure: library.symbol("torch_exception_get_what_without_backtrace")?,
            })
        }
    }

    /// Turns the status of one of the shim's functions into a result.
    #[inline]
    pub fn check(&self, status: i32) -> Result<()> {
        #[cold]
        fn failure(handles: &Handles) -> Error {
            // SAFETY: the text is valid until this thread's next failure.
            let message = unsafe { CStr::from_ptr((handles.last_failure)()) };
            Error::runtime_error(message.to_string_lossy())
        }
        if status == 0 { Ok(()) } else { Err(failure(self)) }
    }

    /// torch's number for `dtype`.
    #[inline]
    pub fn number_of(&self, dtype: DataType) -> Option<i32> {
        self.shim.dtypes.iter().position(|&it| it == Some(dtype)).map(|number| number as i32)
    }

    /// # Safety
    /// `handle` must be an owning one, which nothing else will delete.
    #[inline]
    pub unsafe fn adopt(&self, handle: Handle) -> Owned<'_> {
        Owned { handle, handles: self }
    }

    /// An uninitialised CPU tensor in C order. No size may be negative.
    #[inline]
    pub fn empty(&self, dtype: DataType, sizes: &[i64]) -> Result<Owned<'_>> {
        let lacks = || Error::type_error(format!("torch has no {dtype} tensors"));
        let number = self.number_of(dtype).ok_or_else(lacks)?;
        let (mut strides, mut step) = (shapes::Sizes::from_elem(0, sizes.len()), 1i64);
        for (stride, &size) in strides.iter_mut().zip(sizes).rev() {
            // torch refuses a tensor that is too large.
            (*stride, step) = (step, step.saturating_mul(size.max(1)));
        }
        let (rank, cpu, mut new) = (sizes.len() as i64, self.shim.cpu, MaybeUninit::uninit());
        let (sizes, strides, place) = (sizes.as_ptr(), strides.as_ptr(), new.as_mut_ptr());
        // SAFETY: both arrays have `rank` entries. On success the handle is written, and is ours.
        unsafe {
            self.check((self.empty_strided)(rank, sizes, strides, number, cpu, 0, place))?;
            Ok(self.adopt(new.assume_init()))
        }
    }

    /// Like [`Handles::empty`], as a Python object and filled with zeros.
    #[inline]
    pub fn zeros<'py>(&self, py: Python<'py>, dtype: DataType, sizes: &[i64]) -> Result<Obj<'py>> {
        let (tensor, mut object) = (self.empty(dtype, sizes)?, ptr::null_mut());
        // SAFETY: the tensor is new, and its storage is all its own. The thread is attached, as
        // making the object requires, and on success that is a new reference.
        unsafe {
            let data = tensor.handle.get(self.shim.data).filter(|data| !data.is_null());
            if let Some((data, size)) = data.zip(tensor.handle.get(self.shim.storage_size)) {
                data.cast::<u8>().write_bytes(0, size as usize);
            }
            self.check((self.to_object)(tensor.handle, ptr::null_mut(), &mut object))?;
            owned(py, object)
        }
    }
}

impl Owned<'_> {
    /// Describes the tensor, which is lent to whoever gets the description.
    #[inline]
    pub fn describe<'a>(&'a self, scratch: &'a Scratch) -> Result<&'a TensorRef> {
        // SAFETY: we own the handle.
        let Some(described) = (unsafe { self.handles.shim.describe_handle(self.handle) }) else {
            return Err(Error::type_error("an input must be a dense tensor of a common dtype"));
        };
        // The dispatcher resolves the lazy bits, except for a call from a `__torch_dispatch__`.
        let hidden = HiddenState { tracked: false, ..described.hidden };
        hidden.check().map_err(|mismatch| mismatch.about("an input"))?;
        // SAFETY: the handle keeps the storage. The description is returned only after
        // `check_storage` has found that the memory exists.
        let borrowed = unsafe { TensorRef::borrow(&described.raw, scratch) };
        let (offset, size) = (described.storage_offset, described.storage_size);
        let checked = borrowed.and_then(|it| check_storage(it, offset, size).map(|()| it));
        checked.map_err(|mismatch| mismatch.about("an input"))
    }

    pub fn copy_from(&self, source: &Self) -> Result<()> {
        // SAFETY: we own both handles.
        self.handles.check(unsafe { (self.handles.copy)(self.handle, source.handle, 0) })
    }

    /// Gives up the handle, for its next owner to delete.
    #[inline]
    pub fn into_handle(self) -> Handle {
        ManuallyDrop::new(self).handle
    }
}

impl Drop for Owned<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        unsafe { (self.handles.delete)(self.handle) };
    }
}
