use dlbridge::prelude::*;

fn a_slice_outlives_its_loan(tensor: &Tensor) -> Result<&[f32]> {
    let view = TensorView::<f32, 1, COrder>::new(tensor)?;
    Ok(view.as_slice())
}

fn a_description_outlives_its_owner(tensor: &Tensor) -> Result<&'static TensorRef> {
    let view = TensorView::<'static, f32>::from_tensor(tensor)?;
    Ok(view.tensor())
}

fn two_mutable_iterators(mut x: TensorMut<'_, f32>) {
    x.iter_mut().zip(x.iter_mut()).for_each(drop);
}

fn a_reader_of_what_is_written(mut x: TensorMut<'_, f32, 1>) {
    let first = &x[0];
    x.fill(1.0);
    let _ = *first;
}

fn the_shared_view_is_taken_from_a_mutable_one<'a>(mut x: TensorMut<'a, f32>, y: TensorView<'a, f32>) {
    let _ = std::mem::replace(&mut *x, y);
}

fn an_argument_outlives_its_call() -> Function {
    let kept = std::sync::Mutex::new(None);
    Function::variadic(move |args| Value::new(kept.lock().unwrap().replace(&args[0]).is_none()))
}

fn main() {}
