//! Tensors: their description, their ownership, and safe access to their elements.

mod cast;
mod copy;
mod cuda;
mod descriptor;
mod device;
mod dtype;
pub mod element;
mod footprint;
mod geometry;
mod iter;
pub mod layout;
mod literal;
pub(crate) mod loans;
mod managed;
#[cfg(feature = "ndarray")]
mod ndarray;
mod owned;
mod parameter;
pub mod place;
mod receipt;
mod reserve;
pub(crate) mod stream;
mod view;

pub use self::cast::Converted;
pub use self::cast::Number;
pub use self::descriptor::{Hooks, Spec, TensorRef};
pub use self::device::Device;
pub use self::dtype::DataType;
pub use self::element::Element;
pub use self::geometry::MAX_RANK;
pub use self::iter::{Iter, IterMut};
pub use self::managed::{Exported, Managed};
pub use self::owned::Tensor;
pub use self::receipt::Receipt;
pub use self::stream::{Stream, StreamGuard};
pub use self::view::{ANY_RANK, TensorMut, TensorView};

/// Keeps the marker traits closed, since unsafe code relies on them.
mod sealed {
    pub trait Sealed {}
}
