//! Calls from Python to native code, and back.

mod async_callback;
mod asynchronous;
mod builtins;
mod callback;
mod caller;
pub(crate) mod direct;
mod erased;
mod executor_scopes;
mod exported;
mod interrupt;
#[cfg(feature = "package")]
mod lent;
mod operators;
mod prologue;
pub(crate) mod py_func;
mod shared_layouts;
mod tensor_parameters;

pub(crate) use self::async_callback::ASYNC_CALLS;
pub use self::async_callback::async_calls;
pub(crate) use self::builtins::BUILTINS;
#[cfg(feature = "package")]
pub(crate) use self::builtins::register_builtin;
pub use self::callback::convert_func;
pub(crate) use self::callback::name_of;
pub(crate) use self::erased::CallWrapper;
#[cfg(feature = "package")]
pub(crate) use self::erased::{CallWithBuiltins, call_function};
pub(crate) use self::executor_scopes::EXECUTOR_SCOPES;
pub use self::exported::{Builtin, direct_entry};
pub(crate) use self::interrupt::{check_interrupt, take_exception};
#[cfg(feature = "package")]
pub(crate) use self::lent::call_lent;
#[cfg(feature = "package")]
pub(crate) use self::prologue::Options;
pub(crate) use self::shared_layouts::{BuiltinCallee, Caller, PythonCallee, WaitingTask};
#[cfg(feature = "package")]
pub(crate) use self::tensor_parameters::parameter_names;
