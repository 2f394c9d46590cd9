//! What a plain shared library built on dlbridge tells its host. The loader reads the other end.

use std::sync::{Mutex, PoisonError};

use super::function::Export;
use crate::error::catch_panic;
use crate::object::Object;
use crate::process::error_slot;
use crate::process::shared::{Shared, join};
use crate::sys::c_types::StrRef;
use crate::{Error, Function};

/// The version of the `dlbridge_*` and `__dlbridge_*` symbols. New symbols do not change it.
pub const ABI_VERSION: u32 = 1;

/// What the symbol `__dlbridge_function_<name>` returns.
#[repr(C)]
pub struct LibraryFunction {
    pub(crate) function: Function,
    /// Empty if the function names no class for its tensors.
    pub(crate) tensor_class: StrRef<'static>,
}

impl LibraryFunction {
    /// What a library offers of `E`.
    pub fn of<E: Export>() -> Self {
        let class = E::SIGNATURE.summary.tensor_class();
        let tensor_class = StrRef::new(class.map_or("", |class| class.path()));
        Self { function: Function::from_export::<E>(), tensor_class }
    }
}

/// Joins the loader's table. A failure is returned as a bare error object, not as an `Error`: the
/// two copies have then not joined, so the loader must read it as another library's.
pub fn join_loader(table: &'static Shared) -> Option<Object> {
    // Calls of `join` must not overlap, and loaders in different extensions share no lock.
    static JOINING: Mutex<()> = Mutex::new(());
    let _alone = JOINING.lock().unwrap_or_else(PoisonError::into_inner);
    catch_panic(|| join(table)).err().map(Error::into_rendered)
}

/// The error of this thread's last failed safe call, with its cell filled in.
pub fn take_error() -> Object {
    error_slot::take().into_rendered()
}

/// Leaves `error` for the caller of a safe call that is about to fail.
pub fn raise(error: Error) {
    error_slot::raise(error);
}
