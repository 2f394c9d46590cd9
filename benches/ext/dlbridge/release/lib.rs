//! dlbridge's column with its default, which lets the GIL go.

#[path = "../rows.rs"]
mod rows;

rows::rows!();

#[dlbridge::export]
fn cb_thread(f: Callback, n: i64) -> Result<()> {
    std::thread::spawn(move || cb_ints(f, n)).join().expect("the callbacks do not panic")
}

/// What an engine does with a `py_func`: passes a tensor, and reads the one that comes back.
#[dlbridge::export]
fn run_operation(operation: Function, n: i64) -> Result<i64> {
    let input = fresh(0.)?;
    (0..n).map(|_| Ok(read(&operation.call::<Tensor>((&input,))?.view()?))).sum()
}

/// Adds `x` to `y`. It keeps the GIL up to the size at which NumPy's own loops let it go.
#[dlbridge::export(hold_gil_below = 1000)]
fn add_to_small(x: Floats<'_>, y: TensorMut<'_, f32, 1>) -> Result<()> {
    add_to(x, y)
}

#[dlbridge::export]
fn add_to(x: Floats<'_>, mut y: TensorMut<'_, f32, 1>) -> Result<()> {
    zip((&mut y, &x))?.for_each(|(y, x)| *y += x);
    Ok(())
}

#[cfg(feature = "python")]
#[pymodule(gil_used = false)]
fn pb_dlbridge(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_rows(module)?;
    dlbridge::add_to_module!(module, cb_thread, run_operation, add_to_small, add_to)
}
