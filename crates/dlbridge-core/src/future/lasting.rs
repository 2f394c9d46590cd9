//! The future of an async function, with what it needs of the call that started it.

use std::pin::Pin;
use std::task::{Context, Poll};

use smallvec::SmallVec;

use super::{BoxFuture, waiting};
use crate::tensor::CurrentGpu;
use crate::{Device, Function, Result, Stream};

/// A future, the owner `K` of what it borrows, and its call's streams, which are current in each poll.
///
/// The value may borrow too, so it comes as a pair with the owner, and is dropped before it.
pub struct Lasting<T, K> {
    /// It comes first, so that it is dropped first.
    future: Option<BoxFuture<'static, T>>,
    owner: Option<K>,
    streams: Vec<(Device, Stream)>,
    /// The host's task that waits for it, which is current in each poll too.
    task: Option<Function>,
}

impl<T, K> Lasting<T, K> {
    /// Ties them together.
    pub fn new(
        future: BoxFuture<'static, T>,
        owner: K,
        streams: Vec<(Device, Stream)>,
        task: Option<Function>,
    ) -> Self {
        Self { future: Some(future), owner: Some(owner), streams, task }
    }
}

impl<T, K: Unpin> Future for Lasting<T, K> {
    type Output = Result<(T, K)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        const ENDED: &str = "a future is not polled after its end";
        let enter = |&(device, stream): &(Device, Stream)| stream.enter(device);
        let _entered: SmallVec<[_; 1]> = self.streams.iter().map(enter).collect();
        let _gpu = CurrentGpu::first_of(self.streams.iter().map(|it| it.0))?;
        let Self { future, task, .. } = &mut *self;
        let poll = || future.as_mut().expect(ENDED).as_mut().poll(context);
        waiting::for_task(task, poll).map_ok(|value| {
            self.future = None;
            (value, self.owner.take().expect(ENDED))
        })
    }
}
