//! A tokio service that gathers concurrent requests into batches for a Python model.
#![forbid(unsafe_code)]

use std::iter;
use std::sync::Mutex;

use dlbridge::prelude::*;
use tokio::sync::{mpsc, oneshot};

#[pyo3::pymodule(gil_used = false)]
mod dlbridge_serve {
    #[pymodule_export]
    use super::Service;
}

struct Request {
    texts: Vec<String>,
    /// It closes when the caller is cancelled, since that drops the future which holds its other end.
    reply: oneshot::Sender<Result<Tensor>>,
}

/// Dropping this closes the queue, which ends the batcher.
struct Service {
    queue: mpsc::Sender<Request>,
    /// The first request starts it, since that is on the runtime.
    batcher: Mutex<Option<Batcher>>,
}

struct Batcher {
    model: Callback,
    requests: mpsc::Receiver<Request>,
    batch_size: u16,
}

/// Calls model(texts) for up to batch_size requests at a time, while up to queue_size more wait.
///
/// model is a def or an async def that returns a tensor with one row for each text.
#[dlbridge::class]
impl Service {
    #[new]
    pub fn new(
        model: Callback,
        #[default(32)] batch_size: u16,
        #[default(256)] queue_size: u16,
    ) -> Result<Self> {
        if batch_size == 0 || queue_size == 0 {
            return Err(Error::value_error("batch_size and queue_size must be positive"));
        }
        let (queue, requests) = mpsc::channel(queue_size.into());
        Ok(Self { queue, batcher: Mutex::new(Some(Batcher { model, requests, batch_size })) })
    }

    /// The model's rows for texts, on the memory of their batch. While the queue is full, this waits
    /// for a place in it.
    #[export(tensor_cls = "torch.Tensor")]
    pub async fn embed(&self, texts: Vec<String>) -> Result<Tensor> {
        if texts.is_empty() {
            return Err(Error::value_error("a request needs at least one text"));
        }
        if let Some(batcher) = self.batcher.lock().map_err(stopped)?.take() {
            tokio::spawn(serve(batcher));
        }
        let (reply, rows) = oneshot::channel();
        self.queue.send(Request { texts, reply }).await.map_err(stopped)?;
        rows.await.map_err(stopped)?
    }

    /// The number of requests in the queue.
    pub fn queued(&self) -> usize {
        self.queue.max_capacity() - self.queue.capacity()
    }
}

fn stopped<E>(_: E) -> Error {
    Error::runtime_error("the service has stopped")
}

/// A batch is whatever has arrived while the model was busy, so a lone request never waits.
async fn serve(Batcher { model, mut requests, batch_size }: Batcher) {
    while let Some(first) = requests.recv().await {
        let arrived = iter::once(first).chain(iter::from_fn(|| requests.try_recv().ok()));
        let wanted = arrived.filter(|request| !request.reply.is_closed());
        answer(&model, wanted.take(batch_size.into()).collect()).await;
    }
}

/// A batch that fails is tried again in halves, until the requests that are to blame stand alone.
async fn answer(model: &Callback, batch: Vec<Request>) {
    let mut untried = vec![batch];
    while let Some(mut batch) = untried.pop() {
        batch.retain(|request| !request.reply.is_closed());
        if batch.is_empty() {
            continue;
        }
        match run(model, &batch).await {
            Ok(rows) => hand_out(batch, &rows),
            Err(error) if batch.len() == 1 => drop(batch.remove(0).reply.send(Err(error))),
            Err(_) => untried.extend([batch.split_off(batch.len() / 2), batch]),
        }
    }
}

async fn run(model: &Callback, batch: &[Request]) -> Result<Tensor> {
    let texts: Vec<String> = batch.iter().flat_map(|request| request.texts.clone()).collect();
    let count = texts.len();
    let rows: Tensor = model.call_async((texts,)).await?;
    if rows.shape().first() != Some(&count) {
        let shape = rows.shape();
        return Err(Error::value_error(format!(
            "the model gave shape {shape:?} for {count} texts"
        )));
    }
    Ok(rows)
}

fn hand_out(batch: Vec<Request>, rows: &Tensor) {
    let mut start = 0;
    for Request { texts, reply } in batch {
        // This fails only if the caller has left meanwhile.
        let _ = reply.send(rows.narrow(0, start..start + texts.len()));
        start += texts.len();
    }
}
