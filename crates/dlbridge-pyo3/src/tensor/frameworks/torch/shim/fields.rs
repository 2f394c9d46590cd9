//! Describes an ordinary CPU tensor from the fields of its C++ object, which saves a dozen calls.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use dlbridge_abi::dlpack::DLTensor;
use dlbridge_core::for_python::RawDescriptor;
use dlbridge_core::{Device, Result};
use pyo3::prelude::*;

use super::{Described, Handle, Shim};
use crate::Obj;
use crate::cpython::{OrError, call_method};
use crate::tensor::frameworks::torch::HiddenState;
use crate::tensor::frameworks::torch::anchor::Storage;
use crate::tensor::frameworks::{lookup, within};

/// torch keeps the sizes of a higher rank outside the [`TensorImpl`].
pub(super) const MOST_AXES: usize = 5;

/// A `c10::TensorImpl`, which has never been smaller than this.
///
/// The shim proves the places of `storage` and `version`, and [`Ordinary`] those of the rest.
#[repr(C)]
pub(super) struct TensorImpl {
    class: usize,
    reference_counts: AtomicUsize,
    pub storage: Option<NonNull<Storage>>,
    autograd: *const c_void,
    /// Names, symbolic sizes and the like.
    extras: *const c_void,
    /// An inference tensor has none.
    pub version: Option<NonNull<VersionCounter>>,
    python_object: AtomicUsize,
    rank: usize,
    sizes: [i64; MOST_AXES],
    strides: [i64; MOST_AXES],
    storage_offset: i64,
    len: i64,
    dtype: u16,
    device_and_flags: MaybeUninit<[u8; 6]>,
    dispatch_keys: u64,
}

#[repr(C)]
pub(super) struct VersionCounter {
    class: usize,
    pub reference_counts: AtomicUsize,
    pub version: AtomicU32,
}

/// What tells a dense CPU tensor with no lazy bits, subclass or wrapper from all others.
pub(super) struct Ordinary {
    class: usize,
    /// Those of a normal tensor, and of an inference tensor.
    dispatch_keys: [u64; 2],
}

impl Ordinary {
    /// `None` unless the fields of some samples say what the shim does.
    ///
    /// # Safety
    /// `shim` must have proved its layout.
    pub unsafe fn load(py: Python<'_>, shim: &Shim) -> Result<Option<Self>> {
        let (zeros, options) = (lookup(py, "torch", "zeros")?, lookup(py, "torch", "int16")?);
        let new = || {
            let whole = zeros.call1(((3, 4, 5),)).or_error(py)?;
            whole.call_method1("to", (&options,)).and_then(|it| it.get_item(1)).or_error(py)
        };
        let mode = lookup(py, "torch", "inference_mode")?.call0().or_error(py)?;
        let samples = [call_method(&new()?, "t")?, within(&mode, new)?];
        let keys = lookup(py, "torch", "_C._dispatch_keys")?.call1((&samples[0],)).or_error(py)?;
        let keys: u64 = call_method(&keys, "raw_repr")?.extract().or_error(py)?;
        let lazy_clone = call_method(&new()?, "_lazy_clone")?;
        let tracked = call_method(&new()?, "float")?;
        // Unlike the method, the attribute works inside `torch.func` too.
        tracked.setattr("requires_grad", true).or_error(py)?;
        // SAFETY: the caller's promise. Until the descriptions agree, only plain words are read, of
        // the tensor and of its storage, and the arrays that they point at lie within the tensor.
        unsafe {
            let [normal, inference] = samples.each_ref().map(|it| &**Handle::of(it).0);
            let this = Self { class: normal.class, dispatch_keys: [keys, inference.dispatch_keys] };
            let facts =
                |Described {
                     raw: RawDescriptor { dl, .. }, storage_offset, storage_size, ..
                 }| {
                    let axes = [dl.shape, dl.strides].map(|pair| pair.cast::<[i64; 2]>().read());
                    (dl.data, dl.ndim, dl.dtype, axes, storage_offset, storage_size)
                };
            let ours = |sample: &Obj<'_>| this.describe(shim, Handle::of(sample));
            let agrees = |sample: &Obj<'_>| {
                let theirs = shim.ask_about(Handle::of(sample)).map(facts);
                theirs.is_some() && ours(sample).map(facts) == theirs
            };
            let is_known = samples.iter().all(agrees)
                && ours(&lazy_clone).is_none()
                && !(**Handle::of(&tracked).0).autograd.is_null()
                && inference.autograd.is_null();
            Ok(is_known.then_some(this))
        }
    }

    /// `None` leaves the tensor to the shim's functions.
    ///
    /// # Safety
    /// The handle must be that of a live tensor.
    #[inline(always)]
    pub unsafe fn describe(&self, shim: &Shim, handle: Handle) -> Option<Described> {
        // SAFETY: the caller's promise. A tensor keeps its storage alive.
        unsafe {
            let fields = &**handle.0;
            let is_ordinary = fields.class == self.class
                && self.dispatch_keys.contains(&fields.dispatch_keys)
                && fields.extras.is_null()
                && fields.rank <= MOST_AXES
                && fields.len > 0;
            let storage = fields.storage.filter(|_| is_ordinary)?.as_ref();
            let (start, storage_size) = storage.plain_memory()?;
            let dtype = (*shim.dtypes.get(usize::from(fields.dtype))?)?;
            let offset = (fields.storage_offset as usize).wrapping_mul((dtype.bits() / 8).into());
            let dl = DLTensor {
                data: start.wrapping_byte_add(offset),
                device: Device::CPU.into(),
                ndim: fields.rank as i32,
                dtype: dtype.into(),
                shape: fields.sizes.as_ptr().cast_mut(),
                strides: fields.strides.as_ptr().cast_mut(),
                byte_offset: 0,
            };
            let tracked = !fields.autograd.is_null() && shim.is_tracked(handle);
            Some(Described {
                raw: RawDescriptor::new(dl, 0),
                hidden: HiddenState { conjugate: false, negative: false, tracked },
                storage_offset: fields.storage_offset,
                storage_size,
            })
        }
    }
}
