//! The loops that `benches/kernels.py` times. `NAME_ndarray` is `NAME`, written with ndarray.

use dlbridge::Converted;
use dlbridge::element::{Complex, bf16, f16};
use dlbridge::prelude::*;
use ndarray::Zip;

type In<'a, const N: usize = 2> = TensorView<'a, f32, N>;
type Out<'a, const N: usize = 2> = TensorMut<'a, f32, N>;

#[pyo3::pymodule]
mod pb_kernels {
    #[pymodule_export]
    use super::{
        concat, copy, dot, dot_ndarray, fill, full, index_1d, index_1d_ndarray, index_2d,
        index_2d_ndarray, iter_fold, iter_fold_ndarray, iter_for, iter_for_ndarray, iter_zip,
        iter_zip_ndarray, map, map_ndarray, sine, sine_parallel, to_bfloat16, to_complex64,
        to_float16, to_float32, to_float64, to_int32, to_int64, to_uint8, to_vec, zeros, zip_1,
        zip_1_ndarray, zip_2, zip_2_ndarray, zip_3, zip_3_ndarray, zip_6, zip_6_ndarray,
    };
}

#[dlbridge::export]
fn zip_1(mut y: Out<'_>) -> Result<()> {
    zip(&mut y)?.for_each(|y| *y += 1.0);
    Ok(())
}

#[dlbridge::export]
fn zip_1_ndarray(mut y: Out<'_>) {
    Zip::from(y.as_ndarray_mut()).for_each(|y| *y += 1.0);
}

#[dlbridge::export]
fn zip_2(mut y: Out<'_>, x: In<'_>, #[default(2.0)] a: f32) -> Result<()> {
    zip((&mut y, &x))?.for_each(|(y, x)| *y += a * x);
    Ok(())
}

#[dlbridge::export]
fn zip_2_ndarray(mut y: Out<'_>, x: In<'_>, #[default(2.0)] a: f32) {
    Zip::from(y.as_ndarray_mut()).and(x.as_ndarray()).for_each(|y, x| *y += a * x);
}

#[dlbridge::export]
fn zip_3(mut y: Out<'_>, a: In<'_>, b: In<'_>) -> Result<()> {
    zip((&mut y, &a, &b))?.for_each(|(y, a, b)| *y = a * b);
    Ok(())
}

#[dlbridge::export]
fn zip_3_ndarray(mut y: Out<'_>, a: In<'_>, b: In<'_>) {
    let views = Zip::from(y.as_ndarray_mut()).and(a.as_ndarray()).and(b.as_ndarray());
    views.for_each(|y, a, b| *y = a * b);
}

#[dlbridge::export]
fn zip_6(mut y: Out<'_>, a: In<'_>, b: In<'_>, c: In<'_>, d: In<'_>, e: In<'_>) -> Result<()> {
    zip((&mut y, &a, &b, &c, &d, &e))?.for_each(|(y, a, b, c, d, e)| *y = a * b + c * d + e);
    Ok(())
}

#[dlbridge::export]
fn zip_6_ndarray(mut y: Out<'_>, a: In<'_>, b: In<'_>, c: In<'_>, d: In<'_>, e: In<'_>) {
    let views = Zip::from(y.as_ndarray_mut()).and(a.as_ndarray()).and(b.as_ndarray());
    let views = views.and(c.as_ndarray()).and(d.as_ndarray()).and(e.as_ndarray());
    views.for_each(|y, a, b, c, d, e| *y = a * b + c * d + e);
}

#[dlbridge::export]
fn map(a: In<'_>, b: In<'_>) -> Result<Tensor> {
    zip((&a, &b))?.map(|(a, b)| a + b)
}

#[dlbridge::export]
fn map_ndarray(a: In<'_>, b: In<'_>) -> Result<Tensor> {
    Zip::from(a.as_ndarray()).and(b.as_ndarray()).map_collect(|a, b| a + b).try_into()
}

#[dlbridge::export]
fn dot(a: In<'_>, b: In<'_>) -> Result<f64> {
    Ok(zip((&a, &b))?.sum(|(a, b)| f64::from(a * b)))
}

#[dlbridge::export]
fn dot_ndarray(a: In<'_>, b: In<'_>) -> f64 {
    Zip::from(a.as_ndarray()).and(b.as_ndarray()).fold(0.0, |sum, a, b| sum + f64::from(a * b))
}

#[dlbridge::export]
fn sine(x: In<'_>) -> Result<Tensor> {
    zip(&x)?.map(|x| x.sin())
}

#[dlbridge::export]
fn sine_parallel(x: In<'_>) -> Result<Tensor> {
    zip(&x)?.par_map(|x| x.sin())
}

#[dlbridge::export]
fn index_2d(mut y: Out<'_>, x: In<'_>) {
    for i in 0..y.shape()[0] {
        for j in 0..y.shape()[1] {
            y[[i, j]] += 2.0 * x[[i, j]];
        }
    }
}

#[dlbridge::export]
fn index_2d_ndarray(mut y: Out<'_>, x: In<'_>) {
    let (mut y, x) = (y.as_ndarray_mut(), x.as_ndarray());
    for i in 0..y.shape()[0] {
        for j in 0..y.shape()[1] {
            y[[i, j]] += 2.0 * x[[i, j]];
        }
    }
}

#[dlbridge::export]
fn index_1d(mut y: Out<'_, 1>, x: In<'_, 1>) {
    for i in 0..y.len() {
        y[i] += 2.0 * x[i];
    }
}

#[dlbridge::export]
fn index_1d_ndarray(mut y: Out<'_, 1>, x: In<'_, 1>) {
    let (mut y, x) = (y.as_ndarray_mut(), x.as_ndarray());
    for i in 0..y.len() {
        y[i] += 2.0 * x[i];
    }
}

#[dlbridge::export]
fn iter_fold(x: In<'_>) -> u32 {
    x.iter().map(|&x| u32::from(x > 50.0)).sum()
}

#[dlbridge::export]
fn iter_fold_ndarray(x: In<'_>) -> u32 {
    x.as_ndarray().iter().map(|&x| u32::from(x > 50.0)).sum()
}

#[dlbridge::export]
fn iter_for(mut y: Out<'_>) {
    for y in y.iter_mut() {
        *y += 1.0;
    }
}

#[dlbridge::export]
fn iter_for_ndarray(mut y: Out<'_>) {
    for y in y.as_ndarray_mut().iter_mut() {
        *y += 1.0;
    }
}

#[dlbridge::export]
fn iter_zip(mut y: Out<'_>, x: In<'_>) {
    y.iter_mut().zip(&x).for_each(|(y, x)| *y += 2.0 * x);
}

#[dlbridge::export]
fn iter_zip_ndarray(mut y: Out<'_>, x: In<'_>) {
    y.as_ndarray_mut().iter_mut().zip(&x.as_ndarray()).for_each(|(y, x)| *y += 2.0 * x);
}

#[dlbridge::export]
fn copy(x: &TensorRef) -> Result<Tensor> {
    x.copy()
}

#[dlbridge::export]
fn fill(mut y: Out<'_>, #[default(1.5)] value: f32) {
    y.fill(value);
}

#[dlbridge::export]
fn to_vec(x: In<'_>) -> Result<Tensor> {
    Tensor::from_vec(x.to_vec()?, x.shape())
}

#[dlbridge::export]
fn zeros(x: In<'_>) -> Result<Tensor> {
    Tensor::zeros::<f32>(x.shape())
}

#[dlbridge::export]
fn full(x: In<'_>) -> Result<Tensor> {
    Tensor::full(x.shape(), 1.5f32)
}

#[dlbridge::export]
fn concat(a: &TensorRef, b: &TensorRef) -> Result<Tensor> {
    Tensor::concat([a, b], 1)
}

#[dlbridge::export]
fn to_uint8(x: Converted<'_, u8>) -> Result<Tensor> {
    x.tensor().share()
}

#[dlbridge::export]
fn to_int32(x: Converted<'_, i32>) -> Result<Tensor> {
    x.tensor().share()
}

#[dlbridge::export]
fn to_int64(x: Converted<'_, i64>) -> Result<Tensor> {
    x.tensor().share()
}

#[dlbridge::export]
fn to_float16(x: Converted<'_, f16>) -> Result<Tensor> {
    x.tensor().share()
}

#[dlbridge::export]
fn to_bfloat16(x: Converted<'_, bf16>) -> Result<Tensor> {
    x.tensor().share()
}

#[dlbridge::export]
fn to_float32(x: Converted<'_, f32>) -> Result<Tensor> {
    x.tensor().share()
}

#[dlbridge::export]
fn to_float64(x: Converted<'_, f64>) -> Result<Tensor> {
    x.tensor().share()
}

#[dlbridge::export]
fn to_complex64(x: Converted<'_, Complex<f32>>) -> Result<Tensor> {
    x.tensor().share()
}
