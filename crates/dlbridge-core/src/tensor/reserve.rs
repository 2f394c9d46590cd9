//! A read borrow without a view, for a tensor of any dtype.

use crate::tensor::borrow::BorrowGuard;
use crate::tensor::view::requirements::Refusal;
use crate::{Result, TensorRef};

impl TensorRef {
    /// Refuses mutable views of this tensor's memory for as long as the result lives.
    #[inline(always)]
    pub(crate) fn reserve(&self) -> Result<impl Sized> {
        let borrow = BorrowGuard::read_plain(self, None).or_else(|| BorrowGuard::take(self, false));
        borrow.ok_or_else(|| Refusal::BeingWritten.into_error(self))
    }
}
