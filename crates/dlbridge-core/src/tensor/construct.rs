//! New tensors from a value, a function or another tensor's metadata.

use crate::element::IntoElement;
use crate::layout::COrder;
use crate::tensor::zip::Loop;
use crate::{ANY_RANK, Error, Result, Tensor, TensorMut, TensorRef};

impl Tensor {
    /// A C-contiguous tensor whose elements are all `value`, aligned to 64 bytes.
    pub fn full<T: IntoElement>(shape: impl AsRef<[usize]>, value: T) -> Result<Self> {
        Loop::over(shape.as_ref())?.map(move |()| value.into_element())
    }

    /// A C-contiguous tensor of what `f` returns for each index, aligned to 64 bytes. The last
    /// index changes fastest.
    ///
    /// ```
    /// use dlbridge::Tensor;
    ///
    /// let table = Tensor::from_fn([2, 3], |[row, column]| (10 * row + column) as i32)?;
    /// assert_eq!(table.view::<i32, 2>()?.to_vec()?, [0, 1, 2, 10, 11, 12]);
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn from_fn<T: IntoElement, const N: usize>(
        shape: [usize; N],
        mut f: impl FnMut([usize; N]) -> T,
    ) -> Result<Self> {
        let tensor = Self::zeros::<T::Element>(shape)?;
        let mut view = TensorMut::<T::Element, ANY_RANK, COrder>::new(&tensor)?;
        let (mut index, row_len) = ([0; N], shape.last().map_or(1, |&len| len.max(1)));
        for row in view.as_mut_slice().chunks_exact_mut(row_len) {
            for (column, element) in row.iter_mut().enumerate() {
                if let Some(last) = index.last_mut() {
                    *last = column;
                }
                *element = f(index).into_element();
            }
            for (at, &size) in index.iter_mut().zip(&shape).rev().skip(1) {
                *at = if *at + 1 < size { *at + 1 } else { 0 };
                if *at > 0 {
                    break;
                }
            }
        }
        drop(view);
        Ok(tensor)
    }

    /// A C-contiguous tensor of zeros with the dtype and shape of `other`, which must be on the
    /// host.
    pub fn zeros_like(other: &TensorRef) -> Result<Self> {
        if !other.device().is_host() {
            let message = format!("zeros_like: expected a tensor on the host, got {other}");
            return Err(Error::new("BufferError", message));
        }
        Self::allocate(other.dtype(), other.shape(), other.pitch(), other.padding_flag())
    }
}
