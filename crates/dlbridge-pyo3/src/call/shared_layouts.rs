//! The callees whose fields any copy of dlbridge may read, whichever copy made the function.
//! Their layouts may therefore only grow at their end.
#![allow(unsafe_code)]

use dlbridge_core::Function;
use dlbridge_core::for_python::{Role, SharedCallee};

use crate::event_loop::Home;
use crate::runtime::{DropAttached, OnceClass, StrongRef};

/// A Python callable as a `Function`.
#[repr(C)]
pub(crate) struct PythonCallee {
    pub(super) callable: StrongRef,
    /// What Python gets when the function comes back; without it, a `dlbridge.Function`.
    pub(super) origin: Option<StrongRef>,
    /// The class of tensor arguments.
    pub(super) tensor_class: OnceClass,
}

// SAFETY: every callee of this role starts with this struct, and the snapshot of the ABI keeps the layout as it is.
unsafe impl SharedCallee for PythonCallee {
    const ROLE: Role = Role::CALLBACK;
}

/// A [`PythonCallee`] as every revision but 0 makes it.
#[repr(C)]
pub(super) struct CalleeWithCaller {
    pub callee: PythonCallee,
    pub caller: Option<DropAttached<Caller>>,
}

// SAFETY: as for `PythonCallee`, in the revisions that have this struct.
unsafe impl SharedCallee for CalleeWithCaller {
    const ROLE: Role = Role::CALLBACK;
    const SINCE: u32 = 1;
}

/// Where a callback came from, if that was a running event loop.
#[repr(C)]
pub(crate) struct Caller {
    pub home: Home,
    /// Calling it only makes a coroutine. This is noted while the GIL is at hand.
    pub is_async_def: bool,
}

/// Stands for the Python code that is waiting for a Rust future.
#[repr(C)]
pub(crate) struct WaitingTask(pub DropAttached<Home>);

// SAFETY: as for `PythonCallee`.
unsafe impl SharedCallee for WaitingTask {
    const ROLE: Role = Role::TASK;
}

/// A builtin as a `Function`: Rust calls it without the GIL, and Python gets the builtin back.
#[repr(C)]
pub(crate) struct BuiltinCallee {
    pub builtin: StrongRef,
    pub(super) erased: Function,
}

// SAFETY: as for `PythonCallee`.
unsafe impl SharedCallee for BuiltinCallee {
    const ROLE: Role = Role::BUILTIN;
}
