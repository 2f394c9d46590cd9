//! Kernels as XLA custom calls.
//!
//! One handler per platform serves every op. A call names a kernel and its attributes by a key, so
//! an executable holds no address and may be cached or saved.

mod buffers;
mod examples;
mod handler;
mod site;

pub use self::handler::{CAPTURABLE_CUDA_HANDLER, CPU_HANDLER, CUDA_HANDLER};
pub use self::site::{Site, take_back};
