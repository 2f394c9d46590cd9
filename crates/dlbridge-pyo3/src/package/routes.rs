//! Tells `dlbridge doctor` by which way a tensor reaches Rust.

use dlbridge_core::{Error, Result};

use crate::convert::{Route, type_name};
use crate::cpython::class_of;
use crate::{Obj, wrapper};

/// The name of the way in that the tensor `object` takes.
pub(super) fn route_of(object: &Obj<'_>) -> Result<&'static str> {
    match Route::of(object)?.adapter() {
        Some(adapter) => (adapter.way_in)(object),
        None if wrapper::tensor_of(object).is_some() => Ok("native"),
        None => Err(Error::type_error(format!("{} is no tensor", type_name(&class_of(object))))),
    }
}
