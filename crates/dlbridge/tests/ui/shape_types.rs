use dlbridge::prelude::*;

type Vector<'a, T> = TensorView<'a, T, 1>;

#[dlbridge::export(T in [f32, f64])]
fn wrong_rank<T: Element>(#[shape(m, n)] _x: Vector<'_, T>) {}

#[dlbridge::export]
fn too_few_axes(#[shape(..s, m, n)] _x: Option<Vector<'_, f32>>) {}

#[dlbridge::export]
fn not_a_tensor(#[shape(n)] _x: Vec<f32>) {}

#[dlbridge::export(T in [f32, f64])]
fn nothing_chooses<T: Element>(_x: Tensor, _numbers: Vec<T>) {}

fn main() {}
