//! The status code of an exception.

use dlbridge_core::Status;
use pyo3::exceptions as builtin;
use pyo3::prelude::*;

use crate::Obj;
use crate::cpython::{can_have_attribute, exact_int, generic_attribute, is_instance};

/// The attribute of an exception or its class that holds a status code other than the usual one.
pub(crate) const STATUS_ATTRIBUTE: &str = "__dlbridge_status__";

/// A builtin class, its name, and the test for its instances and those of its subclasses.
type KnownClass = (*mut pyo3::ffi::PyTypeObject, &'static str, fn(&Obj<'_>) -> bool);

/// The builtin classes that have a status.
#[inline(always)]
fn classes_with_status(py: Python<'_>) -> [KnownClass; 6] {
    #[inline(always)]
    fn known<T: pyo3::PyTypeInfo>(py: Python<'_>, name: &'static str) -> KnownClass {
        (T::type_object_raw(py), name, |exception| {
            is_instance(exception, &T::type_object(exception.py()))
        })
    }
    [
        known::<builtin::PyValueError>(py, "ValueError"),
        known::<builtin::PyTypeError>(py, "TypeError"),
        known::<builtin::PyStopIteration>(py, "StopIteration"),
        known::<builtin::PyMemoryError>(py, "MemoryError"),
        known::<builtin::PyNotImplementedError>(py, "NotImplementedError"),
        known::<builtin::PyKeyboardInterrupt>(py, "KeyboardInterrupt"),
    ]
}

/// The kind and status of a plain instance of one of those classes.
#[inline(always)]
pub(super) fn well_known(exception: &Obj<'_>) -> Option<(&'static str, Status)> {
    let mut known = classes_with_status(exception.py()).into_iter();
    let (_, kind, _) = known.find(|(class, ..)| *class == exception.get_type_ptr())?;
    (!can_have_attribute(exception)).then(|| (kind, Status::of_kind(kind)))
}

/// The status that `exception` or its class declares, or else that of its builtin ancestor.
pub(crate) fn status_of(exception: &Obj<'_>) -> Status {
    if can_have_attribute(exception)
        && let Some(status) = declared_status(exception)
    {
        return status;
    }
    classes_with_status(exception.py())
        .into_iter()
        .find(|(.., is_instance)| is_instance(exception))
        .map_or(Status::Unknown, |(_, kind, _)| Status::of_kind(kind))
}

fn declared_status(exception: &Obj<'_>) -> Option<Status> {
    // This bypasses a user's `__getattr__`, which could raise the same exception again and so
    // recurse without end.
    let code = generic_attribute(exception, pyo3::intern!(exception.py(), STATUS_ATTRIBUTE))?;
    Status::from_code(exact_int(&code)?.try_into().ok()?).filter(|&status| status != Status::Ok)
}
