use dlbridge::prelude::*;

#[dlbridge::export]
fn unlisted<T: Element, const N: usize>(_x: TensorView<'_, T, N>) {}

#[dlbridge::export(T in [f32], T in [f64], U in [f32])]
fn surplus_lists<T: Element>(_x: TensorView<'_, T>) {}

#[dlbridge::export(T in [])]
fn empty_list<T: Element>(_x: TensorView<'_, T>) {}

#[dlbridge::export]
fn bad_shapes(
    #[shape(m + 1)] _a: Tensor,
    #[shape(d, ..s)] _b: Tensor,
    #[shape] _c: Tensor,
    #[shape(n)] #[shape(n)] _d: Tensor,
    #[shape(..n)] _e: Tensor,
) {
}

fn main() {}
