//! A read loan without a view, for a tensor of any dtype.

use crate::tensor::borrow::Loan;
use crate::tensor::view::requirements::Refusal;
use crate::{Result, TensorRef};

impl TensorRef {
    /// Refuses mutable views of this tensor's memory for as long as the result lives.
    #[inline(always)]
    pub(crate) fn reserve(&self) -> Result<impl Sized> {
        let loan = Loan::read_plain(self, None).or_else(|| Loan::take(self, false));
        loan.ok_or_else(|| Refusal::BeingWritten.into_error(self))
    }
}
