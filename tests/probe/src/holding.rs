//! Rust that uses a tensor's memory after Python has had a chance to take it away.

use dlbridge::ANY_RANK;
use dlbridge::prelude::*;

crate::members!(
    read_around,
    read_around_nested,
    read_around_thread,
    read_around_global,
    read_around_drop,
    read_before_int,
    read_before_items,
    read_before_iterables,
    hold_after,
    write_around,
    write_between,
    Held,
);

/// Calls `f()`, and then reads `x`.
#[dlbridge::export]
fn read_around(x: TensorView<'_, f32>, f: Function) -> Result<Vec<f32>> {
    f.call::<()>(())?;
    x.to_vec()
}

/// Like `read_around`, for the last of many.
#[dlbridge::export(hold_gil)]
fn read_around_nested(all: Vec<TensorView<'_, f32>>, f: Function) -> Result<Vec<f32>> {
    f.call::<()>(())?;
    all.last().map_or(Ok(Vec::new()), |x| x.to_vec())
}

/// Like `read_around`, but `f` runs on a native thread.
#[dlbridge::export]
fn read_around_thread(x: &TensorRef, f: Function) -> Result<Vec<f32>> {
    std::thread::spawn(move || f.call::<()>(())).join().expect("a call does not panic")?;
    x.view::<f32, ANY_RANK>()?.to_vec()
}

/// Like `read_around`, for the global function `name`.
#[dlbridge::export]
fn read_around_global(x: TensorView<'_, f32>, name: &str) -> Result<Vec<f32>> {
    read_around(
        x,
        dlbridge::get_global_func(name).ok_or_else(|| Error::value_error("no such function"))?,
    )
}

/// Drops the last item of `list` with the GIL held, and then reads `x`.
#[dlbridge::export(hold_gil)]
fn read_around_drop(x: TensorView<'_, f32>, list: dlbridge::List) -> Result<Vec<f32>> {
    list.pop();
    x.to_vec()
}

/// Reads `x` after converting a second argument.
#[dlbridge::export]
fn read_before_int(x: TensorView<'_, f32>, _later: i64) -> Result<Vec<f32>> {
    x.to_vec()
}

/// Like `read_before_int`, for an array that comes after another argument too.
#[dlbridge::export]
fn read_before_items(
    _first: TensorView<'_, f32>,
    _between: Vec<i64>,
    x: TensorView<'_, f32>,
    _later: Vec<i64>,
) -> Result<Vec<f32>> {
    x.to_vec()
}

/// Like `read_before_int`, for arguments whose `__iter__` runs while they are converted.
#[dlbridge::export]
fn read_before_iterables(
    x: TensorView<'_, f32>,
    _items: Option<dlbridge::Items<i64>>,
    _stream: Option<dlbridge::AsyncItems<i64>>,
) -> Result<Vec<f32>> {
    x.to_vec()
}

/// Calls `f()`, and then keeps the tensor that `x` views.
#[dlbridge::export]
fn hold_after(x: TensorView<'_, f32>, f: Function) -> Result<Held> {
    f.call::<()>(())?;
    x.tensor().share().map(Held)
}

/// Calls `f()`, fills `x` with `value`, and reads it.
#[dlbridge::export]
fn write_around(mut x: TensorMut<'_, f32>, f: Function, value: f32) -> Result<Vec<f32>> {
    f.call::<()>(())?;
    x.fill(value);
    x.to_vec()
}

/// Calls `during()` with a mutable view of `x`, writes `value`, ends the view, and calls `after()`.
#[dlbridge::export]
fn write_between(x: &TensorRef, during: Function, value: f32, after: Function) -> Result<()> {
    write_around(x.view_mut()?, during, value)?;
    after.call(())
}

/// Keeps a tensor between calls.
pub struct Held(Tensor);

#[dlbridge::class]
impl Held {
    #[new]
    pub fn new(x: Tensor) -> Self {
        Self(x)
    }

    pub fn read(&self) -> Result<Vec<f32>> {
        self.0.view::<f32, ANY_RANK>()?.to_vec()
    }

    pub fn fill(&self, value: f32) -> Result<()> {
        self.0.view_mut::<f32, ANY_RANK>().map(|mut view| view.fill(value))
    }
}
