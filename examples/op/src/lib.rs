//! RMSNorm over the last axis, forward and backward, each fused into one pass over the rows.
#![forbid(unsafe_code)]

use dlbridge::element::Float;
use dlbridge::prelude::*;

// An op's tensors are always in C order, so they can be slices.
type Input<'a, T> = TensorView<'a, T, ANY_RANK, COrder>;
type Output<'a, T> = TensorMut<'a, T, ANY_RANK, COrder>;

/// Writes `x / sqrt(mean(x²) + eps) * weight` into `y`.
#[dlbridge::export(T in [f32, f64])]
fn rms_norm<T: Element + Float>(
    #[shape(..s, d)] x: Input<'_, T>,
    #[shape(d)] weight: Input<'_, T>,
    #[shape(..s, d)] mut y: Output<'_, T>,
    #[default(1e-6)] eps: T,
) {
    let weight = weight.as_slice();
    for (x, mut y) in x.rows().zip(y.rows_mut()) {
        let (x, y) = (x.as_slice(), y.as_mut_slice());
        let scale = inverse_rms(x, eps);
        for ((y, &x), &weight) in y.iter_mut().zip(x).zip(weight) {
            *y = x * scale * weight;
        }
    }
}

/// Writes the gradients of `x` and `weight`, given `dy`, that of the result.
#[dlbridge::export(T in [f32, f64])]
fn rms_norm_backward<T: Element + Float>(
    #[shape(..s, d)] x: Input<'_, T>,
    #[shape(d)] weight: Input<'_, T>,
    #[shape(..s, d)] dy: Input<'_, T>,
    #[shape(..s, d)] mut dx: Output<'_, T>,
    #[shape(d)] mut dweight: Output<'_, T>,
    #[default(1e-6)] eps: T,
) {
    let (weight, dweight) = (weight.as_slice(), dweight.as_mut_slice());
    dweight.fill(T::zero()); // only an op's outputs are sure to start as zeros
    for ((x, dy), mut dx) in x.rows().zip(dy.rows()).zip(dx.rows_mut()) {
        let (x, dy, dx) = (x.as_slice(), dy.as_slice(), dx.as_mut_slice());
        let scale = inverse_rms(x, eps);
        for i in 0..x.len() {
            dx[i] = dy[i] * weight[i];
            dweight[i] = dweight[i] + dy[i] * x[i] * scale;
        }
        let along_x = mean_product(dx, x) * scale * scale;
        for (dx, &x) in dx.iter_mut().zip(x) {
            *dx = (*dx - x * along_x) * scale;
        }
    }
}

fn inverse_rms<T: Float>(row: &[T], eps: T) -> T {
    (mean_product(row, row) + eps).sqrt().recip()
}

/// The mean of `a * b`. It sums in `f64`, so that a long row loses no precision, and keeps several
/// sums, since the compiler may not reorder a single one to use vector instructions.
fn mean_product<T: Float>(a: &[T], b: &[T]) -> T {
    const LANES: usize = 16;
    let mut sums = [0.0; LANES];
    let mut add = |a: &[T], b: &[T]| {
        for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
            *sum += (a * b).to_f64().unwrap_or(f64::NAN);
        }
    };
    let (a_chunks, b_chunks) = (a.chunks_exact(LANES), b.chunks_exact(LANES));
    add(a_chunks.remainder(), b_chunks.remainder());
    a_chunks.zip(b_chunks).for_each(|(a, b)| add(a, b));
    T::from(sums.iter().sum::<f64>() / a.len() as f64).unwrap_or(T::nan())
}

#[pyo3::pymodule(gil_used = false)]
mod dlbridge_op {
    #[pymodule_export]
    use super::{rms_norm, rms_norm_backward};
}
