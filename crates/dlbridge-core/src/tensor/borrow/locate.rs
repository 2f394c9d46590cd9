//! Where a tensor's bytes lie, in the table's terms.

use super::footprint::{Bounds, Footprint, MAX_AXES};
use crate::TensorRef;
use crate::tensor::descriptor::geometry::sorted_axes;

impl Bounds {
    fn of(tensor: &TensorRef) -> Self {
        let (device, data) = (tensor.device(), tensor.data_ptr().addr() as u64);
        let device_key = (device.device_type() as u64) << 32 | u64::from(device.index() as u32);
        let (space, first) = if device.is_host() {
            (0, data)
        } else if device.has_addresses() {
            (device_key, data)
        } else {
            (device_key.rotate_left(24) ^ data, tensor.byte_offset())
        };
        let span = tensor.byte_span();
        Self {
            space,
            start: first.wrapping_add_signed(span.start),
            end: first.wrapping_add_signed(span.end),
        }
    }

    /// Like [`Bounds::of`], if the tensor is plain.
    #[inline(always)]
    pub(super) fn of_plain(tensor: &TensorRef) -> Option<Self> {
        let start = tensor.data_ptr().addr() as u64;
        let end = start.wrapping_add_signed(tensor.byte_span().end);
        tensor.is_plain().then_some(Self { space: 0, start, end })
    }
}

impl Footprint {
    #[inline]
    pub(super) fn of(tensor: &TensorRef) -> Self {
        let mut footprint = Self::from(Bounds::of(tensor));
        if !tensor.is_c_contiguous() && tensor.pitch().is_multiple_of(8) {
            footprint.add_axes_with_gaps(tensor);
        }
        footprint
    }

    #[inline(never)]
    fn add_axes_with_gaps(&mut self, tensor: &TensorRef) {
        let item = u64::from(tensor.pitch() / 8);
        let sorted = sorted_axes(tensor.shape(), tensor.strides());
        let mut run = item;
        for (index, &(stride, size)) in sorted.iter().enumerate() {
            let (step, last) = (stride as u64 * item, size as u64 - 1);
            if self.axes.is_empty() && (step <= run || sorted.len() - index > MAX_AXES) {
                run += step * last;
            } else {
                self.axes.push((step, last));
            }
        }
    }
}
