//! Tensors to and from other libraries, through DLPack's C structs.

mod export_id;
mod managed;

pub use self::export_id::ExportId;
pub use self::managed::{Exported, Managed};
