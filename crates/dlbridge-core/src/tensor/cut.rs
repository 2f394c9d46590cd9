//! Which elements a part of a tensor has. This is arithmetic on shapes and strides, and is the same
//! for views and for owned tensors.
//!
//! Unsafe code relies on two things here. A part has no element that the tensor lacks. And, except
//! in a broadcast, different indices of the part stand for different indices of the tensor.

use std::ops::{Bound, Range, RangeBounds};
use std::ptr;

use dlbridge_abi::dlpack::FLAG_READ_ONLY;
use smallvec::{SmallVec, smallvec};

use super::{MAX_RANK, RawDescriptor};
use crate::{Error, Result, TensorRef};

/// A way to take a part of a tensor, or to arrange its elements anew.
pub(super) enum Cut<'a> {
    Select { axis: usize, index: usize },
    Narrow { axis: usize, range: (Bound<usize>, Bound<usize>) },
    Step { axis: usize, step: isize },
    Permute(&'a [usize]),
    Reshape(&'a [usize]),
    Broadcast(&'a [usize]),
}

impl Cut<'_> {
    pub fn narrow(axis: usize, range: impl RangeBounds<usize>) -> Self {
        Self::Narrow { axis, range: (range.start_bound().cloned(), range.end_bound().cloned()) }
    }

    /// The cuts that divide the first axis into runs of `size`. The last run may be shorter.
    pub fn chunks(
        tensor: &TensorRef,
        size: usize,
    ) -> Result<impl DoubleEndedIterator<Item = Cut<'static>> + ExactSizeIterator + use<>> {
        let len = size_of_axis(tensor, 0)?;
        if size == 0 {
            return Err(Error::value_error(format!(
                "axis 0 of {tensor} cannot be cut into chunks of size 0"
            )));
        }
        let chunk = move |start: usize| Cut::narrow(0, start..start + size.min(len - start));
        Ok((0..len).step_by(size).map(chunk))
    }

    /// The cuts that select each position of the first axis.
    pub fn unstack(
        tensor: &TensorRef,
    ) -> Result<impl DoubleEndedIterator<Item = Cut<'static>> + ExactSizeIterator + use<>> {
        Ok((0..size_of_axis(tensor, 0)?).map(|index| Cut::Select { axis: 0, index }))
    }

    pub fn apply(self, tensor: &TensorRef) -> Result<Window<'_>> {
        let mut window = Window::all_of(tensor);
        match self {
            Self::Select { axis, index } => window.select(axis, index),
            Self::Narrow { axis, range } => window.narrow(axis, range),
            Self::Step { axis, step } => window.step(axis, step),
            Self::Permute(axes) => window.permute(axes),
            Self::Reshape(shape) => window.reshape(shape),
            Self::Broadcast(shape) => window.broadcast(shape),
        }?;
        Ok(window)
    }
}

/// The number of rows, which are the runs along the last axis. A scalar is one row.
#[inline]
pub(super) fn row_count(shape: &[usize]) -> usize {
    let mut count = 1;
    for size in &shape[..shape.len().saturating_sub(1)] {
        count *= size;
    }
    count
}

/// How many elements the row at `index`, counted in C order, lies from the first row. The result
/// means nothing for an empty tensor, whose strides are not validated.
#[inline]
pub(super) fn row_offset(shape: &[usize], strides: &[isize], mut index: usize) -> isize {
    let mut offset = 0isize;
    for axis in (0..shape.len().saturating_sub(1)).rev() {
        // The first axis takes what is left, so the rows of a matrix cost no division.
        let position = if axis == 0 { index } else { index % shape[axis] };
        offset = offset.wrapping_add(strides[axis].wrapping_mul(position as isize));
        index /= shape[axis].max(1);
    }
    offset
}

/// Some of the elements of a tensor.
pub(super) struct Window<'t> {
    tensor: &'t TensorRef,
    /// The distance between the tensor's first element and the window's, in elements. It may have
    /// wrapped if the window is empty.
    offset: isize,
    shape: SmallVec<[usize; 6]>,
    strides: SmallVec<[isize; 6]>,
    is_broadcast: bool,
}

impl<'t> Window<'t> {
    fn all_of(tensor: &'t TensorRef) -> Self {
        let shape = SmallVec::from_slice(tensor.shape());
        let strides = SmallVec::from_slice(tensor.strides());
        Self { tensor, offset: 0, shape, strides, is_broadcast: false }
    }

    /// Each of the rows of `tensor`.
    pub fn rows(
        tensor: &'t TensorRef,
    ) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator {
        let (shape, strides) = (tensor.shape(), tensor.strides());
        (0..row_count(shape)).map(move |index| Self {
            tensor,
            offset: row_offset(shape, strides, index),
            shape: smallvec![*shape.last().unwrap_or(&1)],
            strides: smallvec![*strides.last().unwrap_or(&1)],
            is_broadcast: false,
        })
    }

    fn skip(&mut self, axis: usize, count: usize) {
        self.offset = self.strides[axis].wrapping_mul(count as isize);
    }

    fn select(&mut self, axis: usize, index: usize) -> Result<()> {
        if index >= size_of_axis(self.tensor, axis)? {
            return Err(out_of_range(format!("index {index}"), axis, self.tensor));
        }
        self.skip(axis, index);
        self.shape.remove(axis);
        self.strides.remove(axis);
        Ok(())
    }

    fn narrow(&mut self, axis: usize, range: (Bound<usize>, Bound<usize>)) -> Result<()> {
        let size = size_of_axis(self.tensor, axis)?;
        let Range { start, end } = half_open(range, size);
        if start > end || end > size {
            return Err(out_of_range(format!("{start}..{end}"), axis, self.tensor));
        }
        self.skip(axis, start);
        self.shape[axis] = end - start;
        Ok(())
    }

    fn step(&mut self, axis: usize, step: isize) -> Result<()> {
        let (tensor, size) = (self.tensor, size_of_axis(self.tensor, axis)?);
        if step == 0 {
            return Err(Error::value_error(format!(
                "the step along axis {axis} of {tensor} must not be 0"
            )));
        }
        if step < 0 {
            self.skip(axis, size.saturating_sub(1));
        }
        self.shape[axis] = size.div_ceil(step.unsigned_abs());
        if self.shape[axis] > 1 && !tensor.is_empty() {
            self.strides[axis] *= step;
        }
        Ok(())
    }

    fn permute(&mut self, axes: &[usize]) -> Result<()> {
        let tensor = self.tensor;
        if axes.len() != tensor.rank() || !(0..axes.len()).all(|axis| axes.contains(&axis)) {
            check_rank(axes)?;
            return Err(Error::value_error(format!(
                "{axes:?} must name each axis of {tensor} once"
            )));
        }
        self.shape = axes.iter().map(|&axis| tensor.shape()[axis]).collect();
        self.strides = axes.iter().map(|&axis| tensor.strides()[axis]).collect();
        Ok(())
    }

    fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        check_rank(shape)?;
        let tensor = self.tensor;
        let refuse =
            |why| Error::value_error(format!("{tensor} cannot be reshaped to {shape:?}: {why}"));
        if shape.iter().fold(1usize, |len, &size| len.saturating_mul(size)) != tensor.len() {
            return Err(refuse(format!("it has {} elements", tensor.len())));
        }
        self.shape = shape.into();
        self.strides = smallvec![1; shape.len()];
        if tensor.is_empty() {
            return Ok(());
        }
        // Going outwards, each new axis takes its elements from a run of `left` evenly spaced ones.
        // Where it needs more, the next old axis must continue that run.
        let mut old_axes = (0..tensor.rank()).rev().filter(|&axis| tensor.shape()[axis] > 1);
        let (mut left, mut stride) = (1usize, 1isize);
        for (&size, new_stride) in shape.iter().zip(&mut self.strides).rev() {
            while !left.is_multiple_of(size)
                && let Some(axis) = old_axes.next()
            {
                let next = tensor.strides()[axis];
                if left == 1 {
                    stride = next;
                } else if stride.checked_mul(left as isize) != Some(next) {
                    return Err(refuse(format!(
                        "with the strides {:?}, axis {axis} does not merge with the next; \
                         copy it first",
                        tensor.strides()
                    )));
                }
                left *= tensor.shape()[axis];
            }
            *new_stride = stride;
            (left, stride) = (left / size, stride.wrapping_mul(size as isize));
        }
        Ok(())
    }

    fn broadcast(&mut self, shape: &[usize]) -> Result<()> {
        check_rank(shape)?;
        let tensor = self.tensor;
        let refuse =
            |why| Error::value_error(format!("{tensor} cannot be broadcast to {shape:?}: {why}"));
        let Some(added) = shape.len().checked_sub(tensor.rank()) else {
            return Err(refuse("it has more axes".to_owned()));
        };
        self.shape = shape.into();
        self.strides = smallvec![0; shape.len()];
        self.is_broadcast = true;
        for (axis, (&old, &new)) in tensor.shape().iter().zip(&shape[added..]).enumerate() {
            if old == new {
                self.strides[added + axis] = tensor.strides()[axis];
            } else if old != 1 {
                return Err(refuse(format!("axis {axis} is {old}, and must be 1 or {new}")));
            }
        }
        Ok(())
    }

    /// The window as a tensor without an origin or hooks. It points at this shape and these strides.
    pub fn raw(&self) -> Result<RawDescriptor> {
        let mut raw = RawDescriptor { origin: ptr::null_mut(), hooks: None, ..self.tensor.raw() };
        raw.dl.ndim = self.shape.len() as i32;
        raw.dl.shape = self.shape.as_ptr().cast_mut().cast();
        raw.dl.strides = self.strides.as_ptr().cast_mut().cast();
        if self.is_broadcast {
            raw.flags |= FLAG_READ_ONLY;
        }
        let bytes = self.byte_offset()?;
        if self.tensor.device().has_addresses() {
            raw.dl.data = raw.dl.data.wrapping_byte_offset(bytes);
        } else {
            raw.dl.byte_offset = raw.dl.byte_offset.wrapping_add_signed(bytes as i64);
        }
        Ok(raw)
    }

    fn byte_offset(&self) -> Result<isize> {
        if self.shape.contains(&0) {
            return Ok(0);
        }
        let (tensor, pitch) = (self.tensor, self.tensor.pitch() as isize);
        if pitch % 8 != 0 {
            // DLPack has no way to start inside a byte. And packed elements are written as whole
            // bytes, so a part that ended inside one would overwrite its neighbour.
            let end = self.offset + end_of(&self.shape, &self.strides);
            let ends_well = end * pitch % 8 == 0 || end == end_of(tensor.shape(), tensor.strides());
            if self.offset * pitch % 8 != 0 || !ends_well {
                return Err(Error::value_error(format!(
                    "the elements of {tensor} are packed, and a part of shape {:?} from element {} \
                     would start or end inside a byte",
                    self.shape, self.offset
                )));
            }
        }
        Ok(self.offset * pitch / 8)
    }
}

/// One more than the highest offset of an element, in a tensor that is not empty.
fn end_of(shape: &[usize], strides: &[isize]) -> isize {
    let reach = |(&size, &stride): (&usize, &isize)| (size as isize - 1) * stride.max(0);
    shape.iter().zip(strides).map(reach).sum::<isize>() + 1
}

fn half_open((start, end): (Bound<usize>, Bound<usize>), size: usize) -> Range<usize> {
    let start = match start {
        Bound::Included(start) => start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match end {
        Bound::Included(end) => start..end.saturating_add(1),
        Bound::Excluded(end) => start..end,
        Bound::Unbounded => start..size,
    }
}

fn size_of_axis(tensor: &TensorRef, axis: usize) -> Result<usize> {
    let missing = || Error::new("IndexError", format!("{tensor} has no axis {axis}"));
    tensor.shape().get(axis).copied().ok_or_else(missing)
}

fn check_rank(axes: &[usize]) -> Result<()> {
    if axes.len() > MAX_RANK {
        return Err(Error::value_error(format!(
            "{} axes were given, and the most is {MAX_RANK}",
            axes.len()
        )));
    }
    Ok(())
}

#[cold]
fn out_of_range(what: String, axis: usize, tensor: &TensorRef) -> Error {
    Error::new("IndexError", format!("{what} is out of range for axis {axis} of {tensor}"))
}
