//! Bytes as the elements that they encode.

use dlbridge_abi::dlpack::type_code;

use super::DenseLayout;
use crate::{DataType, Error, Result, Tensor};

impl Tensor {
    /// The bytes of a C-contiguous tensor as elements of `dtype`, on the same memory. It undoes
    /// [`to_bytes`](Self::to_bytes).
    ///
    /// The bytes must be in native order, fill `shape` exactly, and be aligned for `dtype`.
    ///
    /// ```
    /// use dlbridge::{DataType, Tensor};
    ///
    /// let bytes = Tensor::from_slice(&1.5f32.to_ne_bytes(), [4])?;
    /// let floats = bytes.bytes_as(DataType::of::<f32>(), [1])?;
    /// assert_eq!(floats.view::<f32, 1>()?.to_vec()?, [1.5]);
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn bytes_as(&self, dtype: DataType, shape: impl AsRef<[usize]>) -> Result<Self> {
        // A size that is too large becomes negative, which validation refuses.
        let shape: Vec<_> = shape.as_ref().iter().map(|&size| size as i64).collect();
        let layout = DenseLayout { dtype, shape: &shape, strides: None, is_padded: false };
        let tensor =
            self.to_bytes()?.reinterpret(&layout).map_err(|m| m.about("the new tensor"))?;
        let alignment = alignment_of(dtype);
        let excess = tensor.data_ptr().addr() % alignment;
        if excess == 0 || tensor.is_empty() || !tensor.device().has_addresses() {
            return Ok(tensor);
        }
        Err(Error::value_error(format!(
            "{dtype} needs an address that is a multiple of {alignment}, and that of the bytes is \
             off by {excess}; copy them first"
        )))
    }
}

/// That of one lane, or of one part of a complex number.
fn alignment_of(dtype: DataType) -> usize {
    let is_complex = matches!(dtype.code(), type_code::COMPLEX | type_code::BCOMPLEX);
    let size = usize::from(dtype.bits()) / if is_complex { 16 } else { 8 };
    if size.is_power_of_two() { size } else { 1 }
}
