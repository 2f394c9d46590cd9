//! DLPack's managed tensors, in and out.
#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, offset_of};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU8, Ordering};

use dlbridge_abi::call::ObjectHeader;
use dlbridge_abi::dlpack::{
    DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor, FLAG_IS_COPIED, VERSION,
};

use super::ExportId;
use crate::convert::Read;
use crate::object::Object;
use crate::sys::scratch::Scratch;
use crate::tensor::RawDescriptor;
use crate::tensor::owned::foreign_descriptor;
use crate::value::Unpacked;
use crate::{Mismatch, Result, Stream, Tensor, TensorRef, ValueRef};

/// Owns a producer's managed tensor, and runs its deleter exactly once.
pub struct Managed(Form);

enum Form {
    Legacy(NonNull<DLManagedTensor>),
    Versioned(NonNull<DLManagedTensorVersioned>),
}

// SAFETY: the struct is only read, and whoever makes a `Managed` decides where it may be dropped.
unsafe impl Send for Managed {}
// SAFETY: as for `Send`.
unsafe impl Sync for Managed {}

impl Managed {
    /// # Safety
    /// The caller must own `managed`, and drop the result only where its deleter may run.
    pub unsafe fn legacy(managed: NonNull<DLManagedTensor>) -> Self {
        Self(Form::Legacy(managed))
    }

    /// # Safety
    /// As for [`Managed::legacy`].
    pub unsafe fn versioned(managed: NonNull<DLManagedTensorVersioned>) -> Self {
        Self(Form::Versioned(managed))
    }

    /// The producer's descriptor, not yet validated. An unknown major version is refused.
    pub fn raw(&self) -> Read<RawDescriptor> {
        // SAFETY: we own the struct, so it is alive. Another major version may have another layout,
        // so then only the `version` field, which comes first, is read.
        unsafe {
            match self.0 {
                Form::Legacy(managed) => Ok(RawDescriptor::new(managed.as_ref().dl_tensor, 0)),
                Form::Versioned(managed) => match (*managed.as_ptr()).version.major {
                    1 => Ok(RawDescriptor::new(managed.as_ref().dl_tensor, managed.as_ref().flags)),
                    major => Err(Mismatch::new(
                        "BufferError",
                        format_args!("uses DLPack version {major}, and only version 1 is known"),
                    )),
                },
            }
        }
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: we own the struct, whose deleter is in the same place in every version.
        unsafe {
            match self.0 {
                Form::Legacy(managed) => {
                    (*managed.as_ptr()).deleter.map(|run| run(managed.as_ptr()))
                }
                Form::Versioned(managed) => {
                    (*managed.as_ptr()).deleter.map(|run| run(managed.as_ptr()))
                }
            };
        }
    }
}

/// The allocation behind a tensor that we export. The consumer gets a pointer to `managed`.
#[repr(C)]
struct ManagedBox<M> {
    state: ExportState,
    managed: M,
}

/// The part of a [`ManagedBox`] that does not depend on the form of the managed tensor.
struct ExportState {
    free: unsafe fn(*mut ExportState),
    /// A strong reference to the tensor, which is released when the consumer's hold ends.
    tensor: *mut ObjectHeader,
    /// Which of `PRODUCER` and `CONSUMER` still hold the box. Whoever ends the last hold frees it.
    holders: AtomicU8,
    id: Option<ExportId>,
}

const PRODUCER: u8 = 1;
const CONSUMER: u8 = 2;

/// The producer's hold on a managed tensor that it offers to a consumer.
///
/// Consumers disagree on whether they run the deleter when they fail. With this hold the
/// producer can [`reclaim`](Self::reclaim) either way.
pub struct Exported(NonNull<ExportState>);

impl Exported {
    /// Offers `tensor` with its flags. `is_copy` says that nobody else has the memory.
    #[inline(always)]
    pub fn versioned(tensor: Tensor, is_copy: bool) -> (Self, NonNull<DLManagedTensorVersioned>) {
        let RawDescriptor { dl, flags, .. } = tensor.raw();
        let managed = DLManagedTensorVersioned {
            version: VERSION,
            manager_ctx: ptr::null_mut(),
            deleter: Some(delete),
            flags: if is_copy { flags | FLAG_IS_COPIED } else { flags },
            dl_tensor: dl,
        };
        Self::new(tensor.0, managed)
    }

    /// Offers a C-contiguous `tensor` without its strides.
    #[inline(always)]
    pub fn without_strides(tensor: Tensor) -> (Self, NonNull<DLManagedTensorVersioned>) {
        assert!(tensor.is_c_contiguous());
        let managed = strideless(&tensor, tensor.as_dlpack().shape);
        Self::new(tensor.0, managed)
    }

    /// Like [`Exported::without_strides`], for the plain tensor object of another library that
    /// `value` holds, if `accepts` agrees.
    #[inline]
    pub fn foreign_without_strides(
        value: &ValueRef,
        accepts: impl FnOnce(&TensorRef) -> bool,
    ) -> Option<(Self, NonNull<DLManagedTensorVersioned>)> {
        let Unpacked::ForeignTensor(object) = value.unpack() else { return None };
        Scratch::with(|scratch| {
            // SAFETY: it is a tensor object, which keeps its memory and its shape alive.
            let raw =
                Some(unsafe { foreign_descriptor(object) }).filter(|it| !it.dl.shape.is_null())?;
            // SAFETY: as above.
            let checked = unsafe { TensorRef::borrow_plain(&raw, scratch) }?;
            accepts(checked).then(|| Self::new(object.clone(), strideless(checked, raw.dl.shape)))
        })
    }

    /// Offers `tensor` in the form that has no flags.
    pub fn legacy(tensor: Tensor) -> (Self, NonNull<DLManagedTensor>) {
        let dl_tensor = *tensor.as_dlpack();
        Self::new(
            tensor.0,
            DLManagedTensor { dl_tensor, manager_ctx: ptr::null_mut(), deleter: Some(delete) },
        )
    }

    #[inline(always)]
    fn new<M>(tensor: Object, managed: M) -> (Self, NonNull<M>) {
        let state = ExportState {
            // SAFETY: `free` is called once, with the address of this state. That is the first
            // field of a `repr(C)` struct, so it is the address of the box made below.
            free: |state| drop(unsafe { Box::from_raw(state.cast::<ManagedBox<M>>()) }),
            tensor: tensor.into_raw(),
            holders: AtomicU8::new(PRODUCER | CONSUMER),
            id: None,
        };
        let export = NonNull::from(Box::leak(Box::new(ManagedBox { state, managed })));
        // SAFETY: the field lies within the export.
        (Self(export.cast()), unsafe { export.byte_add(offset_of!(ManagedBox<M>, managed)).cast() })
    }

    /// Ends the producer's hold, and returns an id that tells whether the deleter has run.
    ///
    /// # Safety
    /// No consumer may have seen the managed tensor yet.
    pub unsafe fn into_id(self) -> ExportId {
        let id = ExportId::open();
        // SAFETY: our own hold keeps the export alive, and nobody else can reach it.
        unsafe { (*self.0.as_ptr()).id = Some(id) };
        id
    }

    /// The tensor that the consumer holds.
    ///
    /// # Safety
    /// The consumer's hold must last through the call. Only a `Tensor` may have been exported.
    #[inline]
    pub unsafe fn tensor(&self) -> Option<Tensor> {
        // SAFETY: the field is null or a reference, which is only borrowed from the consumer's hold.
        let held = ManuallyDrop::new(unsafe { Object::steal((*self.0.as_ptr()).tensor) });
        Option::clone(&held).map(Tensor)
    }

    /// Makes the consumer hold `tensor`, and returns what it held. If its hold has ended, nothing
    /// changes and the result is `None`.
    ///
    /// # Safety
    /// The consumer must not end its hold meanwhile, must not read the descriptor again, and must
    /// use no memory but that of `tensor` from now on. Only a `Tensor` may have been exported.
    #[inline]
    pub unsafe fn swap(&mut self, tensor: Option<Tensor>) -> Option<Tensor> {
        // SAFETY: our own hold keeps the export alive, and the caller promises that the consumer
        // leaves it alone. The field is null or a reference, which the consumer's hold owns.
        unsafe {
            let export = self.0.as_ptr();
            if (*export).holders.load(Ordering::Acquire) & CONSUMER == 0 {
                return None;
            }
            let new = tensor.map_or(ptr::null_mut(), |tensor| tensor.0.into_raw());
            Object::steal(ptr::replace(&raw mut (*export).tensor, new)).map(Tensor)
        }
    }

    /// Releases the export, unless the consumer has.
    ///
    /// # Safety
    /// No consumer may use the managed tensor after this.
    pub unsafe fn reclaim(self) {
        // SAFETY: our own hold keeps the export alive.
        unsafe { release(self.0.as_ptr()) }
    }
}

#[inline(always)]
fn strideless(tensor: &TensorRef, shape: *mut i64) -> DLManagedTensorVersioned {
    let RawDescriptor { dl, flags, .. } = tensor.raw();
    DLManagedTensorVersioned {
        // DLPack 1.1 is the last version that allows null strides.
        version: DLPackVersion { minor: 1, ..VERSION },
        manager_ctx: ptr::null_mut(),
        deleter: Some(delete),
        flags,
        dl_tensor: DLTensor { shape, strides: ptr::null_mut(), ..dl },
    }
}

impl Drop for Exported {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self` is the producer's only hold, and keeps the box alive until the
        // subtraction. If the consumer's hold remains, the box is not touched again. Otherwise
        // nobody else can reach it, and it is freed here.
        unsafe {
            if (*self.0.as_ptr()).holders.fetch_sub(PRODUCER, Ordering::AcqRel) == PRODUCER {
                ((*self.0.as_ptr()).free)(self.0.as_ptr());
            }
        }
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: this deleter is only put into the `managed` field of a `ManagedBox<M>`. The consumer
    // calls it once, and its hold keeps the box alive until then.
    unsafe { release(managed.byte_sub(offset_of!(ManagedBox<M>, managed)).cast()) }
}

/// Ends the consumer's hold and releases the tensor. It does nothing if that has been done.
///
/// # Safety
/// The caller must have the producer's or the consumer's hold, which keeps `export` alive.
#[inline]
unsafe fn release(export: *mut ExportState) {
    // SAFETY: the fields are copied first, because the producer may free the box as soon as
    // `CONSUMER` is cleared. Only the call that finds that bit set releases the tensor, so it is
    // released once. The box is freed only if that bit was the last hold.
    unsafe {
        let (tensor, id) = ((*export).tensor, (*export).id);
        if let Some(id) = id {
            id.close();
        }
        let holders = match (*export).holders.load(Ordering::Acquire) {
            CONSUMER => CONSUMER, // The producer has let go, so nothing else reads this.
            _ => (*export).holders.fetch_and(!CONSUMER, Ordering::AcqRel),
        };
        if holders == CONSUMER {
            ((*export).free)(export);
        }
        if holders & CONSUMER != 0 {
            drop(Object::steal(tensor));
        }
    }
}

impl Tensor {
    /// Takes over a managed tensor from any DLPack producer. On failure its deleter has run.
    ///
    /// # Safety
    /// The caller must own `managed`, which must be truthful, and whose deleter must work on any
    /// thread. Its contents must be ready on [`Stream::current`].
    pub unsafe fn from_dlpack(managed: NonNull<DLManagedTensorVersioned>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let managed = unsafe { Managed::versioned(managed) };
        let raw = managed.raw();
        let wrap = |raw: RawDescriptor| {
            let raw = RawDescriptor { stream: Stream::current(raw.dl.device.into()), ..raw };
            // SAFETY: a managed tensor keeps what it describes alive.
            unsafe { Self::wrap(raw, managed) }
        };
        raw.and_then(wrap).map_err(|mismatch| mismatch.about("the tensor"))
    }

    /// A managed tensor for any DLPack consumer, which must run its deleter once.
    pub fn into_dlpack(self) -> NonNull<DLManagedTensorVersioned> {
        Exported::versioned(self, false).1
    }
}
