//! The Python object that stands for a native value, and its identity.
//!
//! An object of ours remembers its wrapper, so that it arrives as the same Python object while
//! that lives. When Python drops the wrapper and the object lives on, the wrapper's memory stays
//! parked with the object, and the next trip revives it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::{ManuallyDrop, offset_of};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_core::internal::Unpacked;
use dlbridge_core::{Function, Result, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{Borrowed, ffi};

use crate::callback::Callback;
use crate::convert::TensorClass;
use crate::cpython::owned;
use crate::exception::{Lift, entry};
use crate::runtime::runtime;
use crate::thread::release::when_attached;
use crate::thread::release_value;
use crate::{Obj, PyClass, classes};

/// Every copy of dlbridge reads the fields up to `tensor_class`.
#[repr(C)]
struct Wrapper {
    base: ffi::PyObject,
    value: ManuallyDrop<Value>,
    /// In a container, the class that its tensors come out as; owned, or null.
    tensor_class: *mut ffi::PyObject,
    vectorcall: Option<ffi::vectorcallfunc>,
    weak_references: *mut ffi::PyObject,
}

/// Marks an address in a wrapper slot as parked memory rather than a live wrapper.
const PARKED: usize = 1;

pub(crate) fn is_wrapper_class(class: &PyClass<'_>) -> bool {
    // SAFETY: the class is alive.
    let dealloc = unsafe { (*class.as_type_ptr()).tp_dealloc };
    dealloc.is_some_and(|dealloc| ptr::fn_addr_eq(dealloc, runtime().wrapper_dealloc))
}

#[inline]
fn fields(object: &Obj<'_>) -> Option<*mut Wrapper> {
    is_wrapper_class(&crate::cpython::class_of(object)).then(|| object.as_ptr().cast())
}

/// The value of `object`, if it is a wrapper.
#[inline]
pub(crate) fn value_of<'a>(object: &'a Obj<'_>) -> Option<&'a Value> {
    // SAFETY: a wrapper's value does not change while it lives.
    fields(object).map(|wrapper| unsafe { &*(*wrapper).value })
}

/// The class for the tensors in `object`, if it is a container that has one.
#[inline]
pub(crate) fn tensor_class_of<'a, 'py>(object: &'a Obj<'py>) -> TensorClass<'a, 'py> {
    // SAFETY: the field does not change, and is null or a class that the wrapper keeps alive.
    unsafe {
        Some(
            Borrowed::from_ptr_or_opt(object.py(), (*fields(object)?).tensor_class)?
                .cast_unchecked(),
        )
    }
}

/// The wrapper of `value`. Tensors in a container come out of it as `class`.
#[inline]
pub(crate) fn wrap<'py>(
    py: Python<'py>,
    value: &ValueRef,
    class: TensorClass<'_, 'py>,
) -> Result<Obj<'py>> {
    // SAFETY: the thread is attached, and the entry returns a new reference or raises.
    unsafe {
        owned(py, (runtime().wrap)(value, class.map_or(ptr::null_mut(), |class| class.as_ptr())))
    }
}

/// # Safety
/// The thread must be attached, and `tensor_class` must be null or a class.
pub(crate) unsafe extern "C" fn wrap_entry(
    value: &ValueRef,
    tensor_class: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    // SAFETY: the caller's promise.
    let py = unsafe { Python::assume_attached() };
    entry(py, || {
        let class = classes::class_for(py, value)?;
        // SAFETY: only this module uses the slot, and `free_parked` frees what it leaves there.
        let Some(slot) = value.as_object().and_then(|object| unsafe { object.wrapper_slot() })
        else {
            // SAFETY: the caller's promise.
            return unsafe { build(&class, value.to_value()?, tensor_class, None) };
        };
        // SAFETY: the caller's promise; the slot belongs to this value, and so to this class.
        unsafe {
            let memory = match with_slots_locked(|| claim(py, slot)) {
                Ok(live)
                    if tensor_class.is_null()
                        || !value.as_object().is_some_and(|native| native.may_hold_tensors())
                        || (*live.as_ptr().cast::<Wrapper>()).tensor_class == tensor_class =>
                {
                    return Ok(live);
                }
                // The remembered wrapper would hand out tensors of another class.
                Ok(_) => return build(&class, value.to_value()?, tensor_class, None),
                Err(parked) => parked,
            };
            let new = build(&class, value.to_value()?, tensor_class, memory)?;
            // Allocating can collect garbage, which can run Python, which can wrap this value.
            let (winner, unused) = with_slots_locked(|| match claim(py, slot) {
                Ok(live) => (Some(live), None),
                Err(parked) => {
                    slot.store(new.as_ptr().cast(), Ordering::Release);
                    (None, parked)
                }
            });
            unused.inspect(|memory| free(memory.as_ptr().cast()));
            Ok(winner.unwrap_or(new))
        }
    })
}

/// A wrapper of a class that is not the value's usual one, which the value does not remember.
pub(crate) fn wrap_as<'py>(
    class: &PyClass<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
) -> Result<Obj<'py>> {
    assert!(is_wrapper_class(class));
    // SAFETY: the class has the layout of a wrapper.
    unsafe { build(class, value, tensor_class.map_or(ptr::null_mut(), |it| it.as_ptr()), None) }
}

/// The wrapper of a new function, as an instance of the callable `class`, which it remembers.
pub(crate) fn wrap_method<'py>(class: &PyClass<'py>, function: Function) -> Result<Obj<'py>> {
    // SAFETY: the class is alive.
    let is_collected = unsafe { ffi::PyType_IS_GC(class.as_type_ptr()) } != 0;
    assert!(is_collected && function.as_object().is_unique());
    let wrapper = wrap_as(class, function.clone().into(), None)?;
    // SAFETY: nobody else has seen the slot, and the memory would serve a `dlbridge.Function`.
    if let Some(slot) = unsafe { function.as_object().wrapper_slot() } {
        slot.store(wrapper.as_ptr().cast(), Ordering::Release);
    }
    Ok(wrapper)
}

/// Orders all changes to wrapper slots. With a GIL, that does.
#[inline]
fn with_slots_locked<R>(section: impl FnOnce() -> R) -> R {
    static LOCK: dlbridge_core::internal::SpinLock = dlbridge_core::internal::SpinLock::new();
    if cfg!(Py_GIL_DISABLED) { LOCK.with(section) } else { section() }
}

/// The live wrapper in `slot`, or else the memory that was parked there.
///
/// # Safety
/// The slots must be locked.
#[inline]
unsafe fn claim<'py>(
    py: Python<'py>,
    slot: &AtomicPtr<c_void>,
) -> Result<Obj<'py>, Option<NonNull<ffi::PyObject>>> {
    let word = slot.load(Ordering::Acquire).cast::<ffi::PyObject>();
    if word.is_null() {
        return Err(None);
    }
    if word.addr() & PARKED != 0 {
        slot.store(ptr::null_mut(), Ordering::Release);
        return Err(NonNull::new(word.map_addr(|address| address & !PARKED)));
    }
    // SAFETY: a wrapper leaves the slot, under the lock, before its memory goes.
    unsafe {
        #[cfg(Py_GIL_DISABLED)]
        return (ffi::PyUnstable_TryIncRef(word) != 0)
            .then(|| Bound::from_owned_ptr(py, word))
            .ok_or(None);
        // Near the stack's limit, Python puts off the destruction of an object that is already dead.
        #[cfg(not(Py_GIL_DISABLED))]
        (ffi::Py_REFCNT(word) > 0).then(|| Bound::from_borrowed_ptr(py, word)).ok_or(None)
    }
}

/// # Safety
/// `class` must be a wrapper class, `tensor_class` null or a class, and `memory` that of a dead
/// wrapper of `class`.
#[inline]
unsafe fn build<'py>(
    class: &PyClass<'py>,
    value: Value,
    tensor_class: *mut ffi::PyObject,
    memory: Option<NonNull<ffi::PyObject>>,
) -> Result<Obj<'py>> {
    // SAFETY: the caller's promise. Every field is written before the collector sees the object.
    unsafe {
        let (py, class) = (class.py(), class.as_type_ptr());
        let is_collected = ffi::PyType_IS_GC(class) != 0;
        let object = match memory {
            Some(memory) => ffi::PyObject_Init(memory.as_ptr(), class),
            None if is_collected => ffi::PyObject_GC_New(class),
            None => ffi::PyObject_New(class),
        };
        let object = owned(py, object)?;
        let wrapper = object.as_ptr().cast::<Wrapper>();
        ffi::Py_XINCREF(tensor_class);
        (&raw mut (*wrapper).value).write(ManuallyDrop::new(value));
        (*wrapper).tensor_class = tensor_class;
        (*wrapper).vectorcall = Some(classes::function::vectorcall);
        (*wrapper).weak_references = ptr::null_mut();
        #[cfg(Py_GIL_DISABLED)]
        ffi::PyUnstable_EnableTryIncRef(object.as_ptr());
        if is_collected {
            ffi::PyObject_GC_Track(object.as_ptr().cast());
        }
        Ok(object)
    }
}

/// # Safety
/// `memory` must be a dead wrapper's, and the thread attached. Its class is never freed.
unsafe extern "C" fn free(memory: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe {
        if ffi::PyType_IS_GC(ffi::Py_TYPE(memory.cast())) != 0 {
            ffi::PyObject_GC_Del(memory)
        } else {
            ffi::PyObject_Free(memory)
        }
    }
}

/// # Safety
/// `word` must come from the slot of a dead object, where it can only have been parked.
pub(crate) unsafe extern "C" fn free_parked(word: NonNull<c_void>) {
    // SAFETY: the caller's promise.
    unsafe { when_attached(free, word.as_ptr().map_addr(|address| address & !PARKED)) }
}

pub(crate) unsafe extern "C" fn dealloc(object: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, with the GIL, on a wrapper that `build` filled.
    unsafe {
        let (py, class, wrapper) =
            (Python::assume_attached(), ffi::Py_TYPE(object), object.cast::<Wrapper>());
        let (value, tensor_class) =
            (ManuallyDrop::take(&mut (*wrapper).value), (*wrapper).tensor_class);
        let slot = value.as_object().and_then(|native| native.wrapper_slot());
        let replace = |old: *mut ffi::PyObject, new: *mut ffi::PyObject| {
            slot.is_some_and(|slot| {
                with_slots_locked(|| {
                    let matches = slot.load(Ordering::Acquire) == old.cast();
                    matches.then(|| slot.store(new.cast(), Ordering::Release)).is_some()
                })
            })
        };
        // First of all, since the callbacks of weak references could ask for the wrapper.
        let was_remembered = replace(object, ptr::null_mut());
        if ffi::PyType_IS_GC(class) != 0 {
            ffi::PyObject_GC_UnTrack(object.cast());
        }
        if cfg!(Py_GIL_DISABLED) || !(*wrapper).weak_references.is_null() {
            ffi::PyObject_ClearWeakRefs(object);
        }
        let lives_on =
            was_remembered && value.as_object().is_some_and(|native| native.strong_count() > 1);
        if !(lives_on && replace(ptr::null_mut(), object.map_addr(|address| address | PARKED))) {
            free(object.cast());
        }
        ffi::Py_DECREF(class.cast());
        ffi::Py_XDECREF(tensor_class);
        release_value(py, value);
    }
}

/// A value that is dropped through [`release_value`].
pub(crate) struct Kept(Value);

impl Kept {
    /// # Safety
    /// The result must be dropped on an attached thread.
    pub unsafe fn new(value: Value) -> Self {
        Self(value)
    }

    pub fn value(&self) -> &ValueRef {
        &self.0
    }
}

impl Drop for Kept {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        release_value(unsafe { Python::assume_attached() }, std::mem::take(&mut self.0));
    }
}

/// Shows the collector a callback's objects, if this wrapper is all that keeps the callback.
pub(crate) unsafe extern "C" fn traverse(
    object: *mut ffi::PyObject,
    visit: ffi::visitproc,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: Python passes a live wrapper, and a visitor that takes any object.
    unsafe {
        let sole_callback = match (*object.cast::<Wrapper>()).value.unpack() {
            Unpacked::Function(function) if function.as_object().is_unique() => {
                Callback::of(function)
            }
            _ => None,
        };
        let references =
            sole_callback.into_iter().flat_map(Callback::references).filter(|held| !held.is_null());
        references.map(|held| visit(held, argument)).find(|&outcome| outcome != 0).unwrap_or(0)
    }
}

/// What a wrapper class does beyond holding its value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ability {
    None,
    /// Other wrapper classes derive from it.
    Base,
    Call,
    /// It can be called with its receiver first, so that Python need not bind it.
    Method,
    Buffer,
}

/// A new wrapper class, which is never freed. Its methods are added as attributes.
pub(crate) fn new_class<'py>(
    py: Python<'py>,
    name: &'static CStr,
    doc: &CStr,
    base: Option<&PyClass<'py>>,
    ability: Ability,
) -> Result<PyClass<'py>> {
    let offset = |name: &'static CStr, offset: usize| ffi::PyMemberDef {
        name: name.as_ptr(),
        type_code: ffi::Py_T_PYSSIZET,
        offset: offset as _,
        flags: ffi::Py_READONLY,
        doc: ptr::null(),
    };
    let slot = |slot, pfunc: *const ()| ffi::PyType_Slot { slot, pfunc: pfunc.cast_mut().cast() };
    let mut members = vec![offset(c"__weaklistoffset__", offset_of!(Wrapper, weak_references))];
    let mut slots = vec![
        slot(ffi::Py_tp_dealloc, runtime().wrapper_dealloc as _),
        slot(ffi::Py_tp_doc, doc.as_ptr().cast()),
    ];
    let mut flags = ffi::Py_TPFLAGS_DEFAULT | ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION;
    match ability {
        Ability::None => {}
        Ability::Base => flags |= ffi::Py_TPFLAGS_BASETYPE,
        Ability::Call | Ability::Method => {
            if ability == Ability::Method {
                flags |= ffi::Py_TPFLAGS_METHOD_DESCRIPTOR;
            }
            flags |= ffi::Py_TPFLAGS_HAVE_GC | ffi::Py_TPFLAGS_HAVE_VECTORCALL;
            members.push(offset(c"__vectorcalloffset__", offset_of!(Wrapper, vectorcall)));
            slots.extend([
                slot(ffi::Py_tp_call, ffi::PyVectorcall_Call as _),
                slot(ffi::Py_tp_traverse, traverse as _),
            ]);
        }
        Ability::Buffer => slots.extend([
            slot(ffi::Py_bf_getbuffer, crate::tensor::buffer::get_buffer as _),
            slot(ffi::Py_bf_releasebuffer, crate::tensor::buffer::release_buffer as _),
        ]),
    }
    members.push(ffi::PyMemberDef::default());
    slots.extend([slot(ffi::Py_tp_members, members.as_ptr().cast()), slot(0, ptr::null())]);
    let mut spec = ffi::PyType_Spec {
        name: name.as_ptr(),
        basicsize: size_of::<Wrapper>() as c_int,
        itemsize: 0,
        flags: flags as _,
        slots: slots.as_mut_ptr(),
    };
    let bases = base.map(|base| PyTuple::new(py, [base])).transpose().lift(py)?;
    // SAFETY: the spec is complete, its name is static, and Python copies the rest.
    let class = unsafe {
        owned(
            py,
            ffi::PyType_FromSpecWithBases(
                &raw mut spec,
                bases.as_ref().map_or(ptr::null_mut(), Bound::as_ptr),
            ),
        )
    }?;
    std::mem::forget(class.clone());
    class.cast_into().lift(py)
}

/// Stops further changes to `class`, and to the class of its instances.
pub(crate) fn freeze(class: &PyClass<'_>) {
    // SAFETY: nothing else has seen the class yet, and the flag only makes Python refuse more.
    unsafe {
        let flags = (&raw mut (*class.as_type_ptr()).tp_flags).cast::<std::ffi::c_ulong>();
        *flags |= ffi::Py_TPFLAGS_IMMUTABLETYPE;
    }
}
