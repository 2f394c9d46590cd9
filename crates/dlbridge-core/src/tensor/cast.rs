//! Conversion between element types, for the parameters that ask for it.

use std::ops::Deref;

use super::element::{Bool, Complex, bf16, f16};
use crate::convert::Read;
use crate::tensor::view::layout::COrder;
use crate::{ANY_RANK, DataType, Element, Mismatch, Result, Tensor, TensorRef, TensorView};

/// An element of any numeric type, exactly.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the variants are the kinds of number")]
pub enum Number {
    Bool(bool),
    Int(i128),
    Float(f64),
    Complex(Complex<f64>),
}

/// An element type that [`Converted`] can convert from and to: any but the raw 4- and 8-bit floats.
#[diagnostic::on_unimplemented(message = "`Converted` cannot convert to `{Self}`")]
pub trait Numeric: Element {
    #[doc(hidden)]
    fn widen(self) -> Number;

    /// `None` if more than rounding would be lost.
    #[doc(hidden)]
    fn narrow(number: Number) -> Option<Self>;
}

impl Number {
    fn whole(self) -> Option<i128> {
        match self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(value),
            Self::Float(value) => (value.fract() == 0.0).then_some(value as i128),
            Self::Complex(_) => None,
        }
    }

    fn real(self) -> Option<f64> {
        if let Self::Float(value) = self {
            Some(value)
        } else {
            self.whole().map(|value| value as f64)
        }
    }
}

impl Numeric for Bool {
    fn widen(self) -> Number {
        Number::Bool(self.get())
    }

    fn narrow(number: Number) -> Option<Self> {
        number.whole().filter(|value| matches!(value, 0 | 1)).map(|value| Self(value as u8))
    }
}

macro_rules! numeric {
    (integers $($type:ty)*) => {$(
        impl Numeric for $type {
            fn widen(self) -> Number {
                Number::Int(self as i128)
            }

            fn narrow(number: Number) -> Option<Self> {
                number.whole()?.try_into().ok()
            }
        }
    )*};
    (floats $($type:ty = $round:expr;)*) => {$(
        impl Numeric for $type {
            fn widen(self) -> Number {
                Number::Float(self.into())
            }

            fn narrow(number: Number) -> Option<Self> {
                let exact = number.real()?;
                Some($round(exact)).filter(|rounded: &Self| rounded.is_finite() == exact.is_finite())
            }
        }
    )*};
    (complex $($part:ty)*) => {$(
        impl Numeric for Complex<$part> {
            fn widen(self) -> Number {
                Number::Complex(Complex::new(self.re.into(), self.im.into()))
            }

            fn narrow(number: Number) -> Option<Self> {
                let exact = if let Number::Complex(value) = number { value } else { number.real()?.into() };
                let part = |value| <$part>::narrow(Number::Float(value));
                Some(Self::new(part(exact.re)?, part(exact.im)?))
            }
        }
    )*};
}

numeric!(integers i8 i16 i32 i64 isize u8 u16 u32 u64 usize);
numeric!(floats f16 = f16::from_f64; bf16 = bf16::from_f64; f32 = |x| x as f32; f64 = |x| x;);
numeric!(complex f32 f64);

/// Gives each element to `visit`, in C order. `false` if the dtype is not numeric.
pub(crate) fn for_each_number(
    tensor: &TensorRef,
    visit: &mut dyn FnMut(Number) -> Read<()>,
) -> Read<bool> {
    macro_rules! try_types {
        ($($type:ty),*) => {$(
            if tensor.dtype() == DataType::of::<$type>() {
                let is_aligned = tensor.data_ptr().cast::<$type>().is_aligned();
                let aligned = if is_aligned { None } else { Some(tensor.copy()?) };
                let view = aligned.as_deref().unwrap_or(tensor).view::<$type, ANY_RANK>()?;
                return view.iter().try_for_each(|element| visit(element.widen())).map(|()| true);
            }
        )*};
    }
    try_types!(
        Bool,
        i8,
        i16,
        i32,
        i64,
        u8,
        u16,
        u32,
        u64,
        f16,
        bf16,
        f32,
        f64,
        Complex<f32>,
        Complex<f64>
    );
    Ok(false)
}

impl Number {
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
/// use dlbridge::{Converted, Tensor};
///
/// #[dlbridge::export]
/// fn mean(x: Converted<'_, f64, 1>) -> f64 {
///     let mut sum = 0.0;
///     for value in &x {
///         sum += value;
///     }
///     sum / x.len() as f64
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
    let copy = Tensor::zeros::<T>(tensor.shape())?;
    let mut view = copy.view_mut::<T, ANY_RANK>()?;
    let mut targets = view.iter_mut();
    let is_numeric = for_each_number(tensor, &mut |number| {
        let lossy =
            || format!("is {}, with a value that does not fit {}", tensor.dtype(), T::DTYPE);
        let narrowed = T::narrow(number).ok_or_else(|| Mismatch::new("ValueError", lossy()))?;
        *targets.next().expect("the copy has the same shape") = narrowed;
        Ok(())
    })?;
    Ok(is_numeric.then(|| copy.clone()))
}
