//! Tensors: their description, their ownership, and safe access to their elements.

pub(crate) mod borrow;
mod bytes;
mod cast;
mod construct;
mod copy;
mod cut;
mod descriptor;
mod device;
mod dlpack;
pub mod element;
mod join;
mod literal;
mod new_empty;
mod numeric;
mod owned;
mod redescribe;
#[cfg(feature = "op")]
mod reserve;
mod view;
mod zip;

pub use self::cast::Converted;
pub(crate) use self::cast::{cast, for_each_number};
pub use self::descriptor::dtype::DataType;
pub use self::descriptor::geometry::MAX_RANK;
pub use self::descriptor::{ProducerHooks, RawDescriptor, TensorRef};
pub use self::device::Device;
pub use self::device::cuda::CurrentGpu;
pub use self::device::entered::keeping_streams;
pub(crate) use self::device::entered::{Entered, Setting};
pub(crate) use self::device::stream;
pub use self::device::stream::{Stream, StreamGuard, StreamVisit};
pub use self::dlpack::{ALLOCATOR, Allocator, ExportId, Exported, Lending, LentTensor, Managed};
pub(crate) use self::dlpack::{KERNEL_ALLOCATOR, with_prototype};
pub use self::element::Element;
pub(crate) use self::new_empty::Lender;
pub use self::numeric::Number;
pub use self::owned::Tensor;
pub use self::redescribe::DenseLayout;
pub use self::view::iter::{Iter, IterMut};
pub(crate) use self::view::requirements::{Refusal, Requirements};
pub use self::view::{ANY_RANK, TensorMut, TensorView, layout, place};
#[cfg(feature = "rayon")]
pub(crate) use self::zip::note_first_process;
pub use self::zip::{Views, Zip, zip};

/// Keeps the marker traits closed, since unsafe code relies on them.
mod sealed {
    pub trait Sealed {}
}
