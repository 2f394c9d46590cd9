//! What a plain shared library built on dlbridge tells its host. The loader reads the other end.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

use dlbridge_abi::call::{Any, ByteArray};

use crate::error::catch_panic;
use crate::function::Export;
use crate::object::Object;
use crate::process::error_slot;
use crate::process::shared::{Shared, join};
use crate::{Error, Function, Value};

/// The version of the `dlbridge_*` and `__dlbridge_*` symbols. New symbols do not change it.
pub const ABI_VERSION: u32 = 1;

/// What the symbol `__dlbridge_function_<name>` returns.
#[repr(C)]
pub struct LibraryFunction {
    pub(crate) function: Function,
    /// Static text, and empty if the function names no class for its tensors.
    pub(crate) tensor_class: ByteArray,
}

impl LibraryFunction {
    /// The offer of `E`.
    pub fn of<E: Export>() -> Self {
        let class = E::tensor_class().map_or("", |named| named.0);
        let tensor_class = ByteArray { data: class.as_ptr(), size: class.len() };
        Self { function: Function::from_export::<E>(), tensor_class }
    }
}

/// Joins the loader's table. A refusal is an error object, since the two copies then stay apart.
pub fn join_loader(table: &'static Shared) -> Option<Object> {
    // Loaders in different extensions share no lock.
    static JOINING: Mutex<()> = Mutex::new(());
    let _alone = JOINING.lock().unwrap_or_else(PoisonError::into_inner);
    catch_panic(|| join(table)).err().map(Error::into_rendered)
}

/// Ends a safe call with `text` as its result.
///
/// # Safety
/// `result` must be the result slot of a safe call.
pub unsafe fn reply_with_text(text: &str, result: *mut Any) -> c_int {
    // SAFETY: the caller provides a slot that holds nothing to release.
    unsafe { result.write(Value::from(text).into_raw()) };
    0
}

/// The error of this thread's last failed safe call, with its cell filled in.
pub fn take_error() -> Object {
    error_slot::take().into_rendered()
}

/// Leaves `error` for the caller of a safe call that is about to fail.
pub fn raise(error: Error) {
    error_slot::raise(error);
}
