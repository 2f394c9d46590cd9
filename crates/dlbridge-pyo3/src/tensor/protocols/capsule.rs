//! DLPack capsules, in and out.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::num::NonZero;
use std::ptr::{fn_addr_eq, without_provenance_mut};

use dlbridge_core::for_python::{ExportId, Exported, Managed, RawDescriptor, Read};
use dlbridge_core::{Device, Mismatch, Result, Stream, Tensor};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::PyCapsule;

use crate::Obj;
use crate::convert::{Frame, type_name};
use crate::cpython::entry::{argument, attached};
use crate::cpython::{capsule_pointer, class_of, owned, sparing_exception};
use crate::runtime::{DropAttached, StrongRef, runtime};
use crate::tensor::{Adapter, unfit_for};

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const USED_LEGACY: &CStr = c"used_dltensor";
const USED_VERSIONED: &CStr = c"used_dltensor_versioned";

pub(crate) static ADAPTER: Adapter = Adapter {
    #[cfg(feature = "package")]
    way_in: |_| Ok("capsule"),
    ..Adapter::importing(|capsule, frame| adopt(take(capsule)?, frame, None, |_| {}))
};

fn is_named(capsule: &Obj<'_>, names: &[&CStr]) -> bool {
    names.iter().any(|name| capsule_pointer(capsule, Some(name)).is_some())
}

/// Whether `object` is a capsule that has nothing to do with DLPack.
pub(crate) fn is_other_capsule(object: &Obj<'_>) -> bool {
    object.is_exact_instance_of::<PyCapsule>()
        && !is_named(object, &[LEGACY, VERSIONED, USED_LEGACY, USED_VERSIONED])
}

/// Renames the capsule and takes its tensor over, in one step that cannot fail halfway.
pub(crate) fn take(capsule: &Obj<'_>) -> Read<Managed> {
    let claim = |name, used: &'static CStr| {
        let pointer = capsule_pointer(capsule, Some(name))?;
        // SAFETY: it is a valid capsule, and the new name is static.
        unsafe {
            ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr());
            (!runtime().is_released(capsule.cast_unchecked())).then_some(pointer)
        }
    };
    // SAFETY: by DLPack's protocol, an unused capsule's name says which managed tensor it holds,
    // and whoever renames it owns that tensor. The critical section lets only one thread do so.
    // `claim` also refuses a capsule of ours whose deleter has already run. Callers drop the result
    // with the GIL.
    let managed = with_critical_section(capsule, || unsafe {
        let versioned =
            claim(VERSIONED, USED_VERSIONED).map(|managed| Managed::versioned(managed.cast()));
        versioned
            .or_else(|| claim(LEGACY, USED_LEGACY).map(|managed| Managed::legacy(managed.cast())))
    });
    managed.ok_or_else(|| {
        if is_named(capsule, &[USED_LEGACY, USED_VERSIONED]) {
            Mismatch::new(
                "ValueError",
                "is a DLPack capsule that has been used already; export the tensor again",
            )
        } else if capsule.is_exact_instance_of::<PyCapsule>() {
            Mismatch::wrong_type("a tensor", "a capsule that is not DLPack's")
        } else {
            let got = type_name(&class_of(capsule));
            Mismatch::new(
                "TypeError",
                format_args!("has a __dlpack__ that returned {got} instead of a capsule"),
            )
        }
    })
}

/// A tensor that owns `managed` and came from `origin`. It counts as ready on the call's stream.
///
/// `amend` may add flags and hooks, or give elements of the same width another dtype.
#[inline(never)]
pub(crate) fn adopt(
    managed: Managed,
    frame: &Frame<'_>,
    origin: Option<&Obj<'_>>,
    amend: fn(&mut RawDescriptor),
) -> Read<Tensor> {
    adopt_keeping(managed, (), frame, origin, amend)
}

/// Like [`adopt`], and the tensor owns `kept` too.
pub(crate) fn adopt_keeping(
    managed: Managed,
    kept: impl Send + Sync + 'static,
    frame: &Frame<'_>,
    origin: Option<&Obj<'_>>,
    amend: impl FnOnce(&mut RawDescriptor),
) -> Read<Tensor> {
    let raw = managed.raw();
    let owner = (DropAttached::new(Box::new(managed)), origin.cloned().map(StrongRef::new), kept);
    let mut raw = raw?;
    let device = Device::from(raw.dl.device);
    if device.has_streams() {
        raw.stream = frame.agree_on_stream(device, Stream::current(device));
    }
    raw.origin = origin.map_or(raw.origin, |origin| origin.as_ptr().cast());
    raw.origin_references = origin.is_some().into();
    amend(&mut raw);
    // SAFETY: a managed tensor keeps what it describes alive, and the owner has the origin too.
    unsafe { Tensor::wrap(raw, owner) }
}

/// Which managed tensor a capsule holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// It has no flags, so the consumer will not know of a read-only tensor.
    Legacy,
    Versioned {
        is_copy: bool,
    },
}

/// Refuses a tensor whose flags a legacy capsule would lose.
pub(crate) fn check_flagless(tensor: &Tensor) -> Result<()> {
    if tensor.raw().flags == 0 {
        return Ok(());
    }
    Err(unfit_for(
        "a legacy consumer",
        tensor,
        "its flags would be lost; pass max_version=(1, 0) or copy=True",
    ))
}

/// A capsule of `tensor`, which releases it unless a consumer takes it.
///
/// The first copy of dlbridge makes all capsules. An [`ExportId`] means something only to the copy
/// that issued it, and this way one copy can answer [`is_released`] for every capsule.
pub(crate) fn export(py: Python<'_>, tensor: Tensor, form: Form) -> Result<Obj<'_>> {
    let (is_versioned, is_copy) = (form != Form::Legacy, form == Form::Versioned { is_copy: true });
    runtime().export_capsule(py, tensor, is_versioned, is_copy)
}

/// What the first copy of dlbridge does for [`export`].
pub(crate) fn new_capsule(
    py: Python<'_>,
    tensor: Tensor,
    is_versioned: bool,
    is_copy: bool,
) -> Result<Obj<'_>> {
    let (exported, managed, name) = if is_versioned {
        let (exported, managed) = Exported::versioned(tensor, is_copy);
        (exported, managed.cast(), VERSIONED)
    } else {
        let (exported, managed) = Exported::legacy(tensor);
        (exported, managed.cast(), LEGACY)
    };
    // SAFETY: the name is static, so it outlives the capsule. The capsule is returned only after
    // its context holds the `ExportId`, which `is_released` reads. If no capsule could be made, no
    // consumer has seen the managed tensor, so it can be reclaimed.
    unsafe {
        let capsule =
            owned(py, ffi::PyCapsule_New(managed.as_ptr(), name.as_ptr(), Some(DESTRUCTOR)));
        match &capsule {
            Ok(capsule) => {
                let ExportId(number) = exported.into_id();
                ffi::PyCapsule_SetContext(capsule.as_ptr(), without_provenance_mut(number.get()));
            }
            Err(_) => exported.reclaim(),
        }
        capsule
    }
}

/// Whether `capsule` is from [`export`] and its deleter has run. The name alone cannot tell, since
/// a consumer may call the deleter without renaming the capsule.
pub(crate) fn is_released(capsule: &Bound<'_, PyCapsule>) -> bool {
    let capsule = capsule.as_ptr();
    // SAFETY: it is a capsule, and the thread is attached.
    let (destructor, context) =
        unsafe { (ffi::PyCapsule_GetDestructor(capsule), ffi::PyCapsule_GetContext(capsule)) };
    destructor.is_some_and(|it| fn_addr_eq(it, DESTRUCTOR))
        && NonZero::new(context.addr()).is_some_and(|number| !ExportId(number).is_open())
}

/// A function may have more than one address, so the one that is compared is kept in a static.
static DESTRUCTOR: ffi::PyCapsule_Destructor = destroy;

unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the GIL. The capsule still owns its managed tensor only if no
    // consumer has renamed it and the deleter has not run, and `unused` checks both. `argument`
    // does not change the capsule's reference count, which is 0 by now.
    unsafe {
        attached(|py| {
            let capsule = argument::<PyCapsule>(py, &capsule);
            let unused =
                |name| capsule_pointer(capsule, Some(name)).filter(|_| !is_released(capsule));
            let versioned = unused(VERSIONED).map(|managed| Managed::versioned(managed.cast()));
            let legacy = || unused(LEGACY).map(|managed| Managed::legacy(managed.cast()));
            if let Some(managed) = versioned.or_else(legacy) {
                sparing_exception(py, || drop(managed));
            }
        })
    }
}
