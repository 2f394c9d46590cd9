//! Conversion between Python objects and Rust types or values.

pub(crate) mod answers;
mod builtins;
pub(crate) mod caster;
mod class_cache;
pub(crate) mod equivalent;
mod frame;
mod from_object;
mod iterator;
#[cfg(feature = "package")]
mod lender;
mod lineage;
mod route;
mod sink;
mod source;
mod stand_ins;
mod to_object;
mod tvm_protocols;

use dlbridge_core::{FromValue, Result};

#[cfg(feature = "package")]
pub(crate) use self::builtins::is_immutable_container;
pub(crate) use self::frame::{Frame, WrapCallback};
pub(crate) use self::from_object::{integer, real};
pub(crate) use self::iterator::{finalize, guarded};
pub(crate) use self::lineage::{Lineage, module_of, package_of, type_name};
pub(crate) use self::route::{Route, Rule};
pub(crate) use self::sink::PySink;
pub(crate) use self::source::PySource;
pub(crate) use self::to_object::{into_object, is_number, number_to_object, to_object};
use crate::Obj;

/// Converts one object on its own. An error calls it `subject`.
pub(crate) fn read_object<T: for<'a> FromValue<'a>>(object: &Obj<'_>, subject: &str) -> Result<T> {
    Frame::with(object.py(), |frame| frame.read(object)).map_err(|mismatch| mismatch.about(subject))
}
