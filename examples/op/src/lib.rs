//! RMSNorm over the last axis, forward and backward, each fused into one pass over the rows.
#![forbid(unsafe_code)]

use dlbridge::prelude::*;

// An op's tensors are always in C order, so they can be slices.
type Input<'a, const N: usize = ANY_RANK> = TensorView<'a, f32, N, COrder>;
type Output<'a, const N: usize = ANY_RANK> = TensorMut<'a, f32, N, COrder>;

/// Writes `x / sqrt(mean(x²) + eps) * weight` into `y`.
#[dlbridge::export]
fn rms_norm(
    x: Input<'_>,
    weight: Input<'_, 1>,
    mut y: Output<'_>,
    #[default(1e-6)] eps: f32,
) -> Result<()> {
    let width = row_width(&x, &weight)?;
    check_shape("y", y.shape(), x.shape())?;
    for (x, y) in x.as_slice().chunks(width).zip(y.as_mut_slice().chunks_mut(width)) {
        let scale = inverse_rms(x, eps);
        for ((y, x), weight) in y.iter_mut().zip(x).zip(weight.as_slice()) {
            *y = x * scale * weight;
        }
    }
    Ok(())
}

/// Writes the gradients of `x` and `weight`, given `dy`, that of the result.
#[dlbridge::export]
fn rms_norm_backward(
    x: Input<'_>,
    weight: Input<'_, 1>,
    dy: Input<'_>,
    mut dx: Output<'_>,
    mut dweight: Output<'_, 1>,
    #[default(1e-6)] eps: f32,
) -> Result<()> {
    let width = row_width(&x, &weight)?;
    check_shape("dy", dy.shape(), x.shape())?;
    check_shape("dx", dx.shape(), x.shape())?;
    check_shape("dweight", dweight.shape(), weight.shape())?;
    let (weight, dweight) = (weight.as_slice(), dweight.as_mut_slice());
    dweight.fill(0.0); // outputs arrive uninitialised
    let rows = x.as_slice().chunks(width).zip(dy.as_slice().chunks(width));
    for ((x, dy), dx) in rows.zip(dx.as_mut_slice().chunks_mut(width)) {
        let scale = inverse_rms(x, eps);
        let along_x = mean((0..width).map(|i| dy[i] * weight[i] * x[i])) * scale * scale;
        for i in 0..width {
            dx[i] = (dy[i] * weight[i] - x[i] * along_x) * scale;
            dweight[i] += dy[i] * x[i] * scale;
        }
    }
    Ok(())
}

fn inverse_rms(row: &[f32], eps: f32) -> f32 {
    (mean(row.iter().map(|x| x * x)) + eps).sqrt().recip()
}

/// Sums in `f64`, so that a long row loses no precision.
fn mean(terms: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = terms.len() as f64;
    (terms.map(f64::from).sum::<f64>() / count) as f32
}

fn row_width(x: &Input<'_>, weight: &Input<'_, 1>) -> Result<usize> {
    match x.shape().last() {
        Some(&width @ 1..) => check_shape("weight", weight.shape(), &[width]).map(|()| width),
        _ => Err(Error::value_error("x must have a last axis that is not empty")),
    }
}

fn check_shape(name: &str, shape: &[usize], wanted: &[usize]) -> Result<()> {
    if shape == wanted {
        return Ok(());
    }
    Err(Error::value_error(format!("{name} must have the shape {wanted:?}, got {shape:?}")))
}

#[pyo3::pymodule(gil_used = false)]
mod dlbridge_op {
    #[pymodule_export]
    use super::{rms_norm, rms_norm_backward};
}
