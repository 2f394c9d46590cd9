//! Rust's futures with their types erased, for callers in any language.

mod call;
mod erased;
mod lasting;
#[cfg(feature = "tokio")]
mod on_tokio;
mod streams;
#[cfg(feature = "tokio")]
mod tokio_runtime;
mod waiting;

use std::pin::Pin;
use std::task::{Context, Poll, ready};

pub use self::call::{AsyncCalls, AsyncCallsSlot, Completion, OwnedCall};
pub use self::lasting::Lasting;
pub use self::streams::{ErasedStream, ItemStream, SharedStream};
#[cfg(feature = "tokio")]
pub use self::tokio_runtime::set_tokio_runtime;
pub(crate) use self::waiting::task_of_new_call;
use crate::error::catch_panic;
use crate::sys::fork::{count_forks, generation};
use crate::{Error, Result};

/// A future on the heap that can fail.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// A future that any executor or event loop can poll. A panic in it is an error.
///
/// Dropping it cancels it without waiting, whereas [`RustFuture::poll_stop`] tells when its last
/// poll on another thread is over.
pub struct RustFuture<T> {
    /// `None` once it has ended.
    steps: Option<Box<dyn Steps<T>>>,
    /// The [`generation`] of the process whose threads will wake it.
    generation: u16,
}

/// What a [`RustFuture`] runs. It is dropped as soon as one of the polls is ready.
trait Steps<T>: Send {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<T>>;

    fn poll_stop(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn runs_elsewhere(&self) -> bool {
        false
    }
}

impl<T> Steps<T> for BoxFuture<'static, T> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.as_mut().poll(context)
    }
}

impl<T: Send + 'static> RustFuture<T> {
    fn of(steps: impl Steps<T> + 'static) -> Self {
        count_forks();
        Self { steps: Some(Box::new(steps)), generation: generation() }
    }

    /// A future that runs on whichever thread polls it.
    pub fn new(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self::of(Box::pin(future) as BoxFuture<'static, T>)
    }

    /// A user's future. With the feature `tokio`, all polls but the first are made by the runtime.
    pub fn on_runtime(future: impl Future<Output = Result<T>> + Send + 'static) -> Result<Self> {
        #[cfg(feature = "tokio")]
        return on_tokio::OnTokio::new(Box::pin(future)).map(Self::of);
        #[cfg(not(feature = "tokio"))]
        Ok(Self::new(future))
    }

    /// The same future, with `convert` applied to its value.
    pub fn map<U: Send + 'static>(self, convert: fn(T) -> U) -> RustFuture<U> {
        struct Mapped<T, U>(RustFuture<T>, fn(T) -> U);
        impl<T, U> Steps<U> for Mapped<T, U> {
            fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<U>> {
                Pin::new(&mut self.0).poll(context).map_ok(self.1)
            }

            fn poll_stop(&mut self, context: &mut Context<'_>) -> Poll<()> {
                self.0.poll_stop(context)
            }

            fn runs_elsewhere(&self) -> bool {
                self.0.runs_elsewhere()
            }
        }
        RustFuture::of(Mapped(self, convert))
    }
}

impl<T> RustFuture<T> {
    /// Cancels the future. This is ready once the future and any result of it have been dropped.
    pub fn poll_stop(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Ok(steps) = self.steps() {
            ready!(catch_panic(|| Ok(steps.poll_stop(context))).unwrap_or(Poll::Ready(())));
        }
        self.end();
        Poll::Ready(())
    }

    /// Whether a poll only asks how far another thread has got, and so runs none of the user's code.
    pub fn runs_elsewhere(&self) -> bool {
        self.generation == generation()
            && self.steps.as_ref().is_some_and(|steps| steps.runs_elsewhere())
    }

    /// Whether there is nothing left to drop.
    pub fn has_ended(&self) -> bool {
        self.steps.is_none()
    }

    /// Whether this is the child of a fork, which lacks the threads that would wake the future.
    fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    fn steps(&mut self) -> Result<&mut dyn Steps<T>> {
        if self.is_inherited() {
            return Err(Error::runtime_error(
                "the future was started before this process was forked",
            ));
        }
        match &mut self.steps {
            Some(steps) => Ok(&mut **steps),
            None => Err(Error::runtime_error("the future has ended already")),
        }
    }

    /// Drops the future at once.
    pub fn end(&mut self) {
        match self.steps.take() {
            // Its destructor may want a lock that one of the parent's threads had.
            steps if self.is_inherited() => std::mem::forget(steps),
            steps => drop_quietly(steps),
        }
    }
}

impl<T> Future for RustFuture<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let outcome = ready!(poll_safely(|| self.steps()?.poll(context)));
        self.end();
        Poll::Ready(outcome)
    }
}

impl<T> Drop for RustFuture<T> {
    fn drop(&mut self) {
        self.end();
    }
}

fn poll_safely<T>(poll: impl FnOnce() -> Poll<Result<T>>) -> Poll<Result<T>> {
    catch_panic(|| Ok(poll()))?
}

/// A destructor cannot report failure; the panic hook has shown the message.
fn drop_quietly<T>(value: T) {
    let _ = catch_panic(|| {
        drop(value);
        Ok(())
    });
}
