//! The tensors, values, functions and errors of dlbridge. There is no Python in this crate.
//!
//! Depend on `dlbridge`, which re-exports what is meant for users.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("dlbridge shares DLPack's 64-bit sizes as `usize`, so it needs a 64-bit target");

mod convert;
mod error;
mod executor;
mod export;
mod function;
#[cfg(feature = "loader")]
mod loader;
mod object;
mod op;
mod process;
mod sys;
mod tensor;
mod tvm;
mod value;

#[doc(hidden)]
pub use convert::sealed;
pub use convert::{FromValue, IntoValue, Mismatch, Sink, Source};
pub use error::{Error, Result, Status};
pub use executor::{Executor, ExecutorGuard, Future};
pub use export::class::{Class, Handle};
pub use function::{Function, IntoArgs, Move, TypedClosure};
#[cfg(feature = "loader")]
pub use loader::Module;
pub use process::host::{call_by_token, check_interrupt};
pub use process::registry::{
    get_global_func, list_global_funcs, register_global_func, remove_global_func,
    replace_global_func,
};
pub use tensor::{
    ANY_RANK, Converted, DataType, Device, Element, Iter, IterMut, Stream, StreamGuard, Tensor,
    TensorMut, TensorRef, TensorView, element, layout, place,
};
pub use value::container::{Array, Dict, List, Map};
pub use value::{Bytes, Pointer, Shape, Value, ValueRef};

/// What only Apache TVM FFI's runtime has: its reflected classes, and its caller's allocator.
pub mod tvm_ffi {
    pub use crate::tvm::{ForeignClass, ForeignObject, allocate};
}

/// What the Python side and the macros build on. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::convert::{Read, Reader, Segment, plain_int, read_tuple};
    pub use crate::error::{catch_panic, set_error_adopter};
    pub use crate::export::class::{ClassInfo, Member, MemberKind, class_of};
    pub use crate::export::defaulted::Defaulted;
    pub use crate::export::record::{Ignored, Record, read_variant};
    pub use crate::function::{
        Args, Call, Callee, Export, MoveSlot, NamedClass, Param, RawArgs, Reply, Signature,
        Summary, call_symbol,
    };
    pub use crate::sys::fork::at_fork;
    pub use crate::value::container::{MAX_DEPTH, too_deep};
    /// The types of an exported function.
    pub mod hint {
        pub use crate::export::hint::*;
    }
    pub use crate::export::library::{
        ABI_VERSION, LibraryFunction, join_loader, raise, reply_with_text, take_error,
    };
    #[cfg(feature = "loader")]
    pub use crate::loader::{LoadedFunction, Search};
    pub use crate::object::{Object, Role};
    pub use crate::op::{Kernel, xla};
    pub use crate::process::host::HostHooks;
    pub use crate::process::shared::{Shared, Work, join, set_detach, shared};
    pub use crate::sys::library::SharedLibrary;
    pub use crate::sys::lock::SpinLock;
    pub use crate::sys::scratch::Scratch;
    pub use crate::tensor::{
        ExportId, Exported, MAX_RANK, Managed, Number, ProducerHooks, RawDescriptor,
    };
    pub use crate::tvm::attach_tvm_ffi;
    pub use crate::tvm::reflection::{Method as ForeignMethod, Type as ForeignType};
    pub use crate::value::Unpacked;
}
