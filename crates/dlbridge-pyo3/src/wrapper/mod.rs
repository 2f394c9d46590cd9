//! The Python object that stands for a native value.
#![allow(unsafe_code)]

mod class;
mod life;

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering;

use dlbridge_core::{Function, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::{Borrowed, ffi};

pub(crate) use self::class::{Behaviour, freeze, new_class};
use self::life::{build, remembered_or_new};
pub(crate) use self::life::{dealloc, free_parked};
use crate::cpython::{class_of, is_sole_reference};
use crate::runtime::{is_native_tensor_class, runtime};
use crate::{Obj, TensorClass, TypeObj, classes};

/// Every copy of dlbridge knows the fields up to `weak_references`.
#[repr(C)]
struct Wrapper {
    base: ffi::PyObject,
    value: ManuallyDrop<Value>,
    /// In a container, the class that its tensors come out as; owned, or null.
    tensor_class: *mut ffi::PyObject,
    weak_references: *mut ffi::PyObject,
    vectorcall: Option<ffi::vectorcallfunc>,
}

pub(crate) fn is_wrapper_class(class: &TypeObj<'_>) -> bool {
    // SAFETY: the class is alive.
    let dealloc = unsafe { (*class.as_type_ptr()).tp_dealloc };
    dealloc.is_some_and(|dealloc| ptr::fn_addr_eq(dealloc, runtime().wrapper_dealloc))
}

#[inline]
fn fields(object: &Obj<'_>) -> Option<*mut Wrapper> {
    is_wrapper_class(&class_of(object)).then(|| object.as_ptr().cast())
}

/// The value of `object`, if it is a wrapper.
#[inline]
pub(crate) fn value_of<'a>(object: &'a Obj<'_>) -> Option<&'a Value> {
    // SAFETY: a wrapper's value does not change while it lives.
    fields(object).map(|wrapper| unsafe { &*(*wrapper).value })
}

/// The tensor of `object`, if it is a `dlbridge.Tensor`.
#[inline(always)]
pub(crate) fn tensor_of<'a>(object: &'a Obj<'_>) -> Option<&'a Tensor> {
    // SAFETY: an instance that Python can reach holds a tensor of ours, which does not change.
    is_native_tensor_class(&class_of(object))
        .then(|| unsafe { Tensor::in_value(&(*object.as_ptr().cast::<Wrapper>()).value) })
}

/// Whether `object` is the wrapper of `tensor`, and not one from [`wrap_tensor_anew`].
#[inline(always)]
pub(crate) fn is_remembered(object: &Obj<'_>, tensor: &Tensor) -> bool {
    // SAFETY: the slot is only read, and every `Tensor` is ours.
    let slot = unsafe { tensor.as_object().own_wrapper_slot() };
    slot.load(Ordering::Relaxed) == object.as_ptr().cast()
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

/// What the first copy of dlbridge does for [`Runtime::wrap`](crate::runtime::Runtime::wrap).
pub(crate) fn make_wrapper<'py>(
    py: Python<'py>,
    value: &ValueRef,
    tensor_class: TensorClass<'_, '_>,
) -> Result<Obj<'py>> {
    // SAFETY: the class is the value's.
    unsafe { remembered_or_new(&classes::class_for(py, value)?, value.to_value()?, tensor_class) }
}

/// What it does for [`Runtime::wrap_tensor`](crate::runtime::Runtime::wrap_tensor).
#[inline(always)]
pub(crate) fn make_tensor_wrapper(
    py: Python<'_>,
    tensor: Tensor,
    is_remembered: bool,
) -> Result<Obj<'_>> {
    let class = runtime().tensor_class(py).expect("dlbridge has started");
    // SAFETY: the class is that of tensors.
    unsafe {
        if is_remembered {
            remembered_or_new(&class, tensor.into(), None)
        } else {
            build(&class, tensor.into(), None, None)
        }
    }
}

/// The wrapper of `tensor`.
#[inline(always)]
pub(crate) fn wrap_tensor(py: Python<'_>, tensor: Tensor) -> Result<Obj<'_>> {
    runtime().wrap_tensor(py, tensor, true)
}

/// A wrapper that `tensor` does not remember, to own it on behalf of another object.
#[inline(always)]
pub(crate) fn wrap_tensor_anew(py: Python<'_>, tensor: Tensor) -> Result<Obj<'_>> {
    runtime().wrap_tensor(py, tensor, false)
}

/// A wrapper of a class that is not the value's usual one, which the value does not remember.
pub(crate) fn wrap_as<'py>(
    class: &TypeObj<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
) -> Result<Obj<'py>> {
    assert!(is_wrapper_class(class));
    // SAFETY: the class has the layout of a wrapper.
    unsafe { build(class, value, tensor_class, None) }
}

/// The wrapper of a new function, as an instance of the callable `class`, which it remembers.
pub(crate) fn wrap_method<'py>(class: &TypeObj<'py>, function: Function) -> Result<Obj<'py>> {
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

/// A `dlbridge.Tensor` that is the base of an array, and changes its tensor along with it.
pub(crate) enum TensorHolder {}

impl TensorHolder {
    /// Empties `object`, if it is a `dlbridge.Tensor` that nothing but its one owner knows of.
    ///
    /// # Safety
    /// `object` must be alive. Once it is empty, nothing may use it but [`Self::put`].
    #[inline(always)]
    pub unsafe fn take(py: Python<'_>, object: NonNull<ffi::PyObject>) -> Option<Tensor> {
        // SAFETY: the caller's promise. The tensor is moved out, and `None` left in its place.
        unsafe {
            let (object, wrapper) =
                (Borrowed::from_ptr(py, object.as_ptr()), object.cast::<Wrapper>().as_ptr());
            let tensor = tensor_of(&object)?;
            let is_known = !is_sole_reference(&object)
                || !(*wrapper).weak_references.is_null()
                || is_remembered(&object, tensor);
            if is_known {
                return None;
            }
            let tensor = ptr::read(tensor);
            (*wrapper).value = ManuallyDrop::new(Value::NONE);
            Some(tensor)
        }
    }

    /// # Safety
    /// [`Self::take`] must have emptied `object`.
    #[inline(always)]
    pub unsafe fn put(object: NonNull<ffi::PyObject>, tensor: Tensor) {
        // SAFETY: the caller's promise.
        unsafe { (*object.cast::<Wrapper>().as_ptr()).value = ManuallyDrop::new(tensor.into()) }
    }
}
