//! Async functions that need no runtime, awaited by Rust and by an embedded Python.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use dlbridge::prelude::*;
use dlbridge::{export, function};

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

/// Is pending until another thread has woken it.
async fn woken_by_a_thread() {
    let (mut is_started, is_done) = (false, Arc::new(AtomicBool::new(false)));
    let poll = |context: &mut Context<'_>| {
        if is_done.load(Ordering::Acquire) {
            return Poll::Ready(());
        }
        let (is_done, waker, is_late) = (is_done.clone(), context.waker().clone(), is_started);
        is_started = true;
        thread::spawn(move || {
            is_done.store(is_late, Ordering::Release);
            waker.wake();
        });
        Poll::Pending
    };
    std::future::poll_fn(poll).await;
}

#[export]
async fn fill<'a>(mut out: TensorMut<'a, i64, 1>, text: &'a str) -> &'a str {
    woken_by_a_thread().await;
    out.iter_mut().for_each(|element| *element = text.len() as i64);
    &text[..2]
}

#[export]
async fn forever(_out: TensorMut<'_, i64, 1>) {
    std::future::pending().await
}

#[test]
fn the_future_outlives_its_arguments_and_its_thread() -> Result<()> {
    let (out, (sender, receiver)) = (Tensor::zeros::<i64>([2])?, mpsc::channel());
    let start = || function!(fill).call_async::<String>((&out, "ab".repeat(20).as_str()));
    thread::scope(|scope| scope.spawn(|| sender.send(start()).unwrap()).join().unwrap());
    let future = receiver.recv().unwrap();
    assert!(out.view::<i64, 1>().is_err());
    assert_eq!(block_on(future)?, "ab");
    assert_eq!(out.view::<i64, 1>()?.to_vec()?, [40, 40]);
    Ok(())
}

#[test]
fn dropping_the_future_ends_its_borrows() -> Result<()> {
    let out = Tensor::zeros::<i64>([2])?;
    let mut future = Box::pin(function!(forever).call_async::<()>((&out,)));
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    assert!(block_on(function!(forever).call_async::<()>((&out,))).is_err());
    drop(future);
    out.view::<i64, 1>().map(drop)
}

#[test]
fn only_call_async_takes_both_kinds_of_function() -> Result<()> {
    let error = function!(forever).call::<()>((Tensor::zeros::<i64>([2])?,)).unwrap_err();
    assert!(error.message().starts_with("forever() is async"), "{error}");
    assert_eq!(block_on(Function::new(|n: i64| n + 1).call_async::<i64>((1,)))?, 2);
    Ok(())
}

#[cfg(feature = "python")]
#[test]
fn an_event_loop_polls_it() -> pyo3::PyResult<()> {
    use pyo3::prelude::*;

    const SCRIPT: &std::ffi::CStr = cr#"
import array, asyncio

async def main():
    outs = [array.array("q", [0]) for _ in range(20)]
    assert await asyncio.gather(*(fill(out, "abc") for out in outs)) == ["ab"] * 20
    stuck = asyncio.ensure_future(forever(outs[0]))
    await asyncio.sleep(0)
    stuck.cancel()
    await asyncio.wait([stuck])
    await fill(outs[0], "four")
    return [out[0] for out in outs[:2]]

filled = asyncio.run(asyncio.wait_for(main(), 30))
"#;
    Python::initialize();
    Python::attach(|py| {
        let module = PyModule::new(py, "example")?;
        dlbridge::add_to_module!(&module, fill, forever)?;
        py.run(SCRIPT, Some(&module.dict()), None)?;
        assert_eq!(module.getattr("filled")?.extract::<Vec<i64>>()?, [4, 3]);
        Ok(())
    })
}
