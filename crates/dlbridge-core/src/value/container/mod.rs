//! Sequences and maps of values, shared between Rust and its callers.

mod buffer;
mod key;
mod map;
mod map_object;
mod nesting;
mod sequence;

pub(crate) use self::buffer::ListHead;
pub use self::map::{Dict, Map};
pub(crate) use self::map_object::{MapHead, MapTable};
pub use self::nesting::{MAX_DEPTH, too_deep};
pub use self::sequence::{Array, List};
