//! The Rust types of tensor elements, besides the integers and floats of the language.
//!
//! [`f16`](struct@f16) and [`bf16`] come from `half` 2, [`Complex`] from `num-complex` 0.4, and
//! [`Float`] from `num-traits` 0.2.

use dlbridge_abi::dlpack::type_code as code;
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use num_traits::Float;

pub use super::numeric::Numeric;
use crate::DataType;
use crate::tensor::sealed::Sealed;

/// A type that tensors can hold. Every bit pattern is a valid value, and the default value is all
/// zero bytes.
///
/// Only dlbridge implements this.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tensor element",
    note = "use an integer, a float or a type from `dlbridge::element`; for booleans, `Bool`"
)]
pub trait Element: Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching dtype.
    const DTYPE: DataType;
}

/// A type that a new tensor can be made of: any [`Element`], or `bool`, which becomes [`Bool`].
///
/// Only dlbridge implements this.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tensor element",
    note = "use an integer, a float, `bool` or a type from `dlbridge::element`"
)]
pub trait IntoElement: Sealed + Copy + Send + Sync + 'static {
    /// The element type of the tensor. It has the size and the alignment of `Self`, and the same
    /// bytes mean the same in both.
    type Element: Element;

    #[doc(hidden)]
    fn into_element(self) -> Self::Element;
}

#[diagnostic::do_not_recommend]
impl<T: Element> IntoElement for T {
    type Element = T;

    #[inline(always)]
    fn into_element(self) -> T {
        self
    }
}

impl Sealed for bool {}

impl IntoElement for bool {
    type Element = Bool;

    #[inline(always)]
    fn into_element(self) -> Bool {
        self.into()
    }
}

/// A boolean in one byte. Frameworks let that byte be anything, which `bool` does not.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Bool(pub u8);

impl Bool {
    /// Whether the byte is not zero.
    #[inline]
    pub const fn get(self) -> bool {
        self.0 != 0
    }
}

impl From<bool> for Bool {
    #[inline]
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    #[inline]
    fn from(value: Bool) -> Self {
        value.get()
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl Eq for Bool {}

macro_rules! elements {
    ($($type:ty = $code:ident / $lanes:literal),* $(,)?) => {$(
        impl Sealed for $type {}

        impl Element for $type {
            const DTYPE: DataType =
                DataType::new(code::$code, (8 * size_of::<Self>() / $lanes) as u8, $lanes);
        }
    )*};
}

elements! {
    Bool = BOOL / 1,
    i8 = INT / 1, i16 = INT / 1, i32 = INT / 1, i64 = INT / 1,
    u8 = UINT / 1, u16 = UINT / 1, u32 = UINT / 1, u64 = UINT / 1,
    isize = INT / 1, usize = UINT / 1,
    f16 = FLOAT / 1, f32 = FLOAT / 1, f64 = FLOAT / 1, bf16 = BFLOAT / 1,
    Complex<f32> = COMPLEX / 1, Complex<f64> = COMPLEX / 1,
}

macro_rules! raw_elements {
    ($($type:ident = $code:ident / $lanes:literal $name:literal),* $(,)?) => {$(
        #[doc = concat!("The bits of a `", $name, "` element.")]
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $type(pub u8);

        elements!($type = $code / $lanes);
    )*};
}

raw_elements! {
    F8E3M4 = FLOAT8_E3M4 / 1 "float8_e3m4",
    F8E4M3 = FLOAT8_E4M3 / 1 "float8_e4m3",
    F8E4M3B11Fnuz = FLOAT8_E4M3B11FNUZ / 1 "float8_e4m3b11fnuz",
    F8E4M3Fn = FLOAT8_E4M3FN / 1 "float8_e4m3fn",
    F8E4M3Fnuz = FLOAT8_E4M3FNUZ / 1 "float8_e4m3fnuz",
    F8E5M2 = FLOAT8_E5M2 / 1 "float8_e5m2",
    F8E5M2Fnuz = FLOAT8_E5M2FNUZ / 1 "float8_e5m2fnuz",
    F8E8M0Fnu = FLOAT8_E8M0FNU / 1 "float8_e8m0fnu",
    F4E2M1FnX2 = FLOAT4_E2M1FN / 2 "float4_e2m1fnx2",
}

/// Runs an expression with a type alias set to the element type that matches a dtype.
///
/// The expression is a `Result`. A dtype that is not listed gives a `TypeError`.
///
/// ```
/// use dlbridge::{match_dtype, prelude::*};
///
/// fn sum(x: &TensorRef) -> Result<f64> {
///     match_dtype!(x.dtype(), T in [f32, f64, i32] => {
///         Ok(zip(&x.view::<T, ANY_RANK>()?)?.sum(|&v| f64::from(v)))
///     })
/// }
///
/// let (ints, bytes) = (Tensor::from_slice(&[1, 2], [2])?, Tensor::zeros::<u8>([2])?);
/// assert_eq!(sum(&ints)?, 3.0);
/// assert_eq!(sum(&bytes).unwrap_err().kind(), "TypeError");
/// # Result::<()>::Ok(())
/// ```
#[macro_export]
macro_rules! match_dtype {
    ($dtype:expr, $alias:ident in [$($type:ty),+ $(,)?] => $body:expr) => {
        match $dtype {
            $(dtype if dtype == $crate::DataType::of::<$type>() => {
                type $alias = $type;
                $body
            })+
            dtype => ::core::result::Result::Err(::core::convert::From::from(
                $crate::element::unlisted(dtype, &[$($crate::DataType::of::<$type>()),+]),
            )),
        }
    };
}

#[doc(hidden)]
#[cold]
pub fn unlisted(dtype: DataType, listed: &[DataType]) -> crate::Error {
    crate::Error::type_error(format!("the dtype must be one of {listed:?}, got {dtype}"))
}
