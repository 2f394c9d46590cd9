//! dlbridge's column with its default, which lets the GIL go.

#[path = "../rows.rs"]
mod rows;

rows::rows!();

#[dlbridge::export]
fn cb_thread(f: Function, n: i64) -> Result<()> {
    std::thread::spawn(move || cb_ints(f, n)).join().expect("the callbacks do not panic")
}

#[pymodule(gil_used = false)]
fn pb_dlbridge(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_rows(module)?;
    dlbridge::add_to_module!(module, cb_thread)
}
