//! What `#[shape(…)]` expands to: the check of a call's tensors against their named axes.

use std::{fmt, slice};

use super::hint::Inferred;
use super::signature::Signature;
use crate::layout::Layout;
use crate::place::Place;
use crate::{
    ANY_RANK, Converted, Element, Error, Result, Tensor, TensorMut, TensorRef, TensorView,
};

/// An argument that is a tensor, or holds any number of them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no shape",
    label = "`#[shape]` goes on a tensor",
    note = "use a view, `Converted`, `Tensor` or `&TensorRef`, or an `Option`, `Vec` or array of one"
)]
pub trait Tensors {
    /// The rank that the type fixes, or [`ANY_RANK`].
    const RANK: usize;

    /// Each tensor, with its index if the argument is a sequence.
    fn tensors(&self) -> impl Iterator<Item = (Option<usize>, &TensorRef)>;
}

macro_rules! one_tensor {
    ($([$($generics:tt)*] $type:ty, $rank:expr, |$this:ident| $tensor:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Tensors for $type {
            const RANK: usize = $rank;

            #[inline(always)]
            fn tensors(&self) -> impl Iterator<Item = (Option<usize>, &TensorRef)> {
                let $this = self;
                let tensor: &TensorRef = $tensor;
                std::iter::once((None, tensor))
            }
        }
    )*};
}

one_tensor! {
    [T: Element, const N: usize, L: Layout, P: Place] TensorView<'_, T, N, L, P>, N, |view| view.tensor();
    [T: Element, const N: usize, L: Layout, P: Place] TensorMut<'_, T, N, L, P>, N, |view| view.tensor();
    [T: Element, const N: usize] Converted<'_, T, N>, N, |view| view.tensor();
    [] &TensorRef, ANY_RANK, |tensor| tensor;
    [] Tensor, ANY_RANK, |tensor| tensor;
}

#[diagnostic::do_not_recommend]
impl<P: Tensors> Tensors for Option<P> {
    const RANK: usize = P::RANK;

    #[inline(always)]
    fn tensors(&self) -> impl Iterator<Item = (Option<usize>, &TensorRef)> {
        self.iter().flat_map(P::tensors)
    }
}

macro_rules! sequence_of_tensors {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<P: Tensors, $($generics)*> Tensors for $type {
            const RANK: usize = P::RANK;

            fn tensors(&self) -> impl Iterator<Item = (Option<usize>, &TensorRef)> {
                self.iter().enumerate().flat_map(|(index, item)| {
                    item.tensors().map(move |(_, tensor)| (Some(index), tensor))
                })
            }
        }
    )*};
}

sequence_of_tensors! {
    [] Vec<P>;
    [const N: usize] [P; N];
}

/// One item of a [`Pattern`].
#[derive(Clone, Copy)]
pub enum Axis {
    /// `_`, or `..` for the leading axes.
    Any,
    /// A size such as `3`.
    Fixed(usize),
    /// A name, with its number among the names of the function.
    Named(usize, &'static str),
}

/// What one `#[shape(…)]` says.
pub struct Pattern {
    /// The name of its parameter.
    pub param: &'static str,
    /// The items as they were written, such as `(..s, d)`.
    pub text: &'static str,
    /// The run of leading axes, if there is one.
    pub leading: Option<Axis>,
    /// The axes after that.
    pub axes: &'static [Axis],
}

impl Pattern {
    /// Whether any argument of the type `P` could match.
    pub const fn suits<P: Tensors>(&self, _: &Inferred<P>) -> bool {
        P::RANK == ANY_RANK || self.allows_rank(P::RANK)
    }

    #[inline(always)]
    const fn allows_rank(&self, rank: usize) -> bool {
        rank == self.axes.len() || (rank > self.axes.len() && self.leading.is_some())
    }
}

/// One axis of a tensor, or its run of leading axes.
#[derive(Clone, Copy)]
struct Part<'t> {
    pattern: &'static Pattern,
    /// The tensor's index, if the argument is a sequence.
    index: Option<usize>,
    /// `None` for the leading axes.
    axis: Option<usize>,
    sizes: &'t [usize],
}

/// What the `NAMES` names of a function stand for in one call. A name's first use decides.
pub struct Sizes<'t, const NAMES: usize> {
    signature: &'static Signature,
    first_uses: [Option<Part<'t>>; NAMES],
}

impl<'t, const NAMES: usize> Sizes<'t, NAMES> {
    /// No name has a size yet.
    #[inline(always)]
    pub fn new(signature: &'static Signature) -> Self {
        Self { signature, first_uses: [None; NAMES] }
    }

    /// Checks the tensors of `argument` against `pattern`, and against the earlier arguments.
    #[inline(always)]
    pub fn check(&mut self, pattern: &'static Pattern, argument: &'t impl Tensors) -> Result<()> {
        for (index, tensor) in argument.tensors() {
            let shape = tensor.shape();
            let whole = Part { pattern, index, axis: None, sizes: shape };
            if !pattern.allows_rank(shape.len()) {
                return Err(wrong_rank(self.signature, whole));
            }
            let (leading, last) = shape.split_at(shape.len() - pattern.axes.len());
            if let Some(rule) = pattern.leading {
                self.check_part(rule, Part { sizes: leading, ..whole })?;
            }
            for (at, &rule) in pattern.axes.iter().enumerate() {
                let (axis, sizes) = (Some(leading.len() + at), slice::from_ref(&last[at]));
                self.check_part(rule, Part { axis, sizes, ..whole })?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn check_part(&mut self, rule: Axis, part: Part<'t>) -> Result<()> {
        match rule {
            Axis::Any => Ok(()),
            Axis::Fixed(size) if part.sizes == [size] => Ok(()),
            Axis::Fixed(size) => {
                Err(wrong_size(self.signature, part, format_args!("must be {size}")))
            }
            Axis::Named(number, name) => match self.first_uses[number] {
                // Comparing the slices would call `memcmp`, which is slow for so few sizes.
                Some(first) if first.sizes.iter().eq(part.sizes) => Ok(()),
                Some(first) => Err(disagreement(self.signature, part, name, first)),
                None => {
                    self.first_uses[number] = Some(part);
                    Ok(())
                }
            },
        }
    }
}

impl Part<'_> {
    /// The tensor as other errors name it: `'x'` or `'xs'[1]`.
    fn tensor_name(&self) -> String {
        let index = self.index.map(|index| format!("[{index}]")).unwrap_or_default();
        format!("'{}'{index}", self.pattern.param)
    }

    fn name(&self) -> String {
        match self.axis {
            Some(axis) => format!("axis {axis} of {}", self.tensor_name()),
            None if self.pattern.axes.is_empty() => format!("the shape of {}", self.tensor_name()),
            None => format!("the leading shape of {}", self.tensor_name()),
        }
    }

    fn value(&self) -> String {
        if self.axis.is_some() { self.sizes[0].to_string() } else { format!("{:?}", self.sizes) }
    }
}

#[cold]
fn wrong_rank(signature: &Signature, whole: Part<'_>) -> Error {
    let (function, argument) = (signature.summary.name(), whole.tensor_name());
    let (wanted, got) = (whole.pattern.text, whole.value());
    Error::type_error(format!(
        "{function}(): argument {argument} must have the shape {wanted}, got {got}"
    ))
}

#[cold]
fn wrong_size(signature: &Signature, part: Part<'_>, objection: fmt::Arguments<'_>) -> Error {
    let function = signature.summary.name();
    Error::value_error(format!(
        "{function}(): {} is {}, but {objection}",
        part.name(),
        part.value()
    ))
}

#[cold]
fn disagreement(signature: &Signature, part: Part<'_>, name: &str, first: Part<'_>) -> Error {
    wrong_size(signature, part, format_args!("{name} is {} ({})", first.value(), first.name()))
}
