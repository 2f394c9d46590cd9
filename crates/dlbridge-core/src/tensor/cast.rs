//! Conversion between element types, for the parameters that ask for it.

use std::ops::Deref;

use super::copy::convert;
use super::element::{Bool, Complex, bf16, f16};
use super::numeric::{Number, Numeric};
use crate::convert::Read;
use crate::tensor::view::layout::COrder;
use crate::{ANY_RANK, DataType, Element, Mismatch, Result, Tensor, TensorRef, TensorView};

/// Evaluates `$body` with `$alias` set to the type of `$dtype`. `None` if that is not numeric.
macro_rules! match_numeric {
    ($dtype:expr, $alias:ident => $body:expr) => {
        match_numeric!($dtype, $alias, $body,
            Bool, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, Complex<f32>, Complex<f64>)
    };
    ($dtype:expr, $alias:ident, $body:expr, $($type:ty),*) => {
        $(if $dtype == DataType::of::<$type>() {
            type $alias = $type;
            Some($body)
        } else)* {
            None
        }
    };
}

/// Gives each element to `visit`, in C order. `false` if the dtype is not numeric.
pub(crate) fn for_each_number(
    tensor: &TensorRef,
    visit: &mut dyn FnMut(Number) -> Read<()>,
) -> Read<bool> {
    let visited = match_numeric!(tensor.dtype(), S => {
        let is_aligned = tensor.data_ptr().cast::<S>().is_aligned();
        let aligned = if is_aligned { None } else { Some(tensor.copy()?) };
        let view = aligned.as_deref().unwrap_or(tensor).view::<S, ANY_RANK>()?;
        view.iter().try_for_each(|element| visit(element.widen()))?
    });
    Ok(visited.is_some())
}

impl Number {
    /// Gives each element of a tensor on the host to `visit`, in C order. `false` if the dtype is
    /// not numeric.
    pub fn for_each(tensor: &TensorRef, mut visit: impl FnMut(Self) -> Result<()>) -> Result<bool> {
        for_each_number(tensor, &mut |number| Ok(visit(number)?))
            .map_err(|mismatch| mismatch.about("the tensor"))
    }

    /// The one element of a 0-d tensor on the host.
    pub(crate) fn of_scalar(tensor: &TensorRef) -> Read<Option<Self>> {
        let mut found = None;
        if tensor.rank() == 0 && tensor.device().is_host() {
            for_each_number(tensor, &mut |number| {
                found = Some(number);
                Ok(())
            })?;
        }
        Ok(found)
    }
}

/// A parameter that takes a host tensor of any numeric dtype and layout, copying it if it must.
///
/// It dereferences to a C-contiguous [`TensorView`]. Floats may be rounded. Any other loss, such
/// as a fraction, an overflow or an imaginary part, is an error. There is no mutable counterpart,
/// because writes to a copy would be lost.
///
/// ```
/// use dlbridge::{Converted, Result, Tensor, zip};
///
/// #[dlbridge::export]
/// fn mean(x: Converted<'_, f64, 1>) -> Result<f64> {
///     Ok(zip(&x)?.sum(|&value| value) / x.len() as f64)
/// }
///
/// let bytes = Tensor::from_slice(&[1u8, 2], [2])?;
/// assert_eq!(dlbridge::function!(mean).call::<f64>((&bytes,))?, 1.5);
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[derive(Debug)]
pub struct Converted<'a, T: Element, const N: usize = ANY_RANK>(
    pub(crate) TensorView<'a, T, N, COrder>,
);

impl<'a, T: Element, const N: usize> Deref for Converted<'a, T, N> {
    type Target = TensorView<'a, T, N, COrder>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'v, T: Element, const N: usize> IntoIterator for &'v Converted<'_, T, N> {
    type Item = &'v T;
    type IntoIter = crate::Iter<'v, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

/// A C-contiguous copy of `tensor` with elements of type `T`. `None` if its dtype is not numeric.
pub(crate) fn cast<T: Numeric>(tensor: &TensorRef) -> Result<Option<Tensor>, Mismatch> {
    if tensor.dtype() == T::DTYPE {
        return Ok(Some(tensor.copy()?));
    }
    let converted = match_numeric!(tensor.dtype(), S => convert(tensor, S::to_numeric::<T>));
    let Some((copy, is_lossy)) = converted.transpose()? else { return Ok(None) };
    if is_lossy {
        let message = format!("is {}, with a value that does not fit {}", tensor.dtype(), T::DTYPE);
        return Err(Mismatch::new("ValueError", message));
    }
    Ok(Some(copy))
}
