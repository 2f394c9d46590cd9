//! Tensors to and from other libraries, through DLPack's C structs.

mod allocator;
mod export_id;
mod flags;
mod lent;
mod managed;

pub use self::allocator::{ALLOCATOR, Allocator};
pub(crate) use self::allocator::{KERNEL_ALLOCATOR, with_prototype};
pub use self::export_id::ExportId;
pub use self::lent::{Lending, LentTensor};
pub use self::managed::{Exported, Managed};
