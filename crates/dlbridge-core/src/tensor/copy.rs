//! Copies of tensors of any dtype and alignment.
#![allow(unsafe_code)]

use std::ptr;

use dlbridge_abi::dlpack::FLAG_READ_ONLY;

use crate::tensor::borrow::BorrowGuard;
use crate::tensor::view::iter::Offsets;
use crate::tensor::view::requirements::Refusal;
use crate::{Error, Result, Tensor, TensorRef};

impl TensorRef {
    /// A writable, C-contiguous copy of a tensor on the host, aligned to 64 bytes.
    pub fn copy(&self) -> Result<Tensor> {
        let item = self.check_copyable()?;
        let _guard =
            BorrowGuard::take(self, false).ok_or_else(|| Refusal::BeingWritten.into_error(self))?;
        let flags = self.raw().flags & !FLAG_READ_ONLY;
        let copy = Tensor::allocate(self.dtype(), self.shape(), self.pitch(), flags)?;
        let (from, to) = (self.data_ptr().cast::<u8>(), copy.data_ptr().cast::<u8>());
        // SAFETY: both are on the host and of one shape, the borrow keeps writers away from the
        // original, and nobody else has seen the copy.
        unsafe {
            if !self.is_c_contiguous() {
                Offsets::new(self).enumerate().for_each(|(index, offset)| {
                    ptr::copy_nonoverlapping(
                        from.offset(offset * item as isize),
                        to.add(index * item),
                        item,
                    );
                });
            } else if !self.is_empty() {
                ptr::copy_nonoverlapping(from, to, self.nbytes());
            }
        }
        Ok(copy)
    }

    /// Writes those elements of `after` into this tensor that differ from `before`.
    ///
    /// Both must be copies of this tensor. Memory that nobody meant to change is not touched.
    pub(super) fn write_changes(&self, before: &Tensor, after: &Tensor) -> Result<()> {
        let item = self.check_copyable()?;
        let is_copy = |copy: &Tensor| (copy.pitch(), copy.shape()) == (self.pitch(), self.shape());
        assert!(is_copy(before) && is_copy(after) && !self.is_read_only());
        let (before, after) = (before.to_bytes()?, after.to_bytes()?);
        let (before, after) = (before.view::<u8, 1>()?, after.view::<u8, 1>()?);
        let (before, after) = before.try_as_slice().zip(after.try_as_slice()).unwrap_or_default();
        if before == after {
            return Ok(());
        }
        let _guard =
            BorrowGuard::take(self, true).ok_or_else(|| Refusal::InUse.into_error(self))?;
        // Packed elements are compared byte by byte. If they are wider than a byte, there are more
        // bytes than elements, so the offsets continue past the last element's.
        let offsets = Offsets::new(self).chain(self.len() as isize..);
        let offsets = offsets.map(|offset| offset * item as isize);
        let pairs = before.chunks_exact(item).zip(after.chunks_exact(item));
        for (offset, (_, new)) in offsets.zip(pairs).filter(|(_, (old, new))| old != new) {
            // SAFETY: the offset lies within this writable host tensor, which the borrow reserves.
            unsafe {
                ptr::copy_nonoverlapping(new.as_ptr(), self.data_ptr().offset(offset).cast(), item)
            };
        }
        Ok(())
    }

    /// Overwrites a C-contiguous tensor on the host with zeros, without reading it.
    pub(crate) fn fill_with_zeros(&self) -> Result<()> {
        assert!(self.is_c_contiguous() && self.device().is_host());
        let _guard =
            BorrowGuard::take(self, true).ok_or_else(|| Refusal::InUse.into_error(self))?;
        if !self.is_empty() && !self.is_read_only() {
            // SAFETY: these are the tensor's own bytes, and the borrow keeps all views away.
            unsafe { self.data_ptr().write_bytes(0, self.nbytes()) };
        }
        Ok(())
    }

    /// How many bytes to copy at a time: one element, or one byte if the elements are packed. It
    /// fails off the host, and for packed elements that are not contiguous.
    fn check_copyable(&self) -> Result<usize> {
        if !self.device().is_host() {
            return Err(Error::new(
                "BufferError",
                format!("a tensor ({self}) off the host cannot be copied"),
            ));
        }
        match self.pitch() {
            bits if bits.is_multiple_of(8) => Ok(bits as usize / 8),
            _ if self.is_c_contiguous() => Ok(1),
            _ => Err(Error::new(
                "BufferError",
                format!("packed elements ({self}) cannot be copied one by one"),
            )),
        }
    }
}
