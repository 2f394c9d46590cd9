//! Converts one element to another type, and tells whether more than rounding was lost.
//!
//! Nothing here branches on a value, and all of it is inlined, so that a loop of conversions
//! becomes vector instructions.

use std::convert::identity;

use super::element::{Bool, Complex, Element, bf16, f16};

/// An element of any numeric type, exactly.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the variants are the kinds of number")]
pub enum Number {
    Bool(bool),
    Int(i128),
    Float(f64),
    Complex(Complex<f64>),
}

/// A converted element, and whether more than rounding was lost. If so, the element is arbitrary.
type Checked<T> = (T, bool);

/// An element type that [`Converted`](crate::Converted) can convert from and to: any but the raw 4-
/// and 8-bit floats.
#[diagnostic::on_unimplemented(message = "`Converted` cannot convert to `{Self}`")]
pub trait Numeric: Element {
    #[doc(hidden)]
    fn widen(self) -> Number;

    /// Calls that one of the functions below whose parameter holds this element exactly.
    #[doc(hidden)]
    fn to_numeric<T: Numeric>(self) -> Checked<T>;

    #[doc(hidden)]
    fn of_signed(value: i64) -> Checked<Self>;

    #[doc(hidden)]
    fn of_unsigned(value: u64) -> Checked<Self>;

    #[doc(hidden)]
    fn of_single(value: f32) -> Checked<Self>;

    #[doc(hidden)]
    fn of_double(value: f64) -> Checked<Self>;

    #[doc(hidden)]
    #[inline(always)]
    fn of_complex(_: Complex<f64>) -> Checked<Self> {
        (Self::default(), true)
    }

    /// `None` if more than rounding would be lost.
    #[doc(hidden)]
    fn narrow(number: Number) -> Option<Self> {
        let (narrowed, is_lost) = match number {
            Number::Bool(value) => Self::of_signed(value.into()),
            Number::Int(value) => match (value.try_into(), value.try_into()) {
                (Ok(signed), _) => Self::of_signed(signed),
                (_, Ok(unsigned)) => Self::of_unsigned(unsigned),
                // No integer type holds it, even if it rounds to `i64::MIN`.
                _ if matches!(Self::default().widen(), Number::Int(_)) => return None,
                _ => Self::of_double(value as f64),
            },
            Number::Float(value) => Self::of_double(value),
            Number::Complex(value) => Self::of_complex(value),
        };
        (!is_lost).then_some(narrowed)
    }
}

/// Defines the functions for real numbers by those of `$Inner`.
macro_rules! by_way_of {
    ($Inner:ty, $finish:expr) => {
        by_way_of!($Inner, $finish, of_signed i64, of_unsigned u64, of_single f32, of_double f64);
    };
    ($Inner:ty, $finish:expr, $($name:ident $From:ty),*) => {$(
        #[inline(always)]
        fn $name(value: $From) -> Checked<Self> {
            $finish(<$Inner>::$name(value))
        }
    )*};
}

impl Numeric for Bool {
    fn widen(self) -> Number {
        Number::Bool(self.get())
    }

    #[inline(always)]
    fn to_numeric<T: Numeric>(self) -> Checked<T> {
        T::of_signed(self.get().into())
    }

    by_way_of!(u8, |(byte, is_lost)| (Self(byte), is_lost | (byte > 1)));
}

// `as` from a float to an integer saturates, and has no vector instruction. But adding one of
// these rounds a small float, and leaves the integer in the last bits of the sum.
const SHIFT_32: f32 = (3u32 << 22) as f32;
const SHIFT_64: f64 = (3u64 << 51) as f64;

/// A float as an integer of a type that is narrower than its mantissa, and whether they differ.
macro_rules! clamp_and_shift {
    ($value:expr, $shift:expr) => {{
        let (value, min, max) = ($value, Self::MIN as _, Self::MAX as _);
        let clamped = if value > min { value } else { min };
        let shifted = if clamped < max { clamped } else { max } + $shift;
        (shifted.to_bits() as Self, shifted - $shift != value)
    }};
}

/// The low 64 bits of a number below 2⁶⁴, found in two halves, and whether it has a fraction.
#[inline(always)]
fn low_bits(value: f64) -> (u64, bool) {
    const HALF: f64 = (1u64 << 32) as f64;
    let high = value / HALF + SHIFT_64;
    let rest = value - (high - SHIFT_64) * HALF;
    let low = rest + SHIFT_64;
    let bits = (high.to_bits() << 32).wrapping_add(low.to_bits().wrapping_sub(SHIFT_64.to_bits()));
    (bits, low - SHIFT_64 != rest)
}

macro_rules! integers {
    ($of:ident: $($type:ty)*) => {$(
        impl Numeric for $type {
            fn widen(self) -> Number {
                Number::Int(self as i128)
            }

            #[inline(always)]
            fn to_numeric<T: Numeric>(self) -> Checked<T> {
                T::$of(self as _)
            }

            #[inline(always)]
            fn of_signed(value: i64) -> Checked<Self> {
                (value as Self, Self::try_from(value).is_err())
            }

            #[inline(always)]
            fn of_unsigned(value: u64) -> Checked<Self> {
                (value as Self, Self::try_from(value).is_err())
            }

            #[inline(always)]
            fn of_single(value: f32) -> Checked<Self> {
                match Self::BITS {
                    64 => Self::of_double(value.into()),
                    32 => {
                        let whole: Self = num_traits::cast(value).unwrap_or(0);
                        (whole, whole as f32 != value)
                    }
                    _ => clamp_and_shift!(value, SHIFT_32),
                }
            }

            #[inline(always)]
            fn of_double(value: f64) -> Checked<Self> {
                if Self::BITS < 64 {
                    return clamp_and_shift!(value, SHIFT_64);
                }
                let (min, end) = (Self::MIN as f64, (Self::MAX as u128 + 1) as f64);
                let (bits, has_fraction) = low_bits(value);
                (bits as Self, has_fraction | (value < min) | (value >= end))
            }
        }
    )*};
}

integers!(of_signed: i8 i16 i32 i64 isize u8 u16 u32);
integers!(of_unsigned: u64 usize);

/// `$round` makes the type from `$Wider`, and `$overflow` is the least number that becomes infinite.
macro_rules! floats {
    ($($type:ty as $Wider:ty, $of:ident, $round:expr, $overflow:expr;)*) => {$(
        #[allow(clippy::manual_range_contains, reason = "`contains` branches")]
        impl Numeric for $type {
            fn widen(self) -> Number {
                Number::Float(self.into())
            }

            #[inline(always)]
            fn to_numeric<T: Numeric>(self) -> Checked<T> {
                T::$of(self.into())
            }

            #[inline(always)]
            fn of_signed(value: i64) -> Checked<Self> {
                ($round(value as $Wider), value.unsigned_abs() > const { $overflow as u64 })
            }

            #[inline(always)]
            fn of_unsigned(value: u64) -> Checked<Self> {
                ($round(value as $Wider), value > const { $overflow as u64 })
            }

            #[inline(always)]
            fn of_single(value: f32) -> Checked<Self> {
                let size = value.abs();
                ($round(value as $Wider), (size >= $overflow as f32) & (size <= f32::MAX))
            }

            #[inline(always)]
            fn of_double(value: f64) -> Checked<Self> {
                let size = value.abs();
                ($round(value as $Wider), (size >= $overflow) & (size <= f64::MAX))
            }
        }
    )*};
}

floats! {
    f16 as f32, of_single, f16::from_f32_const, 65520.0 - 1.0 / 512.0;
    bf16 as f32, of_single, bf16::from_f32, (u128::MAX - (1 << 119) - (1 << 103)) as f64;
    f32 as f32, of_single, identity, (u128::MAX - (1 << 103)) as f64;
    f64 as f64, of_double, identity, f64::INFINITY;
}

macro_rules! complex {
    ($($part:ty)*) => {$(
        impl Numeric for Complex<$part> {
            fn widen(self) -> Number {
                Number::Complex(Complex::new(self.re.into(), self.im.into()))
            }

            #[inline(always)]
            fn to_numeric<T: Numeric>(self) -> Checked<T> {
                T::of_complex(Complex::new(self.re.into(), self.im.into()))
            }

            by_way_of!($part, |(re, is_lost)| (Self::new(re, 0.0), is_lost));

            #[inline(always)]
            fn of_complex(value: Complex<f64>) -> Checked<Self> {
                let (re, im) = (<$part>::of_double(value.re), <$part>::of_double(value.im));
                (Self::new(re.0, im.0), re.1 | im.1)
            }
        }
    )*};
}

complex!(f32 f64);
