//! Keeps a tensor's memory alive, whatever Python does to the tensor or its storage.
//!
//! A storage frees its memory by calling a deleter, when it dies and when it gets other memory. On
//! the CPU, the first anchor replaces that deleter with one that counts owners.
//!
//! torch knows shared memory and a device's memory by their deleters, so those must stay. Only
//! resizing frees such memory, so its storage is held, and cannot be resized while it is anchored.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::offset_of;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering, fence};

use dlbridge_core::for_python::{RawDescriptor, Read, SpinLock, Work};
use dlbridge_core::{Result, Tensor, TensorRef};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyByteArray, PySlice};

use super::{Torch, hooks};
use crate::Obj;
use crate::cpython::entry::attached;
use crate::cpython::{OrError, call_method, call_with, optional_attribute, sparing_exception};
use crate::runtime::borrowed::Anchorable;
use crate::runtime::{Anchor, runtime};
use crate::tensor::frameworks::lookup;
use crate::tensor::{anchored, given_other_memory};

/// The start of a `c10::StorageImpl`.
#[repr(C)]
pub(super) struct Storage {
    header: [usize; 2],
    pub data: *mut c_void,
    /// A `std::unique_ptr` of the deleter's argument. Which of the two is first depends on the C++
    /// library.
    deleter_and_context: [AtomicPtr<c_void>; 2],
    device_type: i8,
    size: i64,
    is_size_symbolic: bool,
    is_resizable: bool,
    /// These ask for a copy, a warning or an error before the memory is used.
    cautions: [u8; 6],
}

impl Storage {
    /// The address and size of the memory, if torch hands that out with no further steps.
    #[inline(always)]
    pub fn plain_memory(&self) -> Option<(*mut c_void, i64)> {
        (!self.is_size_symbolic && self.cautions == [0; 6]).then_some((self.data, self.size))
    }
}

const CPU: i8 = 0;

/// How the storages of this torch are anchored. It proves that they have the layout of [`Storage`].
pub(super) struct Anchoring {
    /// Where the context is in [`Storage::deleter_and_context`].
    context_at: usize,
    /// The address of the deleter of memory that torch was lent, as by `from_numpy` or DLPack.
    lent_deleter: usize,
    counting: &'static CountingDeleter,
}

/// All copies of dlbridge use the first one's, so that none puts a second deleter in front.
#[repr(C)]
struct CountingDeleter {
    /// Orders the replacements of deleters, which a free-threaded Python does not.
    lock: SpinLock,
    /// Makes a context with one owner, from the old deleter and its context.
    new: extern "C" fn(Work, *mut c_void) -> *mut c_void,
    add_owner: Work,
    delete: Work,
}

struct Counted {
    owners: AtomicUsize,
    deleter: Work,
    context: *mut c_void,
}

static COUNTING: CountingDeleter =
    CountingDeleter { lock: SpinLock::new(), new: new_counted, add_owner, delete };

extern "C" fn new_counted(deleter: Work, context: *mut c_void) -> *mut c_void {
    Box::into_raw(Box::new(Counted { owners: AtomicUsize::new(1), deleter, context })).cast()
}

unsafe extern "C" fn add_owner(counted: *mut c_void) {
    // SAFETY: the caller passes a context from `new_counted` that has an owner.
    unsafe { &*counted.cast::<Counted>() }.owners.fetch_add(1, Ordering::Relaxed);
}

unsafe extern "C" fn delete(counted: *mut c_void) {
    // SAFETY: each owner calls this once, so the last has the context to itself. As in torch, a
    // deleter is not called for a null context.
    unsafe {
        if (*counted.cast::<Counted>()).owners.fetch_sub(1, Ordering::Release) == 1 {
            fence(Ordering::Acquire);
            let Counted { deleter, context, .. } = *Box::from_raw(counted.cast());
            if !context.is_null() {
                deleter(context);
            }
        }
    }
}

/// The `StorageImpl` of an `UntypedStorage`.
fn address_of(storage: &Obj<'_>) -> Result<*mut Storage> {
    let address = storage.getattr(intern!(storage.py(), "_cdata")).and_then(|it| it.extract());
    address.map(ptr::with_exposed_provenance_mut).or_error(storage.py())
}

impl Anchoring {
    /// `None` if some sample storages do not look as expected.
    pub fn load(py: Python<'_>) -> Result<Option<Self>> {
        const SIZE: usize = 24;
        let class = lookup(py, "torch", "UntypedStorage")?;
        let sample = class.call1((SIZE,)).or_error(py)?;
        // A slice of a storage cannot be resized.
        let slice = sample.get_item(PySlice::new(py, 0, 8, 1)).or_error(py)?;
        let data = call_method(&sample, "data_ptr")?.extract::<usize>().or_error(py)?;
        let (bytes, dtype) = (PyByteArray::new(py, &[0]).into_any(), lookup(py, "torch", "uint8")?);
        let lent = call_with(&lookup(py, "torch", "frombuffer")?, &[&bytes], &[("dtype", dtype)])?;
        let lent = call_method(&lent, "untyped_storage")?;
        let (storage, fixed, on_loan) =
            (address_of(&sample)?, address_of(&slice)?, address_of(&lent)?);
        // SAFETY: every `StorageImpl` is larger than `Storage`. Only plain words and bytes are
        // read, and none is followed. The snapshot of the ABI keeps `CountingDeleter` as it is.
        unsafe {
            let is_resizable =
                |it: *mut Storage| it.cast::<u8>().add(offset_of!(Storage, is_resizable)).read();
            let agrees = ((*storage).data.addr(), (*storage).size as usize) == (data, SIZE)
                && (*storage).device_type == CPU
                && [storage, fixed].map(is_resizable) == [1, 0];
            // The context of the default allocator is the memory itself.
            let is_context = |word: &AtomicPtr<c_void>| word.load(Ordering::Relaxed).addr() == data;
            let context_at = (*storage).deleter_and_context.iter().position(is_context);
            let counting = runtime().agree_on(py, c"dlbridge.torch_deleter", &COUNTING)?;
            Ok(context_at.filter(|_| agrees).map(|context_at| {
                let lent_deleter =
                    (*on_loan).deleter_and_context[1 - context_at].load(Ordering::Relaxed);
                Self { context_at, lent_deleter: lent_deleter.addr(), counting }
            }))
        }
    }

    /// Anchors a storage on the CPU without running Python. `None` if its memory may be special.
    ///
    /// # Safety
    /// `storage` must be alive.
    #[inline]
    pub unsafe fn quickly(&self, storage: NonNull<Storage>) -> Option<Anchor> {
        // SAFETY: the caller's promise. Memory that is its own context is the default allocator's.
        unsafe {
            let Storage { data, deleter_and_context: words, device_type, .. } = storage.as_ref();
            let deleter = words[1 - self.context_at].load(Ordering::Acquire).addr();
            let is_ordinary = deleter == self.counting.delete as usize
                || deleter == self.lent_deleter
                || words[self.context_at].load(Ordering::Relaxed) == *data;
            (*device_type == CPU && is_ordinary).then(|| self.count(words))
        }
    }

    /// The addresses of a storage's memory.
    ///
    /// # Safety
    /// `storage` must be alive.
    #[inline]
    pub unsafe fn memory(&self, storage: NonNull<Storage>) -> Range<i64> {
        // SAFETY: the caller's promise, and `self` proves the layout.
        let Storage { data, size, .. } = unsafe { storage.as_ref() };
        data.addr() as i64..(data.addr() as i64).wrapping_add(*size)
    }

    /// Adds an owner of the memory, and first puts the counting deleter in place if need be.
    ///
    /// # Safety
    /// `words` must be those of a live storage, whose deleter torch does not go by.
    #[inline]
    unsafe fn count(&self, words: &[AtomicPtr<c_void>; 2]) -> Anchor {
        let CountingDeleter { lock, new, add_owner, delete } = self.counting;
        let (context, deleter) = (&words[self.context_at], &words[1 - self.context_at]);
        let other_deleter =
            || Some(deleter.load(Ordering::Acquire)).filter(|&it| it != *delete as _);
        // SAFETY: the word holds a deleter. The new context takes it and its context over, and the
        // storage is the first owner. The deleter is stored last, so whoever finds ours there finds
        // our context too. The anchor is the owner that is added.
        unsafe {
            if other_deleter().is_some() {
                lock.with(|| {
                    let Some(old) = other_deleter() else { return };
                    let old = std::mem::transmute::<*mut c_void, Work>(old);
                    context.store(new(old, context.load(Ordering::Relaxed)), Ordering::Relaxed);
                    deleter.store(*delete as _, Ordering::Release);
                });
            }
            let counted = context.load(Ordering::Relaxed);
            add_owner(counted);
            Anchor::new(*delete, counted)
        }
    }

    /// Anchors any storage, given as an `UntypedStorage`.
    fn anchor(&self, storage: Obj<'_>) -> Result<Anchor> {
        let py = storage.py();
        let Some(fields) = NonNull::new(address_of(&storage)?) else {
            return Ok(Anchor::object(storage));
        };
        // SAFETY: the Python object keeps the storage alive, and `self` proves its layout.
        unsafe {
            if fields.as_ref().data.is_null() {
                return Ok(Anchor::object(storage));
            }
            if let Some(anchor) = self.quickly(fields) {
                return Ok(anchor);
            }
            let is_shared = || call_method(&storage, "is_shared")?.is_truthy().or_error(py);
            if fields.as_ref().device_type != CPU || is_shared()? {
                change_holders(&storage, 1)?;
                return Ok(Anchor::new(release_storage, storage.into_ptr().cast()));
            }
            // This gives a lazy clone memory of its own.
            call_method(&storage, "data_ptr")?;
            Ok(self.count(&fields.as_ref().deleter_and_context))
        }
    }
}

/// Counts the anchors that hold a storage, which is not resizable while it has any. The count is an
/// attribute, so that all copies of dlbridge see it.
///
/// # Safety
/// The storage must have the layout of [`Storage`].
unsafe fn change_holders(storage: &Obj<'_>, change: i64) -> Result<()> {
    const HOLDERS: &str = "_dlbridge_holders";
    let (py, fields) = (storage.py(), address_of(storage)?);
    // SAFETY: the caller's promise. Only a storage that was resizable gets the attribute.
    with_critical_section(storage, || unsafe {
        let holders = match optional_attribute(storage, HOLDERS)? {
            Some(holders) => holders.extract::<i64>().or_error(py)? + change,
            None if (*fields).is_resizable => change,
            None => return Ok(()),
        };
        storage.setattr(HOLDERS, holders).or_error(py)?;
        (*fields).is_resizable = holders == 0;
        Ok(())
    })
}

unsafe extern "C" fn release_storage(storage: *mut c_void) {
    // SAFETY: an anchor is released on an attached thread, and this one owns a reference.
    unsafe {
        attached(|py| {
            let storage = Bound::from_owned_ptr(py, storage.cast());
            let _ = sparing_exception(py, || change_holders(&storage, -1));
        })
    }
}

/// torch's tensors, of any subclass.
pub(in crate::tensor) enum Tensors {}

impl Anchorable for Tensors {
    fn anchor(tensor: &Obj<'_>) -> Result<Anchor> {
        let torch = Torch::get(tensor.py())?;
        super::shim::anchor(torch, tensor).map_or_else(|| anchor(torch, torch.storage(tensor)?), Ok)
    }
}

/// If the layout is unknown, holding the storage at least covers `set_` and `.data = …`.
fn anchor(torch: &Torch, storage: Obj<'_>) -> Result<Anchor> {
    match &torch.anchoring {
        Some(anchoring) => anchoring.anchor(storage),
        None => Ok(Anchor::object(storage)),
    }
}

fn memory_of(storage: &Obj<'_>) -> Result<Range<i64>> {
    let number = |name| call_method(storage, name)?.extract::<i64>().or_error(storage.py());
    let start = number("data_ptr")?;
    Ok(start..start + number("nbytes")?)
}

fn lies_in(memory: Range<i64>, tensor: &TensorRef) -> bool {
    let first = tensor.data_ptr().addr() as i64;
    tensor.is_empty() || (memory.start <= first && first + tensor.byte_span().end <= memory.end)
}

/// Whether `tensor` lies in the memory that the storage of `object` has now.
pub(in crate::tensor) fn storage_has(object: &Obj<'_>, tensor: &TensorRef) -> Result<bool> {
    let torch = Torch::get(object.py())?;
    let ask = || memory_of(&torch.storage(object)?);
    Ok(lies_in(super::shim::memory_of(torch, object).map_or_else(ask, Ok)?, tensor))
}

/// An owned form of `tensor`, which has come from `object` and must still lie in its storage.
pub(super) fn hold(object: &Obj<'_>, tensor: &TensorRef) -> Read<Tensor> {
    let torch = Torch::get(object.py())?;
    let storage = torch.storage(object)?;
    let anchor = anchor(torch, storage.clone())?;
    if !lies_in(memory_of(&storage)?, tensor) {
        return Err(given_other_memory().into());
    }
    // SAFETY: the elements lie within the anchored memory.
    unsafe {
        anchored(RawDescriptor { hooks: Some(&hooks::HOOKS), ..tensor.raw() }, object, anchor)
    }
}
