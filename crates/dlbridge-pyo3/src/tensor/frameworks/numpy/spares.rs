//! Reuses the arrays that were passed to one callback for the next, if the callback kept none.
//!
//! Such an array is a spare. It has released its tensor and nothing else refers to it, so Python
//! cannot tell it from an array that was freed. Every field that Python can change is either
//! checked to be unchanged when the array is kept, or overwritten when it is reused.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::ptr::NonNull;

use dlbridge_core::{Result, Tensor};
use pyo3::ffi;
use pyo3::prelude::*;

use super::Api;
use super::layout::{ALIGNED, Array, C_CONTIGUOUS, F_CONTIGUOUS, WRITEABLE};
use crate::Obj;
use crate::cpython::{FreeList, is_sole_reference};
use crate::wrapper::TensorHolder;

/// An array whose base holds no tensor. Its data pointer dangles, so Python must not see it.
struct Spare(NonNull<Array>);

/// The spares, indexed by rank, since an array's shape and strides are allocated for its rank.
static SPARES: [FreeList<Array, 8>; 6] = [const { FreeList::new() }; 6];

/// An array of `tensor`, which has `descriptor`'s builtin dtype, if a spare fits.
#[inline(always)]
pub(super) fn fill<'py>(tensor: Tensor, descriptor: &Obj<'py>) -> Result<Obj<'py>, Tensor> {
    let spares = SPARES.get(tensor.rank()).filter(|_| is_plain(&tensor));
    match spares.and_then(|spares| spares.pop(descriptor.py())) {
        // SAFETY: `recycle` puts only spares of this rank into this list. `is_plain` has checked
        // the tensor, which is therefore on the CPU, and the caller passes the descriptor of its
        // dtype.
        Some(array) => Ok(unsafe { Spare(array).fill(tensor, descriptor) }),
        None => Err(tensor),
    }
}

/// Drops `object`, or keeps it as a spare.
#[inline(never)]
pub(super) fn recycle(api: &Api, object: Obj<'_>) {
    if !api.reuses_arrays || object.get_type_ptr() != api.array_class() {
        return;
    }
    // SAFETY: the object is exactly a `numpy.ndarray`, and `reuses_arrays` is set only if that
    // class has the layout of `Array`.
    unsafe {
        let (py, rank) = (object.py(), (*object.as_ptr().cast::<Array>()).rank as usize);
        if let Some(spares) = SPARES.get(rank).filter(|spares| spares.has_room(py))
            && let Some((Spare(array), tensor)) = Spare::empty(api, object)
        {
            spares.push(py, array);
            // Dropping the tensor can run Python, which could fill the list, so it comes after
            // `push`.
            drop(tensor);
        }
    }
}

/// Whether the flags and strides of an array of `tensor` follow from its shape.
#[inline(always)]
fn is_plain(tensor: &Tensor) -> bool {
    let item_size = usize::from(tensor.dtype().bits() / 8);
    tensor.is_plain() && tensor.data_ptr().addr() & (item_size - 1) == 0
}

impl Spare {
    /// Turns an array that dlbridge made into a spare, and returns its tensor. `None` if anything
    /// else refers to the array or its base, or if it has state that `fill` would not reset.
    ///
    /// # Safety
    /// `object` must be a `numpy.ndarray` of the known layout.
    #[inline(always)]
    unsafe fn empty(api: &Api, object: Obj<'_>) -> Option<(Self, Tensor)> {
        // SAFETY: the caller's promise. The array keeps its descriptor and its base alive.
        unsafe {
            let (py, fields) = (object.py(), &*object.as_ptr().cast::<Array>());
            let builtin = api.descriptor_numbered(py, (*fields.descriptor).type_number as usize)?;
            let is_untouched = is_sole_reference(&object)
                && fields.flags & !(C_CONTIGUOUS | F_CONTIGUOUS | ALIGNED | WRITEABLE) == 0
                && fields.descriptor.cast() == builtin.as_ptr()
                && fields.weak_references.is_null()
                && fields.buffer_info.is_null()
                && fields.memory_handler.is_null();
            let base = NonNull::new(fields.base).filter(|_| is_untouched)?;
            let tensor = TensorHolder::take(py, base)?;
            Some((Self(NonNull::new_unchecked(object.into_ptr().cast())), tensor))
        }
    }

    /// # Safety
    /// `tensor` must be plain, and have the spare's rank and `descriptor`'s builtin dtype.
    #[inline(always)]
    unsafe fn fill<'py>(self, tensor: Tensor, descriptor: &Obj<'py>) -> Obj<'py> {
        // SAFETY: `empty` found no other reference to the array or its base, and the spare has
        // owned the array since, so nothing sees these writes. The shape and strides have one entry
        // per axis of the spare, whose rank is the tensor's. `empty` emptied the base, as `put`
        // requires, and the spare's reference to the array moves to the result.
        unsafe {
            let fields = &mut *self.0.as_ptr();
            let (mut stride, mut long_axes) = (isize::from(tensor.dtype().bits() / 8), 0);
            for (axis, &size) in tensor.shape().iter().enumerate().rev() {
                fields.shape.add(axis).write(size as isize);
                fields.strides.add(axis).write_volatile(stride);
                stride *= size as isize;
                long_axes += usize::from(size > 1);
            }
            fields.data = tensor.data_ptr();
            fields.flags = C_CONTIGUOUS
                | ALIGNED
                | if long_axes <= 1 { F_CONTIGUOUS } else { 0 }
                | if tensor.is_read_only() { 0 } else { WRITEABLE };
            if fields.descriptor.cast() != descriptor.as_ptr() {
                let new = descriptor.clone().into_ptr().cast();
                // The old descriptor is a builtin one that `Api` also holds, so this frees nothing.
                ffi::Py_DECREF(std::mem::replace(&mut fields.descriptor, new).cast());
            }
            TensorHolder::put(NonNull::new_unchecked(fields.base), tensor);
            Bound::from_owned_ptr(descriptor.py(), self.0.as_ptr().cast())
        }
    }
}

/// Whether arrays can be reused: this NumPy's arrays must have no fields that [`Array`] lacks, and
/// a refilled spare must equal a new array.
pub(super) fn equal_new_arrays(py: Python<'_>, api: &Api) -> Result<bool> {
    // SAFETY: the class is alive.
    let is_all_known = unsafe {
        let class = api.array_class();
        (*class).tp_basicsize == size_of::<Array>() as isize
            && (*class).tp_weaklistoffset == offset_of!(Array, weak_references) as isize
            && (*class).tp_dictoffset == 0
            && ffi::PyType_IS_GC(class) == 0
    };
    if cfg!(Py_GIL_DISABLED) || !is_all_known {
        return Ok(false);
    }
    let state = |array: &Obj<'_>| {
        // SAFETY: the object is an array of rank 2.
        unsafe {
            let fields = &*array.as_ptr().cast::<Array>();
            let axes = [fields.shape, fields.strides].map(|pair| pair.cast::<[isize; 2]>().read());
            (fields.data, axes, fields.descriptor, fields.flags)
        }
    };
    let samples = [Tensor::zeros::<f64>([2, 3])?, Tensor::zeros::<i16>([5, 1])?.to_read_only()?];
    for (old, tensor) in samples.iter().zip(samples.iter().rev()) {
        let descriptor = |tensor: &Tensor| api.builtin_descriptor(py, tensor.dtype());
        let Some((old_dtype, dtype)) = descriptor(old).zip(descriptor(tensor)) else {
            return Ok(false);
        };
        let (used, new) =
            (api.new_array(old.clone(), old_dtype)?, api.new_array(tensor.clone(), dtype)?);
        // SAFETY: the layout has just been compared, and the samples are plain and of one rank.
        let reused = unsafe { Spare::empty(api, used).map(|it| it.0.fill(tensor.clone(), dtype)) };
        if reused.is_none_or(|reused| state(&reused) != state(&new)) {
            return Ok(false);
        }
    }
    Ok(true)
}
