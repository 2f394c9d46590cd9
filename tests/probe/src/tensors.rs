//! Tensors in exported functions.

use dlbridge::prelude::*;

crate::members! {
    sum_f32, double_into, lend, axpy, address_of, arange_like,
}

/// Sums a read-only float32 tensor of any rank and strides.
#[dlbridge::export]
fn sum_f32(x: TensorView<'_, f32>) -> f64 {
    x.iter().fold(0.0, |sum, &element| sum + f64::from(element))
}

fn check_same_shape(a: &[usize], b: &[usize]) -> Result<()> {
    if a == b {
        Ok(())
    } else {
        Err(Error::value_error(format!("the shapes {a:?} and {b:?} differ")))
    }
}

/// Writes `2 * x` into `out`.
#[dlbridge::export]
fn double_into(x: TensorView<'_, f32>, mut out: TensorMut<'_, f32>) -> Result<()> {
    check_same_shape(x.shape(), out.shape())?;
    out.iter_mut().zip(&x).for_each(|(out, x)| *out = 2.0 * x);
    Ok(())
}

/// Calls `f` with a new, writable native float32 tensor `[0, 1, 2, 3]`, then drops it.
#[dlbridge::export]
fn lend(f: Function) -> Result<Value> {
    f.call((&Tensor::from_slice(&[0f32, 1.0, 2.0, 3.0], [4])?,))
}

/// Writes `a * x + y` into `y`.
#[dlbridge::export]
fn axpy(a: f32, x: TensorView<'_, f32, 1>, mut y: TensorMut<'_, f32, 1>) -> Result<()> {
    check_same_shape(x.shape(), y.shape())?;
    (0..x.len()).for_each(|i| y[i] += a * x[i]);
    Ok(())
}

/// The address of the first element, as Rust sees it.
#[dlbridge::export]
fn address_of(x: &TensorRef) -> usize {
    x.data_ptr().addr()
}

/// A new float32 tensor `[0, 1, …]` with the shape of `x`, and the address that it has in Rust.
#[dlbridge::export]
fn arange_like(x: &TensorRef) -> Result<(Tensor, usize)> {
    let tensor = Tensor::zeros::<f32>(x.shape())?;
    tensor
        .view_mut::<f32, ANY_RANK>()?
        .iter_mut()
        .enumerate()
        .for_each(|(i, element)| *element = i as f32);
    let address = tensor.data_ptr().addr();
    Ok((tensor, address))
}
