//! The Python object that stands for a native value.
#![allow(unsafe_code)]

mod class;
mod life;
mod open;

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering;

use dlbridge_core::for_python::Object;
use dlbridge_core::{Function, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::{Borrowed, ffi};

pub(crate) use self::class::{Behaviour, freeze, new_class};
pub(crate) use self::life::dealloc;
use self::life::{build, build_untracked, remembered_or_new};
pub(crate) use self::open::{allocate, fill, is_open_class, open_base, open_instance, open_value};
use crate::cpython::{class_of, is_sole_reference};
use crate::runtime::{is_native_tensor_class, runtime};
use crate::{Obj, TensorClass, TypeObj, classes};

/// The layout of a wrapper. Other copies of dlbridge read the fields up to and including
/// `weak_references`, so those must not change.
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

/// The native object in `object`, if it is a wrapper of one or an instance of a subclass.
#[inline]
pub(crate) fn object_of<'a>(object: &'a Obj<'_>) -> Option<&'a Object> {
    value_of(object).map_or_else(|| open_instance(object), |value| value.as_object())
}

/// The tensor of `object`, if it is a `dlbridge.Tensor`.
#[inline(always)]
pub(crate) fn tensor_of<'a>(object: &'a Obj<'_>) -> Option<&'a Tensor> {
    // SAFETY: a `dlbridge.Tensor` is a `Wrapper` whose value was made from a `Tensor`. Only
    // `TensorHolder` ever changes that value, and only while no other code can reach the wrapper.
    is_native_tensor_class(&class_of(object))
        .then(|| unsafe { Tensor::in_value(&(*object.as_ptr().cast::<Wrapper>()).value) })
}

/// Whether `object` is the wrapper of `tensor`, and not one from [`wrap_tensor_anew`].
#[inline(always)]
pub(crate) fn is_remembered(object: &Obj<'_>, tensor: &Tensor) -> bool {
    // SAFETY: a `Tensor` is always an object that a copy of dlbridge made, so it has a wrapper
    // slot. The slot is only read here.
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
    let class = classes::class_for(py, value)?;
    // SAFETY: `class_for` gives the class of this value: a wrapper class, an open class, or a
    // subclass of an open one.
    unsafe {
        remembered_or_new(py, value.to_value()?, tensor_class, |value| {
            if is_wrapper_class(&class) {
                return build(&class, value, tensor_class);
            }
            let object = allocate(&class)?;
            fill(&object, value)?;
            if !is_open_class(&class) {
                classes::inheritance::initialise_bases(&object)?;
            }
            Ok(object)
        })
    }
}

/// What the first copy does for [`Runtime::wrap_tensor`](crate::runtime::Runtime::wrap_tensor).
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
            remembered_or_new(
                py,
                tensor.into(),
                None,
                #[inline(always)]
                |value| build(&class, value, None),
            )
        } else {
            // `gc.get_objects()` must not find the base of a spare array, which holds no tensor.
            build_untracked(&class, tensor.into(), None)
        }
    }
}

/// The wrapper of `tensor`.
#[inline(always)]
pub(crate) fn wrap_tensor(py: Python<'_>, tensor: Tensor) -> Result<Obj<'_>> {
    runtime().wrap_tensor(py, tensor, true)
}

/// A new wrapper that is not put into the tensor's wrapper slot. It serves as the base of a NumPy
/// array, to keep the tensor alive.
#[inline(always)]
pub(crate) fn wrap_tensor_anew(py: Python<'_>, tensor: Tensor) -> Result<Obj<'_>> {
    runtime().wrap_tensor(py, tensor, false)
}

/// A new wrapper of `value` as an instance of `class`, which is not the value's usual class. It is
/// not put into the value's wrapper slot.
pub(crate) fn wrap_as<'py>(
    class: &TypeObj<'py>,
    value: Value,
    tensor_class: TensorClass<'_, '_>,
) -> Result<Obj<'py>> {
    assert!(is_wrapper_class(class));
    // SAFETY: the class has the layout of a wrapper.
    unsafe { build(class, value, tensor_class) }
}

/// Wraps a new function as an instance of the callable `class`, and puts that wrapper into the
/// function's wrapper slot.
pub(crate) fn wrap_method<'py>(class: &TypeObj<'py>, function: Function) -> Result<Obj<'py>> {
    // SAFETY: the class is alive.
    let is_collected = unsafe { ffi::PyType_IS_GC(class.as_type_ptr()) } != 0;
    assert!(is_collected && function.as_object().is_unique());
    let wrapper = wrap_as(class, function.clone().into(), None)?;
    // SAFETY: the function had no other reference, so it has no live wrapper and no other thread
    // can use the slot. Revision 0 may reuse this wrapper's memory for a `dlbridge.Function`. That
    // is sound because both classes have the same size and, as asserted above, this one is
    // garbage-collected too.
    if let Some(slot) = unsafe { function.as_object().wrapper_slot() } {
        slot.store(wrapper.as_ptr().cast(), Ordering::Release);
    }
    Ok(wrapper)
}

/// Has `H` take the calls of `method` from now on, if that is a method of a native class.
#[cfg(feature = "package")]
pub(crate) fn redirect_method<H>(method: &Obj<'_>) -> Result<()>
where
    H: crate::cpython::entry::Handler<Receiver = PyAny>,
{
    let entry: ffi::vectorcallfunc = crate::cpython::entry::vectorcall::<H>;
    if classes::is_method(method)? {
        // SAFETY: the class of methods, whichever copy made it, gives the offset of an aligned
        // function pointer in its instances. Python only reads that, and either entry will do.
        unsafe {
            let offset = (*class_of(method).as_type_ptr()).tp_vectorcall_offset;
            let place = method.as_ptr().byte_offset(offset).cast::<*mut ()>();
            std::sync::atomic::AtomicPtr::from_ptr(place).store(entry as _, Ordering::Relaxed);
        }
    }
    Ok(())
}

/// Replaces the tensor in a `dlbridge.Tensor` that is the base of a NumPy array, so that both
/// objects can be reused for another tensor.
pub(crate) enum TensorHolder {}

impl TensorHolder {
    /// Takes the tensor out of `object`, if that is a `dlbridge.Tensor` with one strong reference
    /// and no weak ones, and is not in the tensor's wrapper slot.
    ///
    /// # Safety
    /// `object` must be alive. Once it is empty, nothing may use it but [`Self::put`].
    #[inline(always)]
    pub unsafe fn take(py: Python<'_>, object: NonNull<ffi::PyObject>) -> Option<Tensor> {
        // SAFETY: the caller promises a live object, and `tensor_of` checks that it is a wrapper.
        // The checks below show that only its one owner can reach it. The tensor is read out and
        // then overwritten without being dropped, so its reference moves to the result.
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
