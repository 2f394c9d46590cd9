//! Kernels as XLA custom calls.
//!
//! One handler per platform serves every op. A call site has one attribute, the key of a kernel
//! and its attributes, so an executable holds no address and may be cached or saved.

mod buffers;
mod handler;
mod site;

pub(super) use self::buffers::clear;
pub use self::handler::{CPU_HANDLER, CUDA_HANDLER};
pub use self::site::bind;
