//! Reads CPU tensors through torch's stable C shim, found in the libtorch that is already loaded.
//!
//! Two things here are not part of that shim: the place of the tensor in its Python object, and
//! the C++ symbol of `requires_grad`. Both are checked against Python's answers at first use.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use dlbridge_abi::dlpack::DLTensor;
use dlbridge_core::for_python::{RawDescriptor, Read, Scratch, SharedLibrary};
use dlbridge_core::{DataType, Device, Result, Tensor, TensorRef};
use pyo3::prelude::*;

use super::{HiddenState, Torch, check_storage, hooks};
use crate::Obj;
use crate::convert::Frame;
use crate::cpython::OrError;
use crate::cpython::entry::attached;
use crate::error::is_ordinary;
use crate::runtime::StrongRefPair;

/// An `at::Tensor*`, which points at a `TensorImpl*`.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Handle(*const *const c_void);

impl Handle {
    #[inline]
    fn of(tensor: &Obj<'_>) -> Self {
        Self(tensor.as_ptr().wrapping_add(1).cast_const().cast())
    }

    /// `None` if torch cannot answer, as for the sizes of a nested tensor.
    ///
    /// # Safety
    /// The handle must be that of a live tensor.
    #[inline(always)]
    unsafe fn get<T>(self, getter: Getter<T>) -> Option<T> {
        let mut out = MaybeUninit::uninit();
        // SAFETY: the caller's promise; on success the getter has written its answer.
        unsafe { (getter(self, out.as_mut_ptr()) == 0).then(|| out.assume_init()) }
    }
}

type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

const DTYPE_NAMES: &str = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 \
    float32 float64 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz";

pub(super) struct Shim {
    has_storage: Getter<bool>,
    device_type: Getter<i32>,
    dtype: Getter<i32>,
    rank: Getter<i64>,
    sizes: Getter<*mut i64>,
    strides: Getter<*mut i64>,
    data: Getter<*mut c_void>,
    storage_offset: Getter<i64>,
    storage_size: Getter<i64>,
    is_conj: Getter<bool>,
    is_neg: Getter<bool>,
    requires_grad: unsafe extern "C" fn(*const c_void) -> bool,
    grad_mode: unsafe extern "C" fn() -> bool,
    cpu: i32,
    /// Indexed by torch's number for the dtype.
    dtypes: [Option<DataType>; 64],
}

struct Described {
    raw: RawDescriptor,
    hidden: HiddenState,
    storage_offset: i64,
    storage_size: i64,
}

impl Shim {
    /// `None` if this torch lacks a function or fails the check.
    pub fn load(py: Python<'_>) -> Result<Option<Self>> {
        let Some(shim) = Self::link() else { return Ok(None) };
        match shim.agrees_with_python(py).or_error(py) {
            Err(error) if !is_ordinary(py, &error) => Err(error),
            agrees => Ok(agrees.unwrap_or(false).then_some(shim)),
        }
    }

    fn link() -> Option<Self> {
        let (library, c10) = (SharedLibrary::find("torch_cpu")?, SharedLibrary::find("c10")?);
        // SAFETY: the types are those of torch's `shim.h`, and a const method takes `this` first.
        unsafe {
            let constant =
                |name: &str| Some(library.symbol::<unsafe extern "C" fn() -> i32>(name)?());
            let mut dtypes = [None; 64];
            for name in DTYPE_NAMES.split_whitespace() {
                *dtypes.get_mut(constant(&format!("aoti_torch_dtype_{name}"))? as usize)? =
                    name.parse().ok();
            }
            Some(Self {
                has_storage: library.symbol("torch_has_storage")?,
                device_type: library.symbol("aoti_torch_get_device_type")?,
                dtype: library.symbol("aoti_torch_get_dtype")?,
                rank: library.symbol("aoti_torch_get_dim")?,
                sizes: library.symbol("aoti_torch_get_sizes")?,
                strides: library.symbol("aoti_torch_get_strides")?,
                data: library.symbol("aoti_torch_get_data_ptr")?,
                storage_offset: library.symbol("aoti_torch_get_storage_offset")?,
                storage_size: library.symbol("aoti_torch_get_storage_size")?,
                is_conj: library.symbol("torch_is_conj")?,
                is_neg: library.symbol("torch_is_neg")?,
                requires_grad: c10.symbol("_ZNK3c1010TensorImpl13requires_gradEv")?,
                grad_mode: library.symbol("aoti_torch_grad_mode_is_enabled")?,
                cpu: constant("aoti_torch_device_type_cpu")?,
                dtypes,
            })
        }
    }

    fn agrees_with_python(&self, py: Python<'_>) -> PyResult<bool> {
        let torch = py.import("torch")?;
        let zeros = pyo3::types::PyByteArray::new(py, &[0; 24]);
        let options =
            pyo3::types::IntoPyDict::into_py_dict([("dtype", torch.getattr("float32")?)], py)?;
        let sample = torch
            .call_method("frombuffer", (zeros,), Some(&options))?
            .call_method1("view", (2, 3))?
            .call_method0("detach")?;
        let handle = Handle::of(&sample);
        // SAFETY: the word lies within the object. It is followed only if it is the `TensorImpl*`
        // that torch itself reports.
        unsafe {
            if handle.0.read().addr() != sample.getattr("_cdata")?.extract::<usize>()? {
                return Ok(false);
            }
            let Some(Described { raw: RawDescriptor { dl, .. }, .. }) = self.describe(&sample)
            else {
                return Ok(false);
            };
            let agrees = dl.data.addr() == sample.call_method0("data_ptr")?.extract::<usize>()?
                && (dl.ndim, DataType::from(dl.dtype)) == (2, DataType::of::<f32>())
                && [dl.shape, dl.strides].map(|pair| pair.cast::<[i64; 2]>().read())
                    == [[2, 3], [3, 1]]
                && !(self.requires_grad)(*handle.0);
            sample.setattr("requires_grad", true)?;
            Ok(agrees && (self.requires_grad)(*handle.0))
        }
    }

    /// `None` for anything but a dense CPU tensor of a common dtype.
    ///
    /// # Safety
    /// `tensor` must be a torch tensor, laid out as [`Handle::of`] assumes.
    #[inline(always)]
    unsafe fn describe(&self, tensor: &Obj<'_>) -> Option<Described> {
        let handle = Handle::of(tensor);
        // SAFETY: the caller's promise.
        unsafe {
            if !handle.get(self.has_storage)? || handle.get(self.device_type)? != self.cpu {
                return None;
            }
            let dl = DLTensor {
                dtype: (*self.dtypes.get(handle.get(self.dtype)? as usize)?)?.into(),
                ndim: handle.get(self.rank)?.try_into().ok()?,
                shape: handle.get(self.sizes)?,
                strides: handle.get(self.strides)?,
                data: handle.get(self.data)?,
                device: Device::CPU.into(),
                byte_offset: 0,
            };
            Some(Described {
                raw: RawDescriptor {
                    origin: tensor.as_ptr().cast(),
                    hooks: Some(&hooks::HOOKS),
                    ..RawDescriptor::new(dl, 0)
                },
                hidden: HiddenState {
                    conjugate: handle.get(self.is_conj)?,
                    negative: handle.get(self.is_neg)?,
                    tracked: (self.requires_grad)(*handle.0) && (self.grad_mode)(),
                },
                storage_offset: handle.get(self.storage_offset)?,
                storage_size: handle.get(self.storage_size)?,
            })
        }
    }
}

#[inline(always)]
fn describe(torch: &Torch, tensor: &Obj<'_>) -> Option<Described> {
    let (class, expected) = (tensor.get_type_ptr(), torch.tensor_class.as_ptr().cast());
    // SAFETY: a shim that loaded has proved the layout of this class and its subclasses.
    unsafe {
        (class == expected || pyo3::ffi::PyType_IsSubtype(class, expected) != 0)
            .then(|| torch.shim.as_ref()?.describe(tensor))?
    }
}

#[cfg(feature = "package")]
pub(super) fn can_read(tensor: &Obj<'_>) -> Result<bool> {
    Ok(describe(Torch::get(tensor.py())?, tensor).is_some())
}

#[inline(never)]
pub(in crate::tensor) fn borrow<'a>(
    tensor: &'a Obj<'a>,
    frame: &Frame<'a>,
) -> Read<Option<&'a TensorRef>> {
    let Some(described) = describe(Torch::get(tensor.py())?, tensor) else { return Ok(None) };
    described.hidden.check()?;
    // SAFETY: the tensor lives as long as the frame, and the frame ends on an attached thread, as
    // `watch` requires. The description is returned only after `check_storage` has found that its
    // memory exists.
    unsafe {
        let borrowed = TensorRef::borrow(&described.raw, frame.scratch())?;
        check_storage(borrowed, described.storage_offset, described.storage_size)?;
        watch(borrowed, frame.scratch());
        Ok(Some(borrowed))
    }
}

#[inline(never)]
pub(in crate::tensor) fn import(tensor: &Obj<'_>) -> Read<Option<Tensor>> {
    let torch = Torch::get(tensor.py())?;
    // The storage is fetched before the tensor is described, since fetching it may run Python,
    // which could change the tensor.
    let storage = match torch.shim.as_ref().map(|_| torch.storage(tensor)) {
        Some(Err(error)) if !is_ordinary(tensor.py(), &error) => return Err(error.into()),
        Some(Ok(storage)) => storage,
        _ => return Ok(None),
    };
    let Some(described) = describe(torch, tensor) else { return Ok(None) };
    described.hidden.check()?;
    // SAFETY: the reference to the storage keeps the memory alive. The tensor is returned only
    // after `check_storage` has found that the memory exists.
    let imported =
        unsafe { Tensor::wrap(described.raw, StrongRefPair::new(tensor.clone(), storage)) }?;
    check_storage(&imported, described.storage_offset, described.storage_size)?;
    Ok(Some(imported))
}

/// Advances a borrowed tensor's version counter when its call ends, if it was viewed mutably.
///
/// # Safety
/// `tensor` must already lie in `scratch`, which must end on an attached thread.
#[inline]
unsafe fn watch(tensor: &TensorRef, scratch: &Scratch) {
    struct Watch(NonNull<TensorRef>);
    impl Drop for Watch {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: the scratch space drops its contents in reverse order, so the tensor, which
            // was there first, is still valid. The caller of `watch` promised an attached thread.
            unsafe {
                if self.0.as_ref().was_written() {
                    attached(|py| hooks::advance_version(py, self.0.as_ref()));
                }
            }
        }
    }
    scratch.keep(Watch(tensor.into()));
}
