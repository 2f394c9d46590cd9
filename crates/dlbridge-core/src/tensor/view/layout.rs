//! What a view requires of a tensor's strides.

use crate::TensorRef;
use crate::tensor::sealed::Sealed;

/// [`Strided`], [`COrder`] or [`FOrder`].
pub trait Layout: Sealed + 'static {
    /// The layout of a view's rows, items, chunks and reshapes. Only [`COrder`] carries over.
    type Part: Layout;

    /// What error messages put before the rank.
    #[doc(hidden)]
    const ADJECTIVE: &'static str;

    #[doc(hidden)]
    fn accepts(tensor: &TensorRef) -> bool;
}

/// A layout without gaps, whose views are slices.
pub trait Dense: Layout {}

/// Any strides, negative and zero ones too.
#[derive(Clone, Copy, Debug)]
pub enum Strided {}

/// Contiguous, with the last index changing fastest.
#[derive(Clone, Copy, Debug)]
pub enum COrder {}

/// Contiguous, with the first index changing fastest, as in Fortran.
#[derive(Clone, Copy, Debug)]
pub enum FOrder {}

macro_rules! layouts {
    ($($type:ident $part:ident $adjective:literal |$tensor:pat_param| $accepts:expr;)*) => {$(
        impl Sealed for $type {}

        impl Layout for $type {
            type Part = $part;

            const ADJECTIVE: &'static str = $adjective;

            #[inline]
            fn accepts($tensor: &TensorRef) -> bool {
                $accepts
            }
        }
    )*};
}

layouts! {
    Strided Strided "" |_| true;
    COrder COrder "C-contiguous " |tensor| tensor.is_c_contiguous();
    FOrder Strided "Fortran-contiguous " |tensor| tensor.is_f_contiguous();
}

impl Dense for COrder {}
impl Dense for FOrder {}
