//! What `T in [f32, f64]` expands to: the choice of a type by the dtypes of a call's tensors.
//!
//! An argument can be read only once, since reading may consume it or run Python. So a tensor
//! whose type depends on `T` is first *opened*, which reads it without a type. When all arguments
//! have been seen and `T` is chosen, it is *closed*, which makes the view.

use super::function::Call;
use super::hint::Inferred;
use crate::convert::{Read, Unnameable, array_like, describe_non_tensor, one_of};
use crate::element::Numeric;
use crate::error::memory;
use crate::layout::Layout;
use crate::place::Place;
use crate::{
    Converted, DataType, Element, FromValue, Mismatch, Result, Source, TensorMut, TensorRef,
    TensorView,
};

/// What one call's arguments have said so far about one type parameter. Each set has a bit for
/// each type of the list.
pub struct Choice {
    /// The types that suit every view.
    possible: u64,
    /// Those of them for which no `Converted` would have to convert.
    exact: u64,
    /// The first parameter that ruled a type out.
    decided_by: &'static str,
}

impl Choice {
    /// A choice among `count` types, from 1 to 64.
    #[inline(always)]
    pub fn among(count: usize) -> Self {
        let all = u64::MAX >> (64 - count);
        Self { possible: all, exact: all, decided_by: "" }
    }

    /// The index of the chosen type: the last of those that are left.
    #[inline(always)]
    pub fn index(&self) -> usize {
        let left = if self.exact == 0 { self.possible } else { self.exact };
        left.ilog2() as usize
    }
}

/// Whether a parameter has a say in a [`Choice`], given a call of its `dtype`, which is not made.
/// [`Untyped::dtype`] returns nothing.
pub const fn has_say<D>(_: &impl FnOnce() -> D) -> bool {
    size_of::<D>() != 0
}

/// One parameter's say in a [`Choice`].
pub struct Vote<'v> {
    choice: &'v mut Choice,
    param: &'static str,
    /// The parameter's dtype for each type of the list. For `Complex<T>` it is not that of `T`.
    dtypes: &'v [DataType],
    class: ClassName<'v>,
}

impl Vote<'_> {
    #[inline(always)]
    fn types_for(&self, tensor: &TensorRef) -> u64 {
        let bit = |(index, &dtype)| u64::from(dtype == tensor.dtype()) << index;
        self.dtypes.iter().enumerate().map(bit).sum()
    }

    #[inline(always)]
    fn prefer(&mut self, tensor: &TensorRef) {
        self.choice.exact &= self.types_for(tensor);
    }

    #[inline(always)]
    fn require(&mut self, tensor: &TensorRef, writable: bool) -> Read<()> {
        let (types, choice) = (self.types_for(tensor), &mut *self.choice);
        if choice.possible & types == 0 {
            let ruled_out = (types != 0).then_some((choice.decided_by, choice.possible));
            return Err(wrong_dtype(self.dtypes, ruled_out, tensor, self.class, writable));
        }
        if choice.decided_by.is_empty() && choice.possible & !types != 0 {
            choice.decided_by = self.param;
        }
        choice.possible &= types;
        choice.exact &= types;
        Ok(())
    }
}

/// If the tensor's dtype is listed, `ruled_out` has the parameter that has excluded it, and the types
/// that are still possible.
#[cold]
fn wrong_dtype(
    dtypes: &[DataType],
    ruled_out: Option<(&str, u64)>,
    tensor: &TensorRef,
    class: ClassName<'_>,
    writable: bool,
) -> Mismatch {
    // The writes to a converted copy would be lost.
    let cure = if writable { "allocate it that way" } else { "convert it first" };
    let got = format!("{} {tensor}; {cure}", class());
    let Some((param, possible)) = ruled_out else { return not_listed(dtypes, got) };
    let left = dtypes.iter().enumerate().filter(|(index, _)| possible >> index & 1 != 0);
    let left = one_of(left.map(|(_, &dtype)| dtype));
    Mismatch::wrong_type(format_args!("a tensor of {left}, to match '{param}'"), got)
}

#[cold]
fn not_listed(dtypes: &[DataType], got: impl std::fmt::Display) -> Mismatch {
    Mismatch::wrong_type(format_args!("a tensor of {}", one_of(dtypes.iter().copied())), got)
}

/// Names the class of an argument, for an error.
type ClassName<'n> = &'n dyn Fn() -> String;

/// The class of a sequence's element is no longer known, and the sequence may have changed since.
const ELEMENT_CLASS: ClassName<'static> = &|| "tensor".into();

fn class_of<'a>(call: &impl Call<'a>, index: usize) -> String {
    call.source(index).map(|source| source.type_name()).unwrap_or_default()
}

/// A parameter type whose tensors all have one element type.
pub trait Typed<'a>: Sized {
    /// The argument before its type is known. It is the same for every element type.
    type Open: FromValue<'a>;

    /// The dtype of the elements.
    const DTYPE: DataType;

    /// Like [`FromValue::read_quickly`], for an argument of this dtype.
    #[inline(always)]
    fn open_quickly(_: &impl Source<'a>, _: DataType) -> Option<Self::Open> {
        None
    }

    /// Narrows the choice by the dtype of each tensor.
    fn vote(open: &Self::Open, vote: &mut Vote<'_>) -> Read<()>;

    /// Gives the argument its type.
    fn close(open: Self::Open, class: ClassName<'_>) -> Read<Self>;
}

/// The argument for a view: a tensor, or the class of something else.
pub struct OpenView<'a, const WRITABLE: bool>(Result<&'a TensorRef, String>);

impl<'a, const WRITABLE: bool> FromValue<'a> for OpenView<'a, WRITABLE> {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let tensor = if WRITABLE { source.tensor_ref() } else { source.tensor_to_read() };
        Ok(Self(tensor?.ok_or_else(|| describe_non_tensor(source))))
    }
}

macro_rules! typed_view {
    ($View:ident, $writable:literal) => {
        impl<'a: 'b, 'b, T: Element, const N: usize, L: Layout, P: Place> Typed<'a>
            for $View<'b, T, N, L, P>
        {
            type Open = OpenView<'a, $writable>;
            const DTYPE: DataType = T::DTYPE;

            #[inline(always)]
            fn open_quickly(source: &impl Source<'a>, dtype: DataType) -> Option<Self::Open> {
                source.quick_tensor(dtype, None, Unnameable).map(|(tensor, _)| OpenView(Ok(tensor)))
            }

            #[inline(always)]
            fn vote(open: &Self::Open, vote: &mut Vote<'_>) -> Read<()> {
                let tensor = open.0.as_ref().map_err(|class| not_listed(vote.dtypes, class))?;
                vote.require(tensor, $writable)
            }

            #[inline(always)]
            fn close(open: Self::Open, class: ClassName<'_>) -> Read<Self> {
                let tensor = open.0.map_err(|class| not_listed(&[T::DTYPE], class))?;
                let view =
                    Self::try_quickly(tensor, None).map_or_else(|| Self::try_new(tensor), Ok);
                view.map_err(|refusal| refusal.into_mismatch(tensor, &class()))
            }
        }
    };
}

typed_view!(TensorView, false);
typed_view!(TensorMut, true);

/// The argument for a [`Converted`], before any conversion.
pub struct OpenConverted<'a>(&'a TensorRef);

impl<'a> FromValue<'a> for OpenConverted<'a> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        array_like(source, &"a tensor").map(Self)
    }
}

impl<'a: 'b, 'b, T: Numeric, const N: usize> Typed<'a> for Converted<'b, T, N> {
    type Open = OpenConverted<'a>;
    const DTYPE: DataType = T::DTYPE;

    fn vote(open: &OpenConverted<'a>, vote: &mut Vote<'_>) -> Read<()> {
        vote.prefer(open.0);
        Ok(())
    }

    fn close(open: OpenConverted<'a>, class: ClassName<'_>) -> Read<Self> {
        Self::of(open.0, class)
    }
}

impl<'a, P: Typed<'a>> Typed<'a> for Option<P> {
    type Open = Option<P::Open>;
    const DTYPE: DataType = P::DTYPE;

    #[inline(always)]
    fn vote(open: &Self::Open, vote: &mut Vote<'_>) -> Read<()> {
        open.as_ref().map_or(Ok(()), |open| P::vote(open, vote))
    }

    #[inline(always)]
    fn close(open: Self::Open, class: ClassName<'_>) -> Read<Self> {
        open.map(|open| P::close(open, class)).transpose()
    }
}

impl<'a, P: Typed<'a>> Typed<'a> for Vec<P> {
    type Open = Vec<P::Open>;
    const DTYPE: DataType = P::DTYPE;

    fn vote(open: &Self::Open, vote: &mut Vote<'_>) -> Read<()> {
        vote_each::<P>(open, vote)
    }

    fn close(open: Self::Open, _: ClassName<'_>) -> Read<Self> {
        let mut items = memory::with_capacity(open.len())?;
        for (index, item) in open.into_iter().enumerate() {
            memory::pace(index)?;
            let item = P::close(item, ELEMENT_CLASS);
            items.push(item.map_err(|mismatch| mismatch.at(index.into()))?);
        }
        Ok(items)
    }
}

impl<'a, P: Typed<'a>, const N: usize> Typed<'a> for [P; N] {
    type Open = [P::Open; N];
    const DTYPE: DataType = P::DTYPE;

    fn vote(open: &Self::Open, vote: &mut Vote<'_>) -> Read<()> {
        vote_each::<P>(open, vote)
    }

    fn close(open: Self::Open, class: ClassName<'_>) -> Read<Self> {
        let items = Vec::close(open.into(), class)?;
        Ok(items.try_into().unwrap_or_else(|_| unreachable!("N elements were closed")))
    }
}

fn vote_each<'a, P: Typed<'a>>(items: &[P::Open], vote: &mut Vote<'_>) -> Read<()> {
    vote.class = ELEMENT_CLASS;
    items.iter().enumerate().try_for_each(|(index, item)| {
        P::vote(item, vote).map_err(|mismatch| mismatch.at(index.into()))
    })
}

/// The steps for the parameter at `index`.
impl<'a, P: Typed<'a>> Inferred<P> {
    /// The dtype of the parameter's tensors.
    #[inline(always)]
    pub fn dtype(&self) -> DataType {
        P::DTYPE
    }

    /// Reads the argument, unless it was left out, and lets it vote. `dtypes` has the parameter's
    /// dtype for each type of the list.
    #[inline(always)]
    pub fn open<const N: usize>(
        &self,
        call: &impl Call<'a>,
        index: usize,
        dtypes: [DataType; N],
        choice: &mut Choice,
    ) -> Result<Option<P::Open>> {
        let Some(source) = call.source(index) else { return Ok(None) };
        let mut quick = None;
        for dtype in dtypes {
            if quick.is_none() {
                quick = P::open_quickly(&source, dtype);
            }
        }
        let open = quick.map_or_else(|| call.required(index), Ok)?;
        let signature = call.signature();
        let (param, class) = (signature.params[index].name, &|| class_of(call, index));
        let vote = &mut Vote { choice, param, dtypes: &dtypes, class };
        P::vote(&open, vote).map_err(|mismatch| signature.argument_error(index, mismatch))?;
        Ok(Some(open))
    }

    /// Finishes what [`Inferred::open`] has begun. With `None`, the caller reads the parameter as
    /// it reads any other.
    #[inline(always)]
    pub fn close(
        &self,
        call: &impl Call<'a>,
        index: usize,
        open: Option<P::Open>,
    ) -> Result<Option<P>> {
        let closed = open.map(|open| P::close(open, &|| class_of(call, index))).transpose();
        closed.map_err(|mismatch| call.signature().argument_error(index, mismatch))
    }
}

/// The same steps for the `#[rest]` parameter.
impl<'a, P: Typed<'a>> Inferred<Vec<P>> {
    /// Like [`Inferred::open`].
    pub fn open_rest<const N: usize>(
        &self,
        call: &impl Call<'a>,
        dtypes: [DataType; N],
        choice: &mut Choice,
    ) -> Result<Vec<P::Open>> {
        let (open, signature) = (call.rest()?, call.signature());
        let param = signature.rest.unwrap_or_default();
        let vote = &mut Vote { choice, param, dtypes: &dtypes, class: ELEMENT_CLASS };
        vote_each::<P>(&open, vote).map_err(|mismatch| signature.rest_error(mismatch))?;
        Ok(open)
    }

    /// Like [`Inferred::close`].
    pub fn close_rest(&self, call: &impl Call<'a>, open: Vec<P::Open>) -> Result<Option<Vec<P>>> {
        let closed = Vec::close(open, ELEMENT_CLASS);
        closed.map(Some).map_err(|mismatch| call.signature().rest_error(mismatch))
    }
}

/// The steps for a parameter that depends on `T` but is not `Typed`, such as a scalar. It has no
/// say, and is read once the type is chosen.
///
/// The methods of [`Inferred`] itself come first wherever they apply.
#[allow(missing_docs, reason = "each stands in for the method of `Inferred` that has its name")]
pub trait Untyped<P> {
    fn dtype(&self) {}

    fn open<C, D>(&self, _: &C, _: usize, _: D, _: &mut Choice) -> Result<()> {
        Ok(())
    }

    fn close<C>(&self, _: &C, _: usize, _: ()) -> Result<Option<P>> {
        Ok(None)
    }

    fn open_rest<C, D>(&self, _: &C, _: D, _: &mut Choice) -> Result<()> {
        Ok(())
    }

    fn close_rest<C>(&self, _: &C, _: ()) -> Result<Option<P>> {
        Ok(None)
    }
}

impl<P> Untyped<P> for Inferred<P> {}
