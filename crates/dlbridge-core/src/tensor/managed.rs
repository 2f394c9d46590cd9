//! DLPack's managed tensors, in and out.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU8, Ordering};

use dlbridge_abi::call::ObjectHeader;
use dlbridge_abi::dlpack::{DLManagedTensor, DLManagedTensorVersioned, FLAG_IS_COPIED, VERSION};

use super::Spec;
use crate::convert::Read;
use crate::object::Object;
use crate::{Mismatch, Result, Stream, Tensor};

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

    /// The producer's description.
    pub fn spec(&self) -> Read<Spec> {
        // SAFETY: we own the struct. Of another major version only the version is read.
        unsafe {
            match self.0 {
                Form::Legacy(managed) => Ok(Spec::new(managed.as_ref().dl_tensor, 0)),
                Form::Versioned(managed) => match (*managed.as_ptr()).version.major {
                    1 => Ok(Spec::new(managed.as_ref().dl_tensor, managed.as_ref().flags)),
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

/// Both forms of a managed tensor, of which one is handed out.
struct Export {
    versioned: DLManagedTensorVersioned,
    legacy: DLManagedTensor,
    /// Owned on behalf of the consumer.
    tensor: *mut ObjectHeader,
    /// Who has yet to let go. The last one frees this.
    holders: AtomicU8,
}

const PRODUCER: u8 = 1;
const CONSUMER: u8 = 2;

/// The producer's hold on a managed tensor that it offers to a consumer.
///
/// Consumers disagree on whether they run the deleter when they fail, and TensorFlow runs it
/// without saying so. With this hold the producer can [`reclaim`](Self::reclaim) either way.
pub struct Exported(NonNull<Export>);

impl Exported {
    /// Offers `tensor`. `is_copy` tells the consumer that nobody else has the memory.
    #[inline]
    pub fn new(tensor: Tensor, is_copy: bool) -> Self {
        let Spec { dl, flags, .. } = tensor.spec();
        let export = Export {
            versioned: DLManagedTensorVersioned {
                version: VERSION,
                manager_ctx: ptr::null_mut(),
                deleter: Some(delete::<_, { offset_of!(Export, versioned) }>),
                flags: if is_copy { flags | FLAG_IS_COPIED } else { flags },
                dl_tensor: dl,
            },
            legacy: DLManagedTensor {
                dl_tensor: dl,
                manager_ctx: ptr::null_mut(),
                deleter: Some(delete::<_, { offset_of!(Export, legacy) }>),
            },
            tensor: tensor.0.into_raw(),
            holders: AtomicU8::new(PRODUCER | CONSUMER),
        };
        Self(Box::leak(Box::new(export)).into())
    }

    /// The form with flags.
    #[inline]
    pub fn versioned(&self) -> NonNull<DLManagedTensorVersioned> {
        // SAFETY: the field lies within the export.
        unsafe { self.0.byte_add(offset_of!(Export, versioned)).cast() }
    }

    /// The form without flags.
    pub fn legacy(&self) -> NonNull<DLManagedTensor> {
        // SAFETY: the field lies within the export.
        unsafe { self.0.byte_add(offset_of!(Export, legacy)).cast() }
    }

    /// Releases the export, unless the consumer has.
    ///
    /// # Safety
    /// No consumer may use the managed tensor after this.
    pub unsafe fn reclaim(self) {
        // SAFETY: our own hold keeps the export alive.
        unsafe { let_go(self.0.as_ptr(), CONSUMER) }
    }
}

impl Drop for Exported {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the producer's one hold.
        unsafe { let_go(self.0.as_ptr(), PRODUCER) }
    }
}

unsafe extern "C" fn delete<M, const OFFSET: usize>(managed: *mut M) {
    // SAFETY: the struct lies at `OFFSET` in an export that the consumer holds.
    unsafe { let_go(managed.byte_sub(OFFSET).cast(), CONSUMER) }
}

/// Ends the hold of `who`, unless it has ended.
///
/// # Safety
/// Some hold of the caller's must keep `export` alive.
#[inline]
unsafe fn let_go(export: *mut Export, who: u8) {
    // SAFETY: each hold ends once, and nothing is read after ours has.
    unsafe {
        let tensor = (*export).tensor;
        let holders = (*export).holders.fetch_and(!who, Ordering::AcqRel);
        if holders == who {
            drop(Box::from_raw(export));
        }
        if holders & who == CONSUMER {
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
        let spec = managed.spec();
        let wrap = |spec: Spec| {
            let spec = Spec { stream: Stream::current(spec.dl.device.into()), ..spec };
            // SAFETY: a managed tensor keeps what it describes alive.
            unsafe { Self::wrap(spec, managed) }
        };
        spec.and_then(wrap).map_err(|mismatch| mismatch.about("the tensor"))
    }

    /// A managed tensor for any DLPack consumer, which must run its deleter once.
    pub fn into_dlpack(self) -> NonNull<DLManagedTensorVersioned> {
        Exported::new(self, false).versioned()
    }
}
