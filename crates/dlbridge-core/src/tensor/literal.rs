//! Tensors of a declared dtype from a host's plain numbers.

use super::element::{Bool, Complex, bf16, f16};
use super::numeric::{Number, Numeric};
use crate::{ANY_RANK, DataType, Error, Result, Tensor, match_dtype};

/// A float may be rounded, as any literal is. A whole number must arrive exactly.
fn fit<T: Numeric>(number: Number) -> Option<T> {
    let narrowed = T::narrow(number)?;
    match (number, narrowed.widen()) {
        (Number::Int(exact), Number::Float(re) | Number::Complex(Complex { re, .. })) => {
            (re as i128 == exact).then_some(narrowed)
        }
        _ => Some(narrowed),
    }
}

impl Tensor {
    /// A tensor of `numbers`, or else the index of the first that `dtype` cannot hold.
    #[doc(hidden)]
    pub fn from_numbers(
        dtype: DataType,
        shape: &[usize],
        numbers: &[Number],
    ) -> Result<Result<Self, usize>> {
        let tensor = Self::zeros_of(dtype, shape)?;
        let unfit = match_dtype!(
            dtype,
            T in [Bool, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, Complex<f32>, Complex<f64>] => {
                let mut view = tensor.view_mut::<T, ANY_RANK>()?;
                let mut slots = view.iter_mut().zip(numbers);
                Ok::<_, Error>(slots.position(|(slot, &number)| fit(number).map(|fitted| *slot = fitted).is_none()))
            }
        )?;
        Ok(unfit.map_or(Ok(tensor), Err))
    }
}
