//! Describes an array from the fields of its struct.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_abi::dlpack::{DLTensor, FLAG_READ_ONLY};
use dlbridge_core::for_python::{MAX_RANK, ProducerHooks, RawDescriptor, Read};
use dlbridge_core::{DataType, Device, Error, Result, Tensor, TensorRef};
use pyo3::ffi::PyTypeObject;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::anchor::bases_have;
use super::layout::{Array, C_CONTIGUOUS, DTYPES, WARNS_ON_WRITE, WRITEABLE, type_number};
use super::{Api, Arrays};
use crate::Obj;
use crate::convert::Frame;
use crate::cpython::OrError;
use crate::runtime::borrowed::Anchorable;
use crate::tensor::buffer::{self, element_stride};
use crate::tensor::frameworks::lookup;
use crate::tensor::{anchored, given_other_memory, is_laid_out, share_with};

/// An array whose fields can be read.
#[derive(Clone, Copy)]
pub(in crate::tensor) struct Readable<'a, 'py>(&'a Obj<'py>);

const FOREIGN_ORDER: u8 = if cfg!(target_endian = "little") { b'>' } else { b'<' };

type Strides = [MaybeUninit<i64>; MAX_RANK];

/// `numpy.ndarray`, once its struct has passed the layout check. [`Api`] keeps the class alive.
pub(super) static ARRAY_CLASS: AtomicPtr<PyTypeObject> = AtomicPtr::new(ptr::null_mut());

/// The same, unless the shortcuts are turned off.
pub(super) static READABLE_CLASS: AtomicPtr<PyTypeObject> = AtomicPtr::new(ptr::null_mut());

impl<'a, 'py> Readable<'a, 'py> {
    /// `None` for anything but a `numpy.ndarray` itself, and before NumPy's first use.
    #[inline(always)]
    pub fn exact(object: &'a Obj<'py>) -> Option<Self> {
        (object.get_type_ptr() == READABLE_CLASS.load(Ordering::Relaxed)).then_some(Self(object))
    }

    /// Any array, if this shortcut may be used.
    pub(super) fn of(object: &'a Obj<'py>) -> Result<Option<Self>> {
        Ok(Api::get(object.py())?.struct_is_known.then(|| Self::proven(object)).flatten())
    }

    /// Any array, once NumPy has passed the layout check.
    #[inline]
    pub(super) fn proven(object: &'a Obj<'py>) -> Option<Self> {
        let class = ARRAY_CLASS.load(Ordering::Relaxed);
        // SAFETY: the object is alive, and `Api` keeps the class alive.
        (!class.is_null() && unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), class) } != 0)
            .then_some(Self(object))
    }

    #[inline(always)]
    pub(super) fn fields(&self) -> &Array {
        // SAFETY: the object is an array, and this thread runs no Python while its fields are in
        // use. Without a GIL, reshaping an array that another thread reads is a race in NumPy too.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The array's description, given its dtype, and its strides unless it is C-contiguous.
    #[inline(always)]
    fn raw(self, dtype: DataType, strides: *mut i64) -> RawDescriptor {
        let &Array { data, rank, shape, flags, .. } = self.fields();
        let dl = DLTensor {
            data,
            device: Device::CPU.into(),
            ndim: rank,
            dtype: dtype.into(),
            shape: shape.cast(),
            strides,
            byte_offset: 0,
        };
        let is_writable = flags & (WRITEABLE | WARNS_ON_WRITE) == WRITEABLE;
        let flags = if is_writable { 0 } else { FLAG_READ_ONLY };
        RawDescriptor {
            origin: self.0.as_ptr().cast(),
            hooks: Some(&HOOKS),
            ..RawDescriptor::new(dl, flags)
        }
    }

    /// Passes a description of the array to `build`, unless that needs the slower route.
    #[inline(always)]
    fn describe<R>(self, build: impl FnOnce(RawDescriptor) -> Read<R>) -> Read<Option<R>> {
        let fields = self.fields();
        // SAFETY: an array keeps its descriptor alive.
        let descriptor = unsafe { &*fields.descriptor };
        let dtype = match DTYPES.get(descriptor.type_number as usize) {
            Some(&Some(dtype)) if descriptor.byte_order != FOREIGN_ORDER => dtype,
            _ => return Ok(None),
        };
        if fields.flags & C_CONTIGUOUS != 0 {
            return build(self.raw(dtype, ptr::null_mut())).map(Some);
        }
        let mut strides = [const { MaybeUninit::uninit() }; MAX_RANK];
        // SAFETY: the fields are an array's.
        let strides = unsafe { element_strides(fields, dtype, &mut strides) };
        strides.map(|strides| build(self.raw(dtype, strides))).transpose()
    }

    /// `numpy.ndarray`.
    #[inline(always)]
    pub fn class(self) -> Borrowed<'py, 'py, PyType> {
        // SAFETY: an array is readable only once this has been set, to a class that `Api` keeps.
        unsafe {
            let class = ARRAY_CLASS.load(Ordering::Relaxed).cast();
            Borrowed::from_ptr_or_opt(self.0.py(), class).unwrap_unchecked().cast_unchecked()
        }
    }

    /// Like [`Readable::borrow`], for a plain array of this dtype and rank.
    #[inline(always)]
    pub fn borrow_plain(
        self,
        frame: &'py Frame<'py>,
        is_argument: bool,
        dtype: DataType,
        rank: Option<usize>,
    ) -> Option<&'py TensorRef> {
        let fields = self.fields();
        // SAFETY: an array keeps its descriptor alive.
        let descriptor = unsafe { &*fields.descriptor };
        let is_expected = descriptor.type_number as usize == type_number(dtype)?
            && descriptor.byte_order != FOREIGN_ORDER
            && rank.is_none_or(|rank| fields.rank as usize == rank)
            && fields.flags & C_CONTIGUOUS != 0;
        if !is_expected {
            return None;
        }
        // SAFETY: the description is returned only if the frame has listed the array, or if that is
        // an argument. The frame lists those before a callback or a later argument can change them.
        let tensor =
            unsafe { TensorRef::borrow_plain(&self.raw(dtype, ptr::null_mut()), frame.scratch()) }?;
        if is_argument {
            frame.note_unlisted();
        }
        (is_argument || frame.try_list::<Arrays>(self.0)).then_some(tensor)
    }

    /// Describes the array without allocating. `None` leaves it to the protocols.
    #[inline(never)]
    pub fn borrow(self, frame: &Frame<'a>) -> Read<Option<&'a TensorRef>>
    where
        'py: 'a,
    {
        frame.keep_memory::<Arrays>(self.0)?;
        // SAFETY: the frame keeps the array and its memory alive.
        self.describe(
            #[inline(always)]
            |raw| unsafe { TensorRef::borrow(&raw, frame.scratch()) },
        )
    }

    /// `None` leaves the array to the protocols.
    #[inline(never)]
    pub fn import(self) -> Read<Option<Tensor>> {
        let anchor = Arrays::anchor(self.0)?;
        // SAFETY: the anchor is of the memory that the array has now.
        self.describe(
            #[inline(always)]
            |raw| unsafe { anchored(raw, self.0, anchor) },
        )
    }
}

/// Writes the strides in elements to `room`, if they are whole numbers.
///
/// # Safety
/// `fields` must be those of a live array.
#[inline(never)]
unsafe fn element_strides(fields: &Array, dtype: DataType, room: &mut Strides) -> Option<*mut i64> {
    for (axis, stride) in room.get_mut(..fields.rank as usize)?.iter_mut().enumerate() {
        // SAFETY: both arrays have `rank` entries.
        let (bytes, size) = unsafe { (*fields.strides.add(axis), *fields.shape.add(axis)) };
        stride.write(element_stride(bytes, size, isize::from(dtype.bits() / 8))?);
    }
    Some(room.as_mut_ptr().cast())
}

pub(super) fn agree_with_buffer_protocol(py: Python<'_>) -> Result<bool> {
    let plain = lookup(py, "numpy", "zeros")?.call1(((2, 3), "int16")).or_error(py)?;
    let transposed = plain.getattr("T").or_error(py)?;
    transposed.call_method1("setflags", (false,)).or_error(py)?;
    let facts = |tensor: Tensor| (tensor.to_string(), tensor.data_ptr(), tensor.strides().to_vec());
    // SAFETY: the class is alive.
    let size = unsafe { (*plain.get_type_ptr()).tp_basicsize };
    // SAFETY: this runs only after the size check below, so the object is large enough for an
    // `Array`. It compares two pointers with known values, and follows none.
    let has_pointers = || unsafe {
        let fields = &*transposed.as_ptr().cast::<Array>();
        let dtype = transposed.getattr("dtype").or_error(py)?;
        Ok::<_, Error>(fields.base == plain.as_ptr() && fields.descriptor.cast() == dtype.as_ptr())
    };
    let agrees = |sample| {
        let ours = Readable(sample).import().ok().flatten().map(facts);
        ours.is_some() && ours == buffer::import(sample).ok().map(facts)
    };
    Ok(size >= size_of::<Array>() as isize
        && has_pointers()?
        && agrees(&plain)
        && agrees(&transposed))
}

static HOOKS: ProducerHooks = ProducerHooks { share, on_write: None, on_borrowed_write: None };

extern "C" fn share(tensor: &TensorRef, shared: &mut Option<Tensor>) -> Option<Error> {
    share_with(tensor, shared, |array, tensor| {
        let held = hold(array, tensor)?;
        if bases_have(array, tensor)? { Ok(held) } else { Err(given_other_memory().into()) }
    })
}

/// An owned form of `tensor`, which has come from `array`.
pub(super) fn hold(array: &Obj<'_>, tensor: &TensorRef) -> Read<Tensor> {
    let anchor = Arrays::anchor(array)?;
    let address = Readable::proven(array).map(|array| array.fields().data);
    if address != Some(tensor.data_ptr()) && !tensor.is_empty() {
        return Err(given_other_memory().into());
    }
    // SAFETY: the array still has the memory, so the anchor is of that.
    unsafe { anchored(tensor.raw(), array, anchor) }
}

/// See [`Adapter::still_has`](crate::tensor::Adapter::still_has).
pub(super) fn still_has(array: &Obj<'_>, tensor: &TensorRef) -> Result<bool> {
    let is_unchanged = Readable::proven(array).is_none_or(|array| {
        let &Array { data, rank, shape, strides, .. } = array.fields();
        let item_size = (tensor.pitch() as isize / 8).max(1);
        // SAFETY: both arrays have `rank` entries.
        let axis = |axis| unsafe { (*shape.add(axis) as usize, *strides.add(axis) / item_size) };
        is_laid_out(tensor, data.addr(), (0..rank as usize).map(axis))
    });
    Ok(is_unchanged && bases_have(array, tensor)?)
}
