//! Functions that are generic over dtypes, or that name their axes.

use dlbridge::Converted;
use dlbridge::element::{Bool, Complex, Float, Numeric};
use dlbridge::prelude::*;

crate::members!(
    cdist,
    cdist_into,
    gather,
    dtype_of_views,
    dtype_of_converted,
    magnitudes_into,
    count_points,
    same_batch,
    argsort,
    sum_offsets,
    is_positive,
    flags_of,
    Scaler,
);

/// Distances between the rows of `a` and the rows of `b`.
#[dlbridge::export(T in [f32, f64])]
fn cdist<T: Element + Float>(
    #[shape(m, d)] a: TensorView<'_, T, 2>,
    #[shape(n, d)] b: TensorView<'_, T, 2>,
) -> Result<Tensor> {
    let out = Tensor::zeros::<T>([a.shape()[0], b.shape()[0]])?;
    cdist_into(a, b, out.view_mut()?);
    Ok(out)
}

/// Writes the distances between the rows of `a` and the rows of `b` into `out`.
#[dlbridge::export(T in [f32, f64])]
fn cdist_into<T: Element + Float>(
    #[shape(m, d)] a: TensorView<'_, T, 2>,
    #[shape(n, d)] b: TensorView<'_, T, 2>,
    #[shape(m, n)] mut out: TensorMut<'_, T, 2>,
) {
    let [m, d, n] = [a.shape()[0], a.shape()[1], b.shape()[0]];
    for i in 0..m {
        for j in 0..n {
            let squares = (0..d).map(|k| (a[[i, k]] - b[[j, k]]).powi(2));
            out[[i, j]] = squares.fold(T::zero(), |sum, square| sum + square).sqrt();
        }
    }
}

/// `x[at]`, with `fill` where an index is out of range. The lists are not in the generics' order.
#[dlbridge::export(I in [i32, usize], T in [u8, f64])]
fn gather<T: Element, I: Element + TryInto<usize>>(
    at: TensorView<'_, I, 1>,
    x: TensorView<'_, T, 1>,
    #[default(T::default())] fill: T,
) -> Result<Tensor> {
    let pick = |&at: &I| at.try_into().ok().and_then(|at| x.get([at])).map_or(fill, |it| *it);
    Tensor::from_vec(at.iter().map(pick).collect(), at.shape())
}

/// The chosen dtype, and a tensor that shows the class of the results.
#[dlbridge::export(T in [i16, f32, f64])]
fn dtype_of_views<T: Element>(
    #[default(None)] _first: Option<TensorView<'_, u8>>,
    #[default(None)] _maybe: Option<TensorView<'_, T>>,
    #[default(Vec::new())] _list: Vec<TensorView<'_, T, 1>>,
    #[rest] _rest: Vec<TensorMut<'_, T>>,
    #[default(None)] _pair: Option<[TensorView<'_, T>; 2]>,
) -> Result<Tensor> {
    Tensor::zeros::<T>([1])
}

/// Copies of `a` and `b` in the chosen dtype.
#[dlbridge::export(T in [f32, f64])]
fn dtype_of_converted<T: Numeric>(
    a: Converted<'_, T>,
    b: Converted<'_, T>,
    #[default(None)] _like: Option<TensorView<'_, T>>,
) -> Result<(Tensor, Tensor)> {
    Ok((a.tensor().copy()?, b.tensor().copy()?))
}

/// The elements of `z` are not `T` itself. It returns the largest magnitude.
#[dlbridge::export(T in [f32, f64])]
fn magnitudes_into<T: Element + Float>(
    #[shape(n)] z: TensorView<'_, Complex<T>, 1>,
    #[shape(n)] mut out: TensorMut<'_, T, 1>,
) -> T
where
    Complex<T>: Element,
{
    (0..z.len()).for_each(|i| out[i] = z[i].norm());
    out.iter().fold(T::zero(), |most, &it| most.max(it))
}

/// Has a shape on each type of tensor parameter.
#[dlbridge::export]
fn count_points(
    #[shape(n, 3)] points: Tensor,
    #[shape(n, _)] _colours: &TensorRef,
    #[shape(n)]
    #[default(None)]
    _weights: Option<Converted<'_, f32>>,
    #[shape(k, k)]
    #[rest]
    _squares: Vec<TensorView<'_, f64>>,
    #[shape()]
    #[default(None)]
    _scalar: Option<Tensor>,
) -> usize {
    points.shape()[0]
}

#[dlbridge::export]
fn same_batch(
    #[shape(..s, d)] _x: &TensorRef,
    #[shape(..s, 2)] _y: &TensorRef,
    #[shape(..s)] _mask: &TensorRef,
    #[shape(.., d)] _other: &TensorRef,
) {
}

#[dlbridge::export]
fn argsort(x: TensorView<'_, f64, 1>) -> Result<Tensor> {
    let mut order: Vec<usize> = (0..x.len()).collect();
    order.sort_by(|&i, &j| x[i].total_cmp(&x[j]));
    Tensor::from_vec(order, x.shape())
}

#[dlbridge::export]
fn sum_offsets(offsets: TensorView<'_, isize>, counts: Converted<'_, usize>) -> (isize, usize) {
    (offsets.iter().sum(), counts.iter().sum())
}

/// The same mask, made in each way.
#[dlbridge::export]
fn is_positive(x: TensorView<'_, f64, 2>) -> Result<Vec<Tensor>> {
    let mask: Vec<bool> = x.iter().map(|&x| x > 0.0).collect();
    Ok(vec![
        zip(&x)?.map(|&x| x > 0.0)?,
        Tensor::from_fn([x.shape()[0], x.shape()[1]], |at| x[at] > 0.0)?,
        Tensor::from_slice(&mask, x.shape())?,
        Tensor::from_vec(mask, x.shape())?,
    ])
}

#[dlbridge::export]
fn flags_of(mask: TensorView<'_, Bool>, last: Bool) -> Vec<Bool> {
    mask.iter().copied().chain([last]).collect()
}

struct Scaler(f64);

/// Multiplies by a factor.
#[dlbridge::class]
impl Scaler {
    #[new]
    #[export(T in [f32, f64])]
    pub fn new<T: Element + Into<f64>>(#[shape(1)] factor: TensorView<'_, T, 1>) -> Self {
        Self(factor[0].into())
    }

    /// Writes the scaled `x` into `out`.
    #[export(T in [f32, f64])]
    pub fn scale_into<'v, T: Element + Float>(
        &self,
        #[shape(..s)] x: TensorView<'v, T>,
        #[shape(..s)] mut out: TensorMut<'v, T>,
    ) -> Result<()> {
        let factor = T::from(self.0).unwrap_or(T::nan());
        zip((&mut out, &x))?.for_each(|(out, &x)| *out = factor * x);
        Ok(())
    }
}
