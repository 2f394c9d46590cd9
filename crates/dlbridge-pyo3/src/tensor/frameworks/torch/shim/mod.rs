//! Reads CPU tensors through torch's stable C shim, found in the libtorch that is already loaded.
//!
//! Some things here are not part of that shim: the place of the tensor in its Python object, the
//! places of its storage and version counter, and the C++ symbol of `requires_grad`. All are checked
//! against Python's answers at first use.
#![allow(unsafe_code)]

#[cfg(feature = "package")]
pub(super) mod dispatcher;
#[cfg(feature = "package")]
pub(super) mod eager;
mod fields;
#[cfg(feature = "package")]
mod handles;
pub(super) mod loans;
mod spares;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering;

use dlbridge_abi::dlpack::DLTensor;
use dlbridge_core::for_python::{RawDescriptor, Read, SharedLibrary};
use dlbridge_core::{DataType, Device, Result, Tensor, TensorRef};
use pyo3::prelude::*;

use self::fields::{Ordinary, TensorImpl};
use self::loans::TakenOver;
use super::anchor::Tensors;
use super::{HiddenState, TORCH, Torch, check_storage, has_memory, hooks};
use crate::Obj;
use crate::convert::Frame;
use crate::cpython::OrError;
use crate::error::Fallback;
use crate::runtime::Anchor;
use crate::runtime::borrowed::Anchorable;
use crate::tensor::{anchored, is_laid_out};

/// An `at::Tensor*`, which points at a `TensorImpl*`.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Handle(*const *const TensorImpl);

impl Handle {
    #[inline]
    fn of(tensor: &Obj<'_>) -> Self {
        Self::at(tensor.as_ptr())
    }

    #[inline]
    fn at(tensor: *mut pyo3::ffi::PyObject) -> Self {
        Self(tensor.wrapping_add(1).cast_const().cast())
    }

    /// `false` for an inference tensor, which has no version.
    ///
    /// # Safety
    /// The handle must be that of a live tensor, and the shim must have proved its layout.
    #[inline]
    unsafe fn advance_version(self) -> bool {
        // SAFETY: the caller's promise. A tensor keeps its counter alive.
        let counter = unsafe { (**self.0).version.map(|counter| counter.as_ref()) };
        counter.map(|counter| counter.version.fetch_add(1, Ordering::Relaxed)).is_some()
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
    requires_grad: unsafe extern "C" fn(*const TensorImpl) -> bool,
    grad_mode: unsafe extern "C" fn() -> bool,
    cpu: i32,
    /// Indexed by torch's number for the dtype.
    dtypes: [Option<DataType>; 64],
    ordinary: Option<Ordinary>,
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
        if !shim.agrees_with_python(py).or_error(py)? {
            return Ok(None);
        }
        // SAFETY: the shim has just proved its layout.
        let ordinary = unsafe { Ordinary::load(py, &shim) }.unless_failed(py)?.flatten();
        Ok(Some(Self { ordinary, ..shim }))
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
                ordinary: None,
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
                && !(self.requires_grad)(*handle.0)
                && has_known_fields(&sample)?;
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
        // SAFETY: the caller's promise.
        let mut described = unsafe { self.describe_handle(Handle::of(tensor)) }?;
        (described.raw.origin, described.raw.hooks) = (tensor.as_ptr().cast(), Some(&hooks::HOOKS));
        Some(described)
    }

    /// Like [`Shim::describe`], for a tensor that need have no Python object.
    ///
    /// # Safety
    /// The handle must be that of a live tensor.
    #[inline(always)]
    unsafe fn describe_handle(&self, handle: Handle) -> Option<Described> {
        // SAFETY: the caller's promise.
        unsafe {
            let read = self.ordinary.as_ref().and_then(
                #[inline(always)]
                |ordinary| ordinary.describe(self, handle),
            );
            if read.is_some() { read } else { self.ask_about(handle) }
        }
    }

    /// Whether autograd would record what is done with the tensor.
    ///
    /// # Safety
    /// The handle must be that of a live tensor.
    #[inline(always)]
    unsafe fn is_tracked(&self, handle: Handle) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (self.requires_grad)(*handle.0) && (self.grad_mode)() }
    }

    /// # Safety
    /// The handle must be that of a live tensor.
    #[inline(never)]
    unsafe fn ask_about(&self, handle: Handle) -> Option<Described> {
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
                raw: RawDescriptor::new(dl, 0),
                hidden: HiddenState {
                    conjugate: handle.get(self.is_conj)?,
                    negative: handle.get(self.is_neg)?,
                    tracked: self.is_tracked(handle),
                },
                storage_offset: handle.get(self.storage_offset)?,
                storage_size: handle.get(self.storage_size)?,
            })
        }
    }
}

/// Whether the fields of [`TensorImpl`] are where they are expected.
///
/// # Safety
/// `sample` must be a torch tensor, laid out as [`Handle::of`] assumes.
unsafe fn has_known_fields(sample: &Obj<'_>) -> PyResult<bool> {
    let storage = sample.call_method0("untyped_storage")?.getattr("_cdata")?.extract::<usize>()?;
    let (alias, other) = (sample.call_method0("detach")?, sample.getattr("data")?);
    // SAFETY: no `TensorImpl` is smaller than our struct. The counter is followed only once it is
    // known to be one: `detach` shares it, `.data` does not, and nothing else differs in that way.
    unsafe {
        let [own, alias, other] = [sample, &alias, &other].map(|it| &**Handle::of(it).0);
        let is_counter = own.version == alias.version && own.version != other.version;
        let Some(counter) = own.version.filter(|_| is_counter) else { return Ok(false) };
        sample.call_method0("zero_")?.call_method0("zero_")?;
        Ok(own.storage.is_some_and(|it| it.addr().get() == storage)
            && counter.as_ref().version.load(Ordering::Relaxed)
                == sample.getattr("_version")?.extract::<u32>()?)
    }
}

/// The shim, if it has loaded and `tensor` is a torch tensor. It has then proved the layout.
#[inline(always)]
fn shim_for<'t>(torch: &'t Torch, tensor: &Obj<'_>) -> Option<&'t Shim> {
    let class = torch.tensor_class.as_ptr().cast();
    // SAFETY: both are alive.
    let is_tensor = unsafe { pyo3::ffi::PyObject_TypeCheck(tensor.as_ptr(), class) } != 0;
    torch.shim.as_ref().filter(|_| is_tensor)
}

#[inline(always)]
fn describe(torch: &Torch, tensor: &Obj<'_>) -> Option<Described> {
    // A tensor that may be watched is left to the route that asks Python about it.
    if torch.watchers.may_be_active(tensor.py()) {
        return None;
    }
    // SAFETY: see `shim_for`.
    unsafe { shim_for(torch, tensor)?.describe(tensor) }
}

/// Anchors the memory of an ordinary CPU tensor, without running Python.
#[inline]
pub(super) fn anchor(torch: &Torch, tensor: &Obj<'_>) -> Option<Anchor> {
    shim_for(torch, tensor)?;
    // SAFETY: see `shim_for`. A tensor keeps its storage alive.
    unsafe { torch.anchoring.as_ref()?.quickly((**Handle::of(tensor).0).storage?) }
}

/// The addresses of a tensor's storage, without running Python.
#[inline]
pub(super) fn memory_of(torch: &Torch, tensor: &Obj<'_>) -> Option<Range<i64>> {
    shim_for(torch, tensor)?;
    // SAFETY: as in `anchor`.
    unsafe { Some(torch.anchoring.as_ref()?.memory((**Handle::of(tensor).0).storage?)) }
}

/// See [`Adapter::still_has`](crate::tensor::Adapter::still_has). `None` if the shim cannot say.
pub(super) fn still_has(torch: &Torch, object: &Obj<'_>, tensor: &TensorRef) -> Option<bool> {
    let dl = describe(torch, object)?.raw.dl;
    // SAFETY: both arrays have an entry for each axis.
    let axis = |axis| unsafe { (*dl.shape.add(axis) as usize, *dl.strides.add(axis) as isize) };
    Some(is_laid_out(tensor, dl.data.addr(), (0..dl.ndim as usize).map(axis)))
}

#[cfg(feature = "package")]
pub(super) fn can_read(tensor: &Obj<'_>) -> Result<bool> {
    Ok(describe(Torch::get(tensor.py())?, tensor).is_some())
}

/// The commonest case of [`borrow`], which runs no Python: a plain tensor that is acceptable.
#[inline(never)]
pub(in crate::tensor) fn borrow_plain<'a>(
    tensor: &Obj<'a>,
    frame: &'a Frame<'a>,
) -> Option<&'a TensorRef> {
    let torch = TORCH.get(tensor.py()).filter(|it| !it.watchers.may_be_active(tensor.py()))?;
    let shim = shim_for(torch, tensor)?;
    // SAFETY: see `shim_for`.
    let described = unsafe { shim.ordinary.as_ref()?.describe(shim, Handle::of(tensor)) }?;
    let Described { raw, hidden, storage_offset, storage_size } = described;
    let raw = RawDescriptor { origin: tensor.as_ptr().cast(), hooks: Some(&hooks::HOOKS), ..raw };
    // SAFETY: the description is returned only if the memory exists, and the frame has listed it.
    let borrowed = unsafe { TensorRef::borrow_plain(&raw, frame.scratch()) }?;
    let is_fit = !hidden.tracked && has_memory(borrowed, storage_offset, storage_size);
    (is_fit && frame.try_list::<Tensors>(tensor)).then_some(borrowed)
}

#[inline(never)]
pub(in crate::tensor) fn borrow<'a>(
    tensor: &'a Obj<'a>,
    frame: &Frame<'a>,
) -> Read<Option<&'a TensorRef>> {
    let Some(described) = describe(Torch::get(tensor.py())?, tensor) else { return Ok(None) };
    described.hidden.check()?;
    // SAFETY: the frame keeps the tensor and its memory alive. The description is returned only
    // after `check_storage` has found that the memory exists.
    let borrowed = unsafe { TensorRef::borrow(&described.raw, frame.scratch()) }?;
    check_storage(borrowed, described.storage_offset, described.storage_size)?;
    frame.keep_memory::<Tensors>(tensor)?;
    Ok(Some(borrowed))
}

#[inline(never)]
pub(in crate::tensor) fn import(tensor: &Obj<'_>) -> Read<Option<Tensor>> {
    let torch = Torch::get(tensor.py())?;
    let Some(described) = describe(torch, tensor) else { return Ok(None) };
    if let Some(owner) = TakenOver::of(tensor) {
        let raw = RawDescriptor { origin_references: 1, ..described.raw };
        // SAFETY: the tensor is as it was made, so it lies in the memory that the owner keeps. That
        // also has the one reference to the origin.
        return unsafe { Tensor::wrap(raw, owner) }.map(Some);
    }
    let (anchor, described) = match anchor(torch, tensor) {
        Some(anchor) => (anchor, Some(described)),
        // This may run Python, which could change the tensor.
        None => (Tensors::anchor(tensor)?, describe(torch, tensor)),
    };
    let Some(described) = described else { return Ok(None) };
    described.hidden.check()?;
    // SAFETY: the anchor is of the storage's memory. The tensor is returned only after
    // `check_storage` has found that it lies within that.
    let imported = unsafe { anchored(described.raw, tensor, anchor) }?;
    check_storage(&imported, described.storage_offset, described.storage_size)?;
    Ok(Some(imported))
}

/// The tensor's version, if it has one. The outer `None` means that the shim cannot say.
pub(super) fn version(torch: &Torch, tensor: &Obj<'_>) -> Option<Option<u32>> {
    shim_for(torch, tensor)?;
    // SAFETY: see `shim_for`. A tensor keeps its counter alive.
    unsafe {
        let counter = (**Handle::of(tensor).0).version;
        Some(counter.map(|counter| counter.as_ref().version.load(Ordering::Relaxed)))
    }
}

/// The bytes in the tensor's storage. `None` if the shim cannot say.
pub(super) fn storage_size(torch: &Torch, tensor: &Obj<'_>) -> Option<i64> {
    let (shim, handle) = (shim_for(torch, tensor)?, Handle::of(tensor));
    // SAFETY: see `shim_for`.
    unsafe { handle.get(shim.has_storage)?.then(|| handle.get(shim.storage_size))? }
}

/// Advances the version counter of a borrowed tensor. That is an atomic, and needs no GIL.
///
/// # Safety
/// `tensor` must be from [`borrow`].
pub(super) unsafe extern "C" fn advance_version(tensor: &TensorRef) {
    // SAFETY: the origin is a live torch tensor of the proven layout, which keeps its counter alive.
    unsafe { Handle::at(tensor.origin().cast()).advance_version() };
}
