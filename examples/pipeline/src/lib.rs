//! An input pipeline: a Python generator, a parallel map through `py_func`, batches and prefetch.
#![forbid(unsafe_code)]

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use dlbridge::prelude::*;
use dlbridge::{Executor, Future, Status};

#[pyo3::pymodule(gil_used = false)]
mod dlbridge_pipeline {
    #[pymodule_export]
    use super::{Pipeline, next_batch};
}

/// One tensor for each output of the map.
type Columns = Vec<Tensor>;

/// Each stage ends when the next one hangs up, so dropping this stops them all.
struct Pipeline {
    batches: Mutex<Receiver<Result<Columns>>>,
}

/// Maps the items of source() in parallel, and stacks the results in their order.
///
/// source raises StopIteration at its end. map is a py_func with two or more tensor outputs.
#[dlbridge::class]
impl Pipeline {
    #[new]
    pub fn new(
        source: Callback,
        map: Function,
        batch_size: usize,
        #[default(2)] workers: usize,
        #[default(2)] prefetch: usize,
    ) -> Result<Self> {
        if batch_size == 0 || workers == 0 {
            return Err(Error::value_error("batch_size and workers must be positive"));
        }
        let (mapped, to_batch) = mpsc::sync_channel(batch_size.max(workers));
        let (batched, batches) = mpsc::sync_channel(prefetch);
        thread::Builder::new().spawn(move || read_and_map(&source, &map, workers, &mapped))?;
        thread::Builder::new().spawn(move || batch(&to_batch, batch_size, &batched))?;
        Ok(Self { batches: batches.into() })
    }
}

/// The next batch as a list of torch tensors. At the end it raises StopIteration.
#[dlbridge::export(tensor_cls = "torch.Tensor")]
fn next_batch(pipeline: &Pipeline) -> Result<Columns> {
    loop {
        let batches = pipeline.batches.lock().unwrap_or_else(PoisonError::into_inner);
        let received = batches.recv_timeout(Duration::from_millis(25));
        drop(batches);
        match received {
            Ok(batch) => return batch,
            Err(RecvTimeoutError::Timeout) => dlbridge::check_interrupt()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::new("StopIteration", "")),
        }
    }
}

fn read_and_map(
    source: &Callback,
    map: &Function,
    workers: usize,
    out: &SyncSender<Result<Future>>,
) {
    let executors: Vec<_> = (0..workers).map(|_| Executor::asynchronous()).collect();
    for executor in executors.iter().cycle() {
        let mapped = source.call::<Value>(()).and_then(|item| executor.submit(map, (item,)));
        let is_last = mapped.is_err();
        if out.send(mapped).is_err() || is_last {
            return;
        }
    }
}

fn batch(mapped: &Receiver<Result<Future>>, size: usize, out: &SyncSender<Result<Columns>>) {
    let mut items = Vec::with_capacity(size);
    for item in mapped {
        match item.and_then(|future| future.wait::<Columns>()) {
            Ok(item) => items.push(item),
            Err(end) if end.status() == Status::OutOfRange => break,
            Err(error) => return drop(out.send(Err(error))),
        }
        if items.len() == size {
            let batch = stack(&std::mem::take(&mut items));
            let is_last = batch.is_err();
            if out.send(batch).is_err() || is_last {
                return;
            }
        }
    }
    if !items.is_empty() {
        drop(out.send(stack(&items)));
    }
}

fn stack(items: &[Columns]) -> Result<Columns> {
    if items.iter().any(|item| item.len() != items[0].len()) {
        return Err(Error::value_error("the number of outputs differs within a batch"));
    }
    let stack_column = |column| Tensor::stack(items.iter().map(|item| &item[column]), 0);
    (0..items[0].len()).map(stack_column).collect()
}
