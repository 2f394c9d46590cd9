//! Functions for `dlbridge.op`, which take their inputs and then their outputs.

use dlbridge::element::Complex;
use dlbridge::place::Cuda;
use dlbridge::prelude::*;
use dlbridge::{Status, get_global_func, match_dtype};

crate::members! {
    scale_into, square_into, product_and_sum_into, row_sums_into, gather_into, argmax_into,
    rotate_into, copy_owned_into, describe_into, fail_into, refuse_into, launch_into, add_into,
    step_in_place,
}

type In<'a, T> = TensorView<'a, T, ANY_RANK, COrder>;
type Out<'a, T> = TensorMut<'a, T, ANY_RANK, COrder>;

fn map_into<T: dlbridge::Element>(
    x: &TensorRef,
    out: &TensorRef,
    f: impl Fn(T) -> T,
) -> Result<()> {
    let (x, mut out) = (In::<T>::new(x)?, Out::<T>::new(out)?);
    out.iter_mut().zip(&x).for_each(|(out, &x)| *out = f(x));
    Ok(())
}

/// Writes `by * x`.
#[dlbridge::export]
fn scale_into(x: &TensorRef, out: &TensorRef, #[default(2.0)] by: f64) -> Result<()> {
    match_dtype!(x.dtype(), T in [f32, f64] => map_into(x, out, |x: T| by as T * x))
}

#[dlbridge::export]
fn square_into(x: &TensorRef, out: &TensorRef) -> Result<()> {
    match_dtype!(x.dtype(), T in [f32, f64] => map_into(x, out, |x: T| x * x))
}

/// Adds `x` to whatever `out` holds.
#[dlbridge::export]
fn add_into(x: In<'_, f32>, mut out: Out<'_, f32>) {
    out.iter_mut().zip(&x).for_each(|(out, x)| *out += x);
}

/// Takes `rate * gradient` from `weight`, and writes the squares of the new weights if asked.
#[dlbridge::export]
fn step_in_place(
    mut weight: Out<'_, f32>,
    gradient: In<'_, f32>,
    #[default(None)] squares: Option<Out<'_, f32>>,
    #[default(1.0)] rate: f32,
) -> Result<()> {
    zip((&mut weight, &gradient))?.for_each(|(weight, gradient)| *weight -= rate * gradient);
    if let Some(mut squares) = squares {
        zip((&mut squares, &weight))?.for_each(|(square, weight)| *square = weight * weight);
    }
    Ok(())
}

/// Writes `i * x`.
#[dlbridge::export]
fn rotate_into(x: &TensorRef, out: &TensorRef) -> Result<()> {
    map_into(x, out, |x: Complex<f32>| x * Complex::i())
}

#[dlbridge::export]
fn product_and_sum_into(
    x: &TensorRef,
    y: &TensorRef,
    product: &TensorRef,
    sum: &TensorRef,
) -> Result<()> {
    match_dtype!(x.dtype(), T in [f32, f64] => {
        let (x, y) = (In::<T>::new(x)?, In::<T>::new(y)?);
        let (mut product, mut sum) = (Out::<T>::new(product)?, Out::<T>::new(sum)?);
        for ((product, sum), (x, y)) in product.iter_mut().zip(sum.iter_mut()).zip(x.iter().zip(&y)) {
            (*product, *sum) = (x * y, x + y);
        }
        Ok(())
    })
}

#[dlbridge::export]
fn row_sums_into(x: TensorView<'_, f32, 2, COrder>, mut out: TensorMut<'_, f32, 1>) {
    (0..out.len()).for_each(|i| out[i] = (0..x.shape()[1]).map(|j| x[[i, j]]).sum());
}

#[dlbridge::export]
fn gather_into(x: TensorView<'_, f32, 1>, at: TensorView<'_, i32, 1>, mut out: Out<'_, f32>) {
    out.iter_mut().zip(&at).for_each(|(out, &at)| *out = x[at as usize]);
}

/// Writes the index of the largest element, and that element.
#[dlbridge::export]
fn argmax_into(
    x: In<'_, f32>,
    mut at: Out<'_, i32>,
    #[default(None)] largest: Option<Out<'_, f32>>,
) {
    let best = x.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
    let (index, &value) = best.unwrap_or((0, &f32::NAN));
    at.fill(index as i32);
    largest.into_iter().for_each(|mut largest| largest.fill(value));
}

/// Copies a tensor of any dtype, through parameters that it could keep.
#[dlbridge::export]
fn copy_owned_into(x: Tensor, out: Tensor) -> Result<()> {
    map_into(&*x.to_bytes()?, &*out.to_bytes()?, |byte: u8| byte)
}

/// Writes the description of `x` and of the attribute as text, padded with spaces.
#[dlbridge::export]
fn describe_into(x: &TensorRef, mut out: Out<'_, u8>, #[default(None)] value: Option<Value>) {
    let text = format!("{} {:?}", x.dtype(), value.unwrap_or(Value::NONE));
    out.iter_mut().zip(text.bytes().chain([b' '].repeat(999))).for_each(|(out, byte)| *out = byte);
}

/// Fails with the status `code`, or without one panics.
#[dlbridge::export]
fn fail_into(_x: &TensorRef, _out: &TensorRef, #[default(0)] code: i32) -> Result<()> {
    let status = Status::from_code(code).filter(|status| *status != Status::Ok);
    let error = Error::runtime_error("the kernel\0failed").with_cause(Error::value_error("why"));
    Err(error.with_status(status.expect("the kernel panicked")))
}

/// Calls the global function `witness`, and then fails with a `TypeError` that says `message`.
#[dlbridge::export]
fn refuse_into(_x: &TensorRef, _out: &TensorRef, witness: &str, message: String) -> Result<()> {
    get_global_func(witness).ok_or_else(|| Error::value_error("no witness"))?.call::<()>(())?;
    Err(Error::type_error(message))
}

/// Gives the global function `launcher` the addresses, the length, the device and the stream.
#[dlbridge::export]
fn launch_into(
    x: TensorView<'_, f32, ANY_RANK, COrder, Cuda>,
    mut out: TensorMut<'_, f32, ANY_RANK, COrder, Cuda>,
    launcher: &str,
) -> Result<()> {
    let launcher = get_global_func(launcher).ok_or_else(|| Error::value_error("no launcher"))?;
    let (device, stream) = (out.tensor().device().index(), out.stream().as_raw().addr());
    launcher.call((x.as_ptr().addr(), out.as_mut_ptr().addr(), x.len(), device, stream))
}
