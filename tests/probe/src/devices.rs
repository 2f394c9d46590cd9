//! Results on a GPU, and the GPU that is current.

use dlbridge::DataType;
use dlbridge::prelude::*;

crate::members!(
    new_empty,
    new_empty_elsewhere,
    new_empty_layout,
    Workspace,
    captured_into,
    look_when_polled
);

#[dlbridge::export]
fn new_empty(x: &TensorRef, dtype: DataType, shape: Vec<usize>) -> Result<Tensor> {
    x.new_empty(dtype, shape)
}

/// Allocates on another thread, and beside a tensor that merely has the memory of `x`.
#[dlbridge::export]
fn new_empty_elsewhere(x: Tensor) -> Result<Tensor> {
    let alias = x.to_read_only()?;
    let thread = std::thread::spawn(move || alias.new_empty(alias.dtype(), alias.shape()));
    thread.join().expect("the thread does not panic")
}

/// What a launch sees of two new tensors like `x`: the address, the stream, and whether it may write.
#[dlbridge::export]
fn new_empty_layout(x: &TensorRef, dtype: DataType) -> Result<Vec<(usize, usize, bool)>> {
    let both = [x.new_empty(dtype, x.shape())?, x.new_empty(dtype, x.shape())?];
    let layout =
        |it: &Tensor| (it.data_ptr().addr(), it.stream().as_raw().addr(), !it.is_read_only());
    Ok(both.iter().map(layout).collect())
}

/// Gives the global function `launcher` the addresses, the length, the device and the stream.
#[dlbridge::export(capturable)]
fn captured_into(x: &TensorRef, out: &TensorRef, launcher: &str) -> Result<()> {
    let launch = dlbridge::get_global_func(launcher).expect("the test has registered it");
    let [from, to] = [x, out].map(|it| it.data_ptr().addr());
    launch.call((from, to, x.len(), x.device().index(), out.stream().as_raw().addr()))
}

/// What `look` returns, when a poll of this function calls it.
#[dlbridge::export]
async fn look_when_polled(_x: Tensor, look: Function) -> Result<i64> {
    look.call(())
}

struct Workspace;

#[dlbridge::class]
impl Workspace {
    #[new]
    pub fn new() -> Self {
        Self
    }

    /// Has `fill` write a new tensor like `x`, and returns that.
    pub fn filled(&self, x: &TensorRef, fill: Function) -> Result<Tensor> {
        let out = x.new_empty(x.dtype(), x.shape())?;
        fill.call::<()>((out.data_ptr().addr(), out.stream().as_raw().addr()))?;
        Ok(out)
    }
}
