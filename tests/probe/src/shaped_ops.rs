//! Functions for `dlbridge.op` whose signatures determine their outputs, and some that just fail to.

use dlbridge::element::Float;
use dlbridge::prelude::*;
use dlbridge::{Converted, get_global_func};

crate::members! {
    twice_into, weigh_into, peak_into, tally_into, relay_into, narrow_into, resize_into,
    swapped_into,
}

type In<'a, T> = TensorView<'a, T, ANY_RANK, COrder>;
type Out<'a, T> = TensorMut<'a, T, ANY_RANK, COrder>;

/// Writes `2 * x`.
#[dlbridge::export]
fn twice_into(#[shape(..batch)] x: In<'_, f32>, #[shape(..batch)] mut out: Out<'_, f32>) {
    out.as_mut_slice().iter_mut().zip(x.as_slice()).for_each(|(out, x)| *out = 2.0 * x);
}

/// Adds `by * x * weights` to whatever `out` holds.
#[dlbridge::export(T in [f32, f64])]
fn weigh_into<T: Element + Float>(
    #[shape(..batch, d)] x: In<'_, T>,
    #[shape(d)] weights: In<'_, T>,
    #[shape(..batch, d)] mut out: Out<'_, T>,
    #[default(1.0)] by: f64,
) {
    let (by, weights) = (T::from(by).unwrap_or(T::nan()), weights.as_slice().iter().cycle());
    for ((out, &x), &weight) in out.iter_mut().zip(&x).zip(weights) {
        *out = *out + by * x * weight;
    }
}

/// Writes where each triple is largest, and its least and its largest element.
#[dlbridge::export]
fn peak_into(
    #[shape(..batch, 3)] x: Converted<'_, f32>,
    #[shape(..batch)] mut at: Out<'_, i32>,
    #[shape(..batch, 2)] mut range: Out<'_, f32>,
) {
    let x: Vec<f32> = x.iter().copied().collect();
    for ((x, at), range) in x.chunks(3).zip(at.iter_mut()).zip(range.as_mut_slice().chunks_mut(2)) {
        let mut order = [0, 1, 2];
        order.sort_by(|&i, &j| x[i].total_cmp(&x[j]));
        (*at, range[0], range[1]) = (order[2] as i32, x[order[0]], x[order[2]]);
    }
}

/// Adds `x` to `total`, and writes what that was before.
#[dlbridge::export]
fn tally_into(
    #[shape(n)] mut total: Out<'_, f32>,
    #[shape(n)] x: In<'_, f32>,
    #[shape(n)] mut before: Out<'_, f32>,
) {
    before.as_mut_slice().copy_from_slice(total.as_slice());
    total.iter_mut().zip(&x).for_each(|(total, x)| *total += x);
}

/// Writes what the global function `to` returns for `x`, which it can keep, and for `value`.
/// Without one it panics.
#[dlbridge::export]
fn relay_into(
    x: In<'_, f32>,
    #[shape()] mut out: Out<'_, f64>,
    to: &str,
    #[default(None)] value: Option<Value>,
) -> Result<()> {
    out.fill(get_global_func(to).expect("no such function").call((x.tensor().share()?, value))?);
    Ok(())
}

#[dlbridge::export(T in [f32, f64])]
fn narrow_into<T: Element>(#[shape(n)] _x: In<'_, f64>, #[shape(n)] _out: Out<'_, T>) {}

#[dlbridge::export]
fn resize_into(#[shape(n)] _x: In<'_, f32>, #[shape(k)] _out: Out<'_, f32>) {}

#[dlbridge::export]
fn swapped_into(#[shape(_)] _out: Out<'_, f32>, #[shape(n)] _x: In<'_, f32>) {}
