//! Tensors in exported functions.

use dlbridge::element::{Bool, Complex, F4E2M1FnX2, F8E4M3Fn, bf16, f16};
use dlbridge::place::Cuda;
use dlbridge::prelude::*;
use dlbridge::{Converted, Stream, match_dtype};
use ndarray::Array2;

crate::members! {
    sum_f32, double_into, lend, axpy, address_of, arange_like, layout_of, elements_f32, byte_at,
    c_order_f32, f_order_f32, fill_f32, fill_both, fill_bytes, bytes_of, real_sum, complex_sum,
    count_true, raw_fp8, raw_fp4, converted_f32, converted_u8_vector, converted_i64,
    converted_complex, converted_into_shape, call_on_copy, shapes_in, zeros_of, copy_of,
    read_only_alias, in_kind_of, optional_tensor, while_reading, while_writing, keep_view,
    drop_tensor_on_thread, fetch_tensors, ndarray_product, square_in_parallel, streams_of,
    stream_on, cuda_view, stream_around, panic_holding,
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

/// The dtype, shape, strides, size in bytes, byte offset and read-only flag of a borrowed tensor.
#[dlbridge::export]
fn layout_of(x: &TensorRef) -> (String, Vec<usize>, Vec<isize>, usize, u64, bool) {
    let (shape, strides) = (x.shape().to_vec(), x.strides().to_vec());
    (x.dtype().to_string(), shape, strides, x.nbytes(), x.byte_offset(), x.is_read_only())
}

#[dlbridge::export]
fn elements_f32(x: TensorView<'_, f32>) -> Result<Vec<f32>> {
    x.to_vec()
}

/// The number of elements, and the one at `index`.
#[dlbridge::export]
fn byte_at(x: TensorView<'_, u8>, index: Vec<usize>) -> (usize, Option<u8>) {
    (x.len(), x.get(index).copied())
}

#[dlbridge::export]
fn c_order_f32(x: TensorView<'_, f32, ANY_RANK, COrder>) -> Vec<f32> {
    x.as_slice().to_vec()
}

#[dlbridge::export]
fn f_order_f32(x: TensorView<'_, f32, ANY_RANK, FOrder>) -> Vec<f32> {
    x.as_slice().to_vec()
}

#[dlbridge::export]
fn fill_f32(mut out: TensorMut<'_, f32>, value: f32) {
    out.fill(value);
}

/// Fills `a` with 1 and `b` with 2.
#[dlbridge::export]
fn fill_both(mut a: TensorMut<'_, f32>, mut b: TensorMut<'_, f32>) {
    a.fill(1.0);
    b.fill(2.0);
}

#[dlbridge::export]
fn fill_bytes(out: Tensor, value: u8) -> Result<()> {
    out.to_bytes()?.view_mut::<u8, 1>()?.fill(value);
    Ok(())
}

#[dlbridge::export]
fn bytes_of(x: Tensor) -> Result<Vec<u8>> {
    x.to_bytes()?.view::<u8, 1>()?.to_vec()
}

/// Sums a tensor of integers or floats, whose dtype is known only at run time.
#[dlbridge::export]
fn real_sum(x: &TensorRef) -> Result<f64> {
    match_dtype!(x.dtype(), T in [i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64] => {
        let parse = |element: &T| element.to_string().parse::<f64>().expect("it prints as a number");
        Ok(x.view::<T, ANY_RANK>()?.iter().map(parse).sum())
    })
}

#[dlbridge::export]
fn complex_sum(x: &TensorRef) -> Result<(f64, f64)> {
    fn parts(sum: Complex<impl Into<f64>>) -> (f64, f64) {
        (sum.re.into(), sum.im.into())
    }
    match_dtype!(x.dtype(), T in [Complex<f32>, Complex<f64>] => {
        Ok(parts(x.view::<T, ANY_RANK>()?.iter().sum::<T>()))
    })
}

#[dlbridge::export]
fn count_true(x: TensorView<'_, Bool>) -> usize {
    x.iter().filter(|element| element.get()).count()
}

#[dlbridge::export]
fn raw_fp8(x: TensorView<'_, F8E4M3Fn>) -> Vec<u8> {
    x.iter().map(|element| element.0).collect()
}

#[dlbridge::export]
fn raw_fp4(x: TensorView<'_, F4E2M1FnX2>) -> Vec<u8> {
    x.iter().map(|element| element.0).collect()
}

/// The elements after conversion, and their address.
#[dlbridge::export]
fn converted_f32(x: Converted<'_, f32>) -> (Vec<f32>, usize) {
    (x.as_slice().to_vec(), x.as_ptr().addr())
}

#[dlbridge::export]
fn converted_u8_vector(x: Converted<'_, u8, 1>) -> Vec<u8> {
    x.as_slice().to_vec()
}

#[dlbridge::export]
fn converted_i64(x: Converted<'_, i64>) -> Result<Tensor> {
    x.tensor().copy()
}

#[dlbridge::export]
fn converted_complex(x: Converted<'_, Complex<f64>>) -> Result<Tensor> {
    x.tensor().copy()
}

/// The leading elements of `x`, as many as fill `shape`.
#[dlbridge::export]
fn converted_into_shape(x: Converted<'_, f32>, shape: Vec<usize>) -> Result<Tensor> {
    let count = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
    Tensor::from_slice(&x.as_slice()[..count.min(x.len())], shape)
}

#[dlbridge::export]
fn call_on_copy(f: Function, x: &TensorRef) -> Result<()> {
    f.call((x.copy()?,))
}

/// The shapes of tensors in each kind of parameter, behind a default that is hard to parse.
#[dlbridge::export]
fn shapes_in(
    #[default("', last=(".into())] _text: String,
    #[default(Vec::new())] views: Vec<TensorView<'_, f32>>,
    #[rest] rest: Vec<Converted<'_, f32>>,
    #[default(None)] last: Option<Converted<'_, f32>>,
) -> Vec<Vec<usize>> {
    let converted = rest.iter().chain(&last).map(|x| x.shape());
    views.iter().map(|x| x.shape()).chain(converted).map(<[_]>::to_vec).collect()
}

#[dlbridge::export]
fn zeros_of(dtype: DataType, shape: Vec<usize>) -> Result<Tensor> {
    Tensor::zeros_of(dtype, shape)
}

#[dlbridge::export]
fn copy_of(x: &TensorRef) -> Result<Tensor> {
    x.copy()
}

#[dlbridge::export]
fn read_only_alias(x: Tensor) -> Result<Tensor> {
    x.to_read_only()
}

/// Returns `x`, which comes out as the kind of the first tensor.
#[dlbridge::export]
fn in_kind_of(_first: &TensorRef, x: Tensor) -> Tensor {
    x
}

#[dlbridge::export]
fn optional_tensor(x: Option<Tensor>) -> Option<Tensor> {
    x
}

/// Returns `f(x)`, called while Rust has a view of `x`.
#[dlbridge::export]
fn while_reading(x: TensorView<'_, f32>, f: Callback) -> Result<Value> {
    f.call((&x,))
}

/// Returns `f(x)`, called while Rust has a mutable view of `x`.
#[dlbridge::export]
fn while_writing(x: TensorMut<'_, f32>, f: Function) -> Result<Value> {
    f.call((&x,))
}

/// Keeps a borrowed tensor beyond the call. The result reads its elements.
#[dlbridge::export]
fn keep_view(x: TensorView<'_, f32>) -> Result<Function> {
    let kept = x.tensor().share()?;
    Ok(Function::new(move || kept.view::<f32, ANY_RANK>()?.to_vec()))
}

/// Drops `x` on another thread, and waits for that with the GIL held.
#[dlbridge::export(hold_gil)]
fn drop_tensor_on_thread(x: Tensor) {
    std::thread::spawn(move || drop(x)).join().expect("a drop does not panic");
}

/// Calls `f` for a tensor `count` times, and drops each.
#[dlbridge::export]
fn fetch_tensors(f: Function, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| f.call::<Tensor>(()).map(drop))
}

/// The transposed product, which is in Fortran order, and its address.
#[dlbridge::export]
fn ndarray_product(a: TensorView<'_, f32, 2>, b: TensorView<'_, f32, 2>) -> (Array2<f32>, usize) {
    let product = a.as_ndarray().dot(&b.as_ndarray()).reversed_axes();
    let address = product.as_ptr().addr();
    (product, address)
}

#[dlbridge::export]
fn square_in_parallel(mut x: TensorMut<'_, f32>) {
    x.as_ndarray_mut().par_mapv_inplace(|element| element * element);
}

/// For each tensor, its stream and the thread's current stream on its device.
#[dlbridge::export]
fn streams_of(#[rest] tensors: Vec<&TensorRef>) -> Vec<(usize, usize)> {
    tensors.iter().map(|x| (x.stream().as_raw().addr(), stream_on(x.device()))).collect()
}

#[dlbridge::export]
fn stream_on(device: Device) -> usize {
    Stream::current(device).as_raw().addr()
}

/// What a kernel launch needs: the address, the device's index and the stream.
#[dlbridge::export]
fn cuda_view(x: TensorView<'_, f32, ANY_RANK, Strided, Cuda>) -> (usize, i32, usize) {
    (x.as_ptr().addr(), x.tensor().device().index(), x.stream().as_raw().addr())
}

/// Calls `f()`. Returns the stream of the tensor that it returns, and the current stream after it.
#[dlbridge::export]
fn stream_around(x: &TensorRef, f: Function) -> Result<(Option<usize>, usize)> {
    let result: Option<Tensor> = f.call(())?;
    Ok((result.map(|tensor| tensor.stream().as_raw().addr()), stream_on(x.device())))
}

#[dlbridge::export]
fn panic_holding(x: &TensorRef) {
    panic!("the probe panicked, holding {x}");
}
