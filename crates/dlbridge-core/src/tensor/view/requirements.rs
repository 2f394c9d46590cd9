//! What a view requires of a tensor, and the error messages for a tensor that does not fit.

use std::fmt;

use crate::error::Reason;
use crate::tensor::borrow::BorrowGuard;
use crate::tensor::descriptor::geometry::may_overlap_itself;
use crate::tensor::view::layout::Layout;
use crate::tensor::view::place::Place;
use crate::{ANY_RANK, DataType, Device, Element, Error, Mismatch, Result, TensorRef};

/// What a view's type asks of a tensor.
pub(crate) struct Requirements {
    writable: bool,
    dtype: DataType,
    align: usize,
    rank: usize,
    layout: (&'static str, fn(&TensorRef) -> bool),
    place: (&'static str, fn(Device) -> bool),
}

impl Requirements {
    pub const fn of<T: Element, const N: usize, L: Layout, P: Place>(writable: bool) -> Self {
        Self {
            writable,
            dtype: T::DTYPE,
            align: align_of::<T>(),
            rank: N,
            layout: (L::ADJECTIVE, L::accepts),
            place: (P::PHRASE, P::accepts),
        }
    }

    /// A borrow on `tensor`, if it is what a view asks for and no other view is in the way.
    #[inline(never)]
    pub fn grant<'a>(&'static self, tensor: &'a TensorRef) -> Result<BorrowGuard<'a>, Refusal> {
        let fits = tensor.dtype() == self.dtype
            && (self.rank == ANY_RANK || tensor.rank() == self.rank)
            && self.place.1(tensor.device())
            && self.layout.1(tensor)
            && !self.is_misaligned(tensor)
            && !(self.writable && tensor.is_read_only());
        if !fits {
            return Err(Refusal::Unfit(self));
        }
        if !self.writable {
            return BorrowGuard::take(tensor, false).ok_or(Refusal::BeingWritten);
        }
        if !tensor.is_c_contiguous() && may_overlap_itself(tensor.shape(), tensor.strides()) {
            return Err(Refusal::OverlapsItself);
        }
        let borrow = BorrowGuard::take(tensor, true).ok_or(Refusal::InUse)?;
        tensor.note_write();
        Ok(borrow)
    }

    #[inline]
    fn is_misaligned(&self, tensor: &TensorRef) -> bool {
        tensor.data_ptr().addr() & (self.align - 1) != 0
            && !tensor.is_empty()
            && tensor.device().has_addresses()
    }

    /// What to do about `tensor`, if it fails in one respect only.
    fn advice(&self, tensor: &TensorRef) -> Option<String> {
        let (dtype, strides) = (self.dtype, tensor.strides());
        // Advising a copy would be wrong for an output, since the writes would go to the copy.
        let or_allocate = |advice: &str, how: &str| {
            if self.writable { format!("allocate it {how}") } else { advice.to_owned() }
        };
        let faults = [
            (tensor.dtype() != dtype).then(|| {
                or_allocate(&format!("convert it to {dtype} first"), &format!("as {dtype}"))
            }),
            (self.rank != ANY_RANK && tensor.rank() != self.rank)
                .then(|| "reshape it first".into()),
            (!self.place.1(tensor.device())).then(|| or_allocate("move it there first", "there")),
            (self.writable && tensor.is_read_only()).then(|| "pass a writable tensor".into()),
            (!self.layout.1(tensor)).then(|| {
                let advice = or_allocate("make it contiguous first", "in that layout");
                format!("its strides are {strides:?}, so {advice}")
            }),
            (tensor.dtype() == dtype && self.is_misaligned(tensor)).then(|| {
                format!(
                    "its data is not aligned to {} bytes, so {}",
                    self.align,
                    or_allocate("copy it first", "anew")
                )
            }),
        ];
        let mut faults = faults.into_iter().flatten();
        faults.next().filter(|_| faults.next().is_none())
    }
}

impl fmt::Display for Requirements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = if self.writable { "writable " } else { "" };
        let rank = if self.rank == ANY_RANK { String::new() } else { format!("{}-d ", self.rank) };
        let noun = format!("{access}{}{rank}{} tensor", self.layout.0, self.dtype);
        let article = if noun.starts_with(['i', '8']) { "an" } else { "a" };
        write!(f, "{article} {noun}{}", self.place.0)
    }
}

/// Why a view was not made.
pub(crate) enum Refusal {
    Unfit(&'static Requirements),
    OverlapsItself,
    BeingWritten,
    InUse,
}

impl Refusal {
    #[cold]
    pub fn into_mismatch(self, tensor: &TensorRef, type_name: &str) -> Mismatch {
        let predicate = match self {
            Self::Unfit(requirements) => {
                let advice = requirements
                    .advice(tensor)
                    .map(|advice| format!("; {advice}"))
                    .unwrap_or_default();
                return Mismatch::wrong_type(
                    requirements,
                    format_args!("{type_name} {tensor}{advice}"),
                );
            }
            Self::OverlapsItself => {
                "overlaps itself, as a broadcast does, so it cannot be written; pass a new tensor"
            }
            Self::BeingWritten => {
                "overlaps a tensor that is borrowed for writing; pass separate memory"
            }
            Self::InUse => {
                let predicate =
                    "is to be written but overlaps a tensor that is borrowed; pass separate memory";
                return Mismatch::with_reason("ValueError", Reason::WRITE_CONFLICT, predicate);
            }
        };
        Mismatch::new("ValueError", predicate)
    }

    #[cold]
    pub fn into_error(self, tensor: &TensorRef) -> Error {
        self.into_mismatch(tensor, "tensor").about("the tensor")
    }
}
