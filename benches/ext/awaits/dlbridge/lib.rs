//! dlbridge's column of `benches/awaits.py`, on the public and safe API.

#[path = "../work.rs"]
mod work;

use dlbridge::AsyncItems;
use dlbridge::prelude::*;
use futures_util::{Stream, StreamExt, stream};
use pyo3::prelude::*;

#[dlbridge::export]
async fn woken(x: i64) -> i64 {
    work::woken(x).await
}

#[dlbridge::export]
async fn await_python(f: Callback, count: i64) -> Result<i64> {
    let mut total = 0;
    for index in 0..count {
        total += f.call_async::<i64>((index,)).await?;
    }
    Ok(total)
}

#[dlbridge::export(tensor_cls = "numpy.ndarray")]
fn tensors(count: usize) -> impl Stream<Item = Result<Tensor>> {
    let mut buffers = work::produce(count);
    stream::poll_fn(move |context| buffers.poll_recv(context)).map(|it| Tensor::from_vec(it, [4]))
}

#[dlbridge::export]
async fn sum_tensors(mut items: AsyncItems<Tensor>) -> Result<f32> {
    let mut total = 0.;
    while let Some(item) = items.next().await {
        total += item?.view::<f32, 1>()?[0];
    }
    Ok(total)
}

#[pymodule(gil_used = false)]
fn pb_awaits(module: &Bound<'_, PyModule>) -> PyResult<()> {
    dlbridge::set_tokio_runtime(work::RUNTIME.handle().clone());
    dlbridge::add_to_module!(module, woken, await_python, tensors, sum_tensors)
}
