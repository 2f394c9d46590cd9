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
mod future;
#[cfg(feature = "loader")]
mod loader;
mod object;
#[cfg(feature = "op")]
mod op;
mod process;
mod sys;
mod tensor;
mod tvm;
mod value;

pub use convert::{FromValue, Hint, IntoValue, Items, Mismatch, Sink, Source};
pub use error::{Context, Error, Result, Status};
pub use executor::{Executor, ExecutorGuard, Future};
pub use export::class::traverse::Traverse;
pub use export::class::{AnyClass, Class, Handle, LockedClass};
pub use function::{Function, IntoArgs, Move, TypedClosure};
#[cfg(feature = "tokio")]
pub use future::set_tokio_runtime;
#[cfg(feature = "loader")]
pub use loader::Module;
pub use process::host::{call_by_token, check_interrupt, is_exiting};
pub use process::registry::{
    get_global_func, list_global_funcs, register_global_func, remove_global_func,
    replace_global_func,
};
#[cfg(feature = "logging")]
#[doc(hidden)]
pub use process::subscriber::log_to_host;
pub use tensor::{
    ANY_RANK, Converted, DataType, Device, Element, Iter, IterMut, Stream, StreamGuard, Tensor,
    TensorMut, TensorRef, TensorView, element, layout, place,
};
pub use tensor::{Views, Zip, zip};
pub use value::container::{Array, Dict, List, Map};
pub use value::{Bytes, Opaque, Pointer, Shape, Value, ValueRef};

/// Features that need Apache TVM FFI's runtime: the classes that libraries register with it, and
/// the tensor allocator of the framework that called through it.
pub mod tvm_ffi {
    pub use crate::tvm::{ForeignClass, ForeignObject, allocate};
}

/// What the macros expand to, which `dlbridge` re-exports. It may change in any release.
///
/// A user's safe code can reach all of this, so no `unsafe` block may trust what it is given here.
#[doc(hidden)]
pub mod for_macros {
    pub use inventory::submit;

    pub use crate::convert::hint_kinds;
    pub use crate::error::{
        DeclaredError, ExceptionInfo, Recognizer, has_fields_of, is_builtin_exception,
    };
    pub use crate::export::adapt::{Adapt, StopsByError};
    pub use crate::export::asynchronous::{AsyncCall, output_of};
    pub use crate::export::class::traverse::{Lacks, Traits};
    pub use crate::export::class::{OwnInstance, Receiver, Storage};
    pub use crate::export::defaulted::Defaulted;
    pub use crate::export::function::{Call, Export, call_erased};
    pub use crate::export::generic::{Choice, Untyped, has_say};
    pub use crate::export::hint::{
        FunctionHints, Inconvertible, Inferred, encoded_hints, tvm_metadata,
    };
    pub use crate::export::library::LibraryFunction;
    pub use crate::export::record::Record;
    pub use crate::export::shape::{Axis, Pattern, Sizes};
    pub use crate::export::signature::{Param, Signature};
    pub use crate::export::variant::{Enum, Variant, read_tag, read_tagged, read_untagged};
    pub use crate::function::{DirectEntry, NamedClass, Summary, answer_safe_call};
    pub use crate::value::held::Visitor;
    pub use crate::value::instance::{ClassInfo, Member, MemberKind};
}

/// What the Python side, and the symbols of a plain library, are built on. It may change in any
/// release, and `dlbridge` does not re-export it.
#[doc(hidden)]
pub mod for_python {
    pub use crate::convert::sealed::Converter;
    pub use crate::convert::{
        Answer, Body, Equivalent, HostSteps, Lender, LentCall, LentEntry, LentObject, Loan,
        MappingKind, PartVisitor, Question, Read, Reader, Segment, SharedItems, Unnameable,
        array_like, not_the_end, plain_int,
    };
    pub use crate::error::{Explanation, Reason, catch_panic, memory, set_error_adopter};
    pub use crate::executor::swap_thread_executor;
    pub use crate::export::library::{ABI_VERSION, join_loader, raise, take_error};
    pub use crate::function::{
        Args, Callee, Keywords, RawArgs, Reply, Request, ResultForm, SharedCallee,
    };
    pub use crate::future::{
        AsyncCalls, AsyncCallsSlot, BoxFuture, Completion, ErasedStream, ItemStream, Lasting,
        OwnedCall, RustFuture, SharedStream,
    };
    #[cfg(feature = "loader")]
    pub use crate::loader::LoadedFunction;
    #[cfg(feature = "loader")]
    pub use crate::loader::Search;
    pub use crate::object::{Object, OrphanedWrapper, Role};
    #[cfg(feature = "op")]
    pub use crate::op::Kernel;
    #[cfg(feature = "op")]
    pub use crate::op::{lent::LentKernel, shapes, xla};
    pub use crate::process::host::{
        ExceptionHooks, ExecutorScopes, HostHooks, end_collector_round,
    };
    pub use crate::process::log_sink::{LogEvent, LogSink, LogSlot};
    pub use crate::process::shared::{Shared, code_of_each_copy, join, set_detach, shared};
    pub use crate::process::user_code::LockRecord;
    pub use crate::sys::c_types::{AtomicRef, StrRef, Task, Work};
    pub use crate::sys::fork::{
        PerProcess, at_fork, count_forks, generation as fork_generation, is_initial_thread,
    };
    pub use crate::sys::library::SharedLibrary;
    pub use crate::sys::lock::SpinLock;
    pub use crate::sys::pool::{Pool, Starting};
    pub use crate::sys::scratch::{Kept, Scratch, with_mapped};
    pub use crate::tensor::{
        ALLOCATOR, CurrentGpu, DenseLayout, ExportId, Exported, Lending, LentTensor, MAX_RANK,
        Managed, Number, ProducerHooks, RawDescriptor, StreamVisit, keeping_streams,
    };
    pub use crate::tvm::{ForeignMethod, ForeignType, attach_tvm_ffi};
    pub use crate::value::container::{KeyCursor, MAX_DEPTH, too_deep};
    pub use crate::value::held::{Holdings, clear_instance};
    pub use crate::value::instance::{ClassOptions, LentInstance, class_of, lend_instance};
    pub use crate::value::{HostObject, Unpacked};
}
