//! The two callees whose fields any copy of dlbridge may read, whichever copy made the function.
//! Their layouts must therefore stay the same in every release.
#![allow(unsafe_code)]

use dlbridge_core::Function;
use dlbridge_core::for_python::{Role, SharedCallee};

use crate::runtime::{OnceClass, StrongRef};

/// A Python callable as a `Function`.
#[repr(C)]
pub(crate) struct PythonCallee {
    pub(super) callable: StrongRef,
    /// What Python gets when the function comes back; without it, a `dlbridge.Function`.
    pub(super) origin: Option<StrongRef>,
    /// The class of tensor arguments.
    pub(super) tensor_class: OnceClass,
}

// SAFETY: no other type has this role, and the snapshot of the ABI keeps the layout as it is.
unsafe impl SharedCallee for PythonCallee {
    const ROLE: Role = Role::CALLBACK;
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
