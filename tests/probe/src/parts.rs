//! Parts of tensors and of views.

use dlbridge::place::Anywhere;
use dlbridge::prelude::*;

crate::members! {
    rows_of, cut_tensor, cut_view, cut_and_fill, split_tensor, split_view, number_parts,
    for_each_row,
}

/// The rows of `x`, as `list(x)` has them, on its memory.
#[dlbridge::export]
fn rows_of(x: Tensor) -> Result<Vec<Tensor>> {
    x.unstack()
}

/// The name of a method, and its arguments.
type Cut = (String, Vec<i64>);

/// A negative number becomes a very large one.
fn sizes(numbers: &[i64]) -> Vec<usize> {
    numbers.iter().map(|&number| number as usize).collect()
}

/// Applies each cut to a tensor or a view.
macro_rules! apply {
    ($x:ident, $cuts:ident $(, $broadcast:ident)?) => {
        $cuts.iter().try_fold($x, |x, (name, numbers)| match (name.as_str(), &sizes(numbers)[..]) {
            ("select", &[axis, index]) => x.select(axis, index),
            ("narrow", &[axis, start, end]) => x.narrow(axis, start..end),
            ("step", &[axis, step]) => x.step(axis, step as isize),
            ("permute", axes) => x.permute(axes),
            ("reshape", shape) => x.reshape(shape),
            $(("broadcast", shape) => x.$broadcast(shape),)?
            _ => Err(unknown(name)),
        })
    };
}

/// Splits a tensor or a view, with the methods that are given.
macro_rules! split {
    ($x:ident, $how:ident, $rows:expr, $unstack:ident, $chunks:ident, $split_at:ident) => {
        match ($how.0.as_str(), &sizes(&$how.1)[..]) {
            ("rows", []) => $rows,
            ("unstack", []) => Vec::from_iter($x.$unstack()?),
            ("chunks", &[size]) => Vec::from_iter($x.$chunks(size)?),
            ("split_at", &[axis, middle]) => Vec::from($x.$split_at(axis, middle)?),
            _ => return Err(unknown(&$how.0)),
        }
    };
}

fn unknown(name: &str) -> Error {
    Error::value_error(format!("the probe cannot {name} that way"))
}

type AnyView<'a> = TensorView<'a, f32, ANY_RANK, Strided, Anywhere>;

#[dlbridge::export]
fn cut_tensor(x: Tensor, cuts: Vec<Cut>) -> Result<Tensor> {
    apply!(x, cuts, broadcast)
}

#[dlbridge::export]
fn cut_view<'a>(x: AnyView<'a>, cuts: Vec<Cut>) -> Result<AnyView<'a>> {
    apply!(x, cuts, broadcast)
}

/// Sets the part to -1.
#[dlbridge::export]
fn cut_and_fill(x: TensorMut<'_, f32>, cuts: Vec<Cut>) -> Result<()> {
    apply!(x, cuts).map(|mut part| part.fill(-1.0))
}

#[dlbridge::export]
fn split_tensor(x: Tensor, how: Cut) -> Result<Vec<Tensor>> {
    Ok(split!(x, how, x.rows()?, unstack, chunks, split_at))
}

#[dlbridge::export]
fn split_view(x: AnyView<'_>, how: Cut) -> Result<Vec<Tensor>> {
    let rows = || x.rows().map(|row| row.tensor().share()).collect();
    let parts = split!(x, how, return rows(), unstack, chunks, split_at);
    parts.iter().map(|part| part.tensor().share()).collect()
}

/// Sets each part to its own number, on a thread of its own.
#[dlbridge::export]
fn number_parts(mut x: TensorMut<'_, f32>, how: Cut) -> Result<()> {
    fn number<'a, const N: usize>(
        parts: impl IntoIterator<Item = TensorMut<'a, f32, N>>,
    ) -> Result<()> {
        std::thread::scope(|scope| {
            for (number, mut part) in parts.into_iter().enumerate() {
                scope.spawn(move || part.fill(number as f32));
            }
        });
        Ok(())
    }
    number(split!(x, how, return number(x.rows_mut()), unstack_mut, chunks_mut, split_at_mut))
}

/// Calls `f` with each row, while Rust has a mutable view of all.
#[dlbridge::export]
fn for_each_row(mut x: TensorMut<'_, f32, 2>, f: Function) -> Result<()> {
    x.rows_mut().try_for_each(|row| f.call((&row,)))
}
