//! The Rust side of each row, which is the same in every column.

use std::future::poll_fn;
use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("threads can start")
});

/// Gives `x` after a worker has woken it. Its first poll is always pending.
pub async fn woken(x: i64) -> i64 {
    let (sender, mut receiver) = oneshot::channel();
    let mut sender = Some(sender);
    poll_fn(|context| {
        let polled = std::pin::Pin::new(&mut receiver).poll(context);
        if let Some(sender) = sender.take() {
            RUNTIME.spawn(async move { sender.send(x) });
        }
        polled.map(|x| x.expect("the task sends"))
    })
    .await
}

/// `count` small buffers, which a task on a worker makes.
pub fn produce(count: usize) -> mpsc::Receiver<Vec<f32>> {
    let (sender, receiver) = mpsc::channel(64);
    RUNTIME.spawn(async move {
        for _ in 0..count {
            if sender.send(vec![1., 2., 3., 4.]).await.is_err() {
                break;
            }
        }
    });
    receiver
}
