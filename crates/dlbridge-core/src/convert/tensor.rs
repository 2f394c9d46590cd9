//! Tensors and their views as parameters and results.

use std::fmt::Display;

use super::tensor_hint::TensorHint;
use super::{
    FromValue, Hint, Mismatch, Read, Source, Unnameable, array_like, hint_kinds as kinds,
    into_value, object_into_value,
};
use crate::element::Numeric;
use crate::function::ResultForm;
use crate::layout::{Layout, Strided};
use crate::place::{Host, Place};
use crate::tensor::{Refusal, Requirements, cast};
use crate::{
    ANY_RANK, Converted, Element, Result, Tensor, TensorMut, TensorRef, TensorView, Value,
};

const WRITABLE: &str = "writable ";

/// The hint of a view: a description such as "2-d float32 tensor", with `prefix` in front.
fn view_hint<T: Element, const N: usize, L: Layout, P: Place>(prefix: &str) -> Hint {
    let rank = if N == ANY_RANK { String::new() } else { format!("{N}-d ") };
    let place = if P::PHRASE == Host::PHRASE { "" } else { P::PHRASE };
    let (adjectives, writable) = (format!("{prefix}{}{rank}", L::ADJECTIVE), prefix == WRITABLE);
    Hint::tensor(TensorHint { adjectives, dtypes: vec![T::DTYPE], place, writable, shape: None })
}

/// What a value is that has no memory to share. For a number or a list, the cure follows.
#[cold]
pub(crate) fn describe_non_tensor<'a>(source: &impl Source<'a>) -> String {
    let is_number = source.quick_int().is_some() || source.quick_float().is_some();
    let has_cure = is_number || source.length().is_ok_and(|length| length.is_some());
    source.type_name() + if has_cure { "; pass an array, such as `np.array` makes" } else { "" }
}

#[cold]
fn not_a_tensor<'a>(source: &impl Source<'a>, expected: &dyn Display) -> Mismatch {
    Mismatch::wrong_type(expected, describe_non_tensor(source))
}

macro_rules! view_parameter {
    ($View:ident, $writable:literal, $prefix:expr) => {
        impl<'a: 'b, 'b, T: Element, const N: usize, L: Layout, P: Place> FromValue<'a>
            for $View<'b, T, N, L, P>
        {
            #[inline(always)]
            fn read_quickly<S: Source<'a>>(source: &S) -> Option<Self> {
                let rank = (N != ANY_RANK).then_some(N);
                let (tensor, scratch) = source.quick_tensor(T::DTYPE, rank, Unnameable)?;
                Self::try_quickly(tensor, Some(scratch))
            }

            #[inline(always)]
            fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
                let find = || {
                    let rank = (N != ANY_RANK).then_some(N);
                    if let Some((tensor, _)) = source.quick_tensor(T::DTYPE, rank, Unnameable) {
                        return Ok(tensor);
                    }
                    let found =
                        if $writable { source.tensor_ref() } else { source.tensor_to_read() };
                    let requirements = &const { Requirements::of::<T, N, L, P>($writable) };
                    found?.ok_or_else(|| not_a_tensor(source, requirements))
                };
                Self::try_slowly(find, |refusal, tensor| {
                    refusal.into_mismatch(tensor, &source.type_name())
                })
            }

            fn input_hint() -> Hint {
                view_hint::<T, N, L, P>($prefix)
            }
        }

        impl<T: Element, const N: usize, L: Layout, P: Place> $View<'static, T, N, L, P> {
            /// Reads a view that keeps its tensor alive itself.
            #[doc(hidden)]
            pub fn read_owned<'a>(source: &impl Source<'a>) -> Read<Self> {
                let requirements = const { Requirements::of::<T, N, L, P>($writable) };
                let tensor = source.tensor()?.ok_or_else(|| not_a_tensor(source, &requirements))?;
                Self::try_from_tensor(&tensor)
                    .map_err(|refusal| refusal.into_mismatch(&tensor, &source.type_name()))
            }
        }

        into_value! {
            [T: Element, const N: usize, L: Layout, P: Place] $View<'_, T, N, L, P> =>
                view_hint::<T, N, L, P>($prefix), |view, sink| {
                if !$writable && let Some(guarded) = sink.guarded(view.tensor())? {
                    return Ok(guarded);
                }
                sink.owned(view.tensor().share()?.into())
            };
            [T: Element, const N: usize, L: Layout, P: Place] &$View<'_, T, N, L, P> =>
                view_hint::<T, N, L, P>($prefix), |view, sink| {
                if !$writable && let Some(guarded) = sink.guarded(view.tensor())? {
                    return Ok(guarded);
                }
                sink.tensor(view.tensor())
            };
        }
    };
}

view_parameter!(TensorView, false, "");
view_parameter!(TensorMut, true, WRITABLE);

impl<'a: 'b, 'b> FromValue<'a> for &'b TensorRef {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.tensor_ref()?.ok_or_else(|| not_a_tensor(source, &"a tensor"))
    }

    fn input_hint() -> Hint {
        kinds::TENSOR.hint()
    }
}

impl<'a> FromValue<'a> for Tensor {
    const RESULT_FORM: ResultForm = ResultForm::Tensor;

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.tensor()?.ok_or_else(|| not_a_tensor(source, &"a tensor"))
    }

    #[inline]
    fn take(value: Value) -> Result<Self, Value> {
        Self::take_over(value)
    }

    fn input_hint() -> Hint {
        kinds::TENSOR.hint()
    }
}

object_into_value!([] Tensor => kinds::TENSOR.hint(), |tensor| tensor.0);

into_value! {
    [] &TensorRef => kinds::TENSOR.hint(), |tensor, sink| sink.tensor(tensor);
}

impl<'a, T: Numeric, const N: usize> Converted<'a, T, N> {
    /// Converts `tensor` if it must. `class` names what it came as, for an error.
    pub(crate) fn of(tensor: &'a TensorRef, class: &dyn Fn() -> String) -> Read<Self> {
        let requirements = &const { Requirements::of::<T, N, Strided, Host>(false) };
        let refuse = |refusal: Refusal| refusal.into_mismatch(tensor, &class());
        match TensorView::try_new(tensor) {
            Ok(view) => return Ok(Self(view)),
            Err(Refusal::Unfit(_))
                if tensor.device().is_host() && (N == ANY_RANK || tensor.rank() == N) => {}
            Err(Refusal::Unfit(_)) => return Err(refuse(Refusal::Unfit(requirements))),
            Err(refusal) => return Err(refuse(refusal)),
        }
        let copy = cast::<T>(tensor)?.ok_or_else(|| refuse(Refusal::Unfit(requirements)))?;
        Ok(Self(TensorView::from_tensor(&copy)?))
    }
}

impl<'a: 'b, 'b, T: Numeric, const N: usize> FromValue<'a> for Converted<'b, T, N> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let requirements = &const { Requirements::of::<T, N, Strided, Host>(false) };
        Self::of(array_like(source, requirements)?, &|| source.type_name())
    }

    fn input_hint() -> Hint {
        view_hint::<T, N, Strided, Host>(kinds::CONVERTED)
    }
}

#[cfg(feature = "ndarray")]
into_value! {
    [T: crate::element::IntoElement, D: ndarray::Dimension] ndarray::Array<T, D> =>
        view_hint::<T::Element, ANY_RANK, Strided, Host>(""), |array, sink| {
        Tensor::try_from(array)?.into_value(sink)
    };
}
