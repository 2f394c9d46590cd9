//! One tensor from several.

use smallvec::SmallVec;

use crate::error::memory;
use crate::{Error, Result, Tensor, TensorRef};

impl Tensor {
    /// Copies tensors on the host end to end along `axis`, into a new C-contiguous tensor.
    ///
    /// There must be at least one. They must agree in their dtype and in all other axes.
    ///
    /// ```
    /// use dlbridge::Tensor;
    ///
    /// let (a, b) = (Tensor::from_slice(&[1, 2], [2])?, Tensor::from_slice(&[3, 4], [2])?);
    /// assert_eq!(Tensor::concat([&a, &b], 0)?.view::<i32, 1>()?.to_vec()?, [1, 2, 3, 4]);
    /// assert_eq!(Tensor::stack([&a, &b], 1)?.view::<i32, 2>()?.to_vec()?, [1, 3, 2, 4]);
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn concat(tensors: impl IntoIterator<Item: AsRef<TensorRef>>, axis: usize) -> Result<Self> {
        join(tensors, Seam { axis, is_new: false })
    }

    /// Copies tensors on the host side by side into a new C-contiguous tensor, which has one more
    /// axis, at `axis`.
    ///
    /// There must be at least one. They must agree in their dtype and shape.
    pub fn stack(tensors: impl IntoIterator<Item: AsRef<TensorRef>>, axis: usize) -> Result<Self> {
        join(tensors, Seam { axis, is_new: true })
    }
}

impl AsRef<TensorRef> for TensorRef {
    fn as_ref(&self) -> &TensorRef {
        self
    }
}

impl AsRef<TensorRef> for Tensor {
    fn as_ref(&self) -> &TensorRef {
        self
    }
}

fn join(tensors: impl IntoIterator<Item: AsRef<TensorRef>>, seam: Seam) -> Result<Tensor> {
    let tensors = memory::collect(tensors.into_iter().map(Ok))?;
    Tensor::joined(&memory::collect(tensors.iter().map(|tensor| Ok(tensor.as_ref())))?, seam)
}

/// The axis of the result along which the parts follow each other.
#[derive(Clone, Copy)]
pub(super) struct Seam {
    pub axis: usize,
    /// The parts lack this axis.
    pub is_new: bool,
}

impl Seam {
    /// How many indices of the axis `part` fills.
    pub fn share_of(self, part: &TensorRef) -> usize {
        if self.is_new { 1 } else { part.shape()[self.axis] }
    }

    /// The shape that `parts` fill exactly, if they have one type of element and fit together.
    pub fn shape_of(self, parts: &[&TensorRef]) -> Result<SmallVec<[usize; 6]>> {
        let (name, axis) = (if self.is_new { "stack" } else { "concat" }, self.axis);
        let refuse = |kind, fault: String| Err(Error::new(kind, format!("{name}: {fault}")));
        let Some(first) = parts.first() else {
            return refuse("ValueError", "expected at least one tensor, got none".into());
        };
        if axis >= first.rank() + usize::from(self.is_new) {
            return refuse("ValueError", format!("axis {axis} is out of range for {first}"));
        }
        let mut total = 0usize;
        for (at, part) in parts.iter().enumerate() {
            let differs = |how| format!("tensor {at} is {part}, but tensor 0 is {first}; {how}");
            if (part.dtype(), part.pitch()) != (first.dtype(), first.pitch()) {
                return refuse("TypeError", differs("the dtypes must be equal"));
            }
            let fits = |each| part.shape()[each] == first.shape()[each];
            let may_differ = |each| !self.is_new && each == axis;
            if part.rank() != first.rank() || !(0..part.rank()).all(|at| fits(at) || may_differ(at))
            {
                let but = if self.is_new { String::new() } else { format!(" but for axis {axis}") };
                return refuse("ValueError", differs(&format!("the shapes must be equal{but}")));
            }
            // A size that saturates is refused when the tensor is allocated.
            total = total.saturating_add(self.share_of(part));
        }
        if !first.pitch().is_multiple_of(8) {
            return refuse("BufferError", format!("packed elements ({first}) cannot be joined"));
        }
        let mut shape = SmallVec::from_slice(first.shape());
        if self.is_new {
            shape.insert(axis, 0);
        }
        shape[axis] = total;
        Ok(shape)
    }
}
