//! Sequences and maps of values, shared between Rust and its callers.

mod buffer;
mod cursor;
mod fork;
mod key;
mod map;
mod map_object;
mod nesting;
mod sequence;

pub(crate) use self::buffer::ListHead;
pub use self::cursor::KeyCursor;
pub use self::map::{Dict, Map};
pub(crate) use self::map_object::{MapHead, MapTable};
pub use self::nesting::{MAX_DEPTH, too_deep};
pub(crate) use self::nesting::{drop_values, local_nesting_lock};
pub use self::sequence::{Array, List};
