//! What the operating system and C provide. Nothing here knows of values or tensors.

pub(crate) mod c_types;
pub(crate) mod clock;
pub(crate) mod fork;
pub(crate) mod heap;
pub(crate) mod library;
pub(crate) mod lock;
pub(crate) mod locked;
pub(crate) mod membarrier;
pub(crate) mod pool;
pub(crate) mod scratch;
