use dlbridge::prelude::*;

#[dlbridge::export]
fn keeps_a_view(_x: TensorView<'static, f32>) {}

fn writes_through_a_shared_view(x: TensorView<'_, f32, 1>) {
    x[0] = 1.0;
}

fn outlives_its_tensor() -> Result<()> {
    let tensor = Tensor::zeros::<f32>([1])?;
    let _view = tensor.view::<f32, 1>()?;
    drop(tensor);
    Ok(())
}

fn main() {}
