//! Streams that need no runtime, read and fed by an embedded Python.
#![cfg(feature = "python")]

use std::pin::Pin;
use std::task::{Context, Poll};

use dlbridge::{AsyncItems, Callback, export};
use futures_core::Stream;
use pyo3::prelude::*;

/// Counts for ever, and never waits.
struct Naturals(i64);

impl Stream for Naturals {
    type Item = i64;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<i64>> {
        self.0 += 1;
        Poll::Ready(Some(self.0))
    }
}

#[export]
fn naturals() -> Naturals {
    Naturals(0)
}

#[export]
async fn relay(generator: Callback) -> dlbridge::Result<AsyncItems<Vec<i64>>> {
    generator.call_async(()).await
}

const SCRIPT: &std::ffi::CStr = cr#"
import asyncio

async def pairs():
    async for number in naturals():
        if number > 300:
            return
        if number % 100 == 0:
            await asyncio.sleep(0.001)
        yield number, -number

async def read_for_ever():
    async for _ in naturals():
        pass

async def main():
    assert [pair async for pair in await relay(pairs)] == [[n, -n] for n in range(1, 301)]
    reader = asyncio.ensure_future(read_for_ever())
    await asyncio.sleep(0.01)
    reader.cancel()
    await asyncio.wait([reader])
    numbers = naturals()
    assert await anext(numbers) == 1
    await numbers.aclose()
    assert await anext(numbers, None) is None

asyncio.run(asyncio.wait_for(main(), 30))
"#;

#[test]
fn an_event_loop_polls_them_and_is_not_held_up() -> PyResult<()> {
    Python::initialize();
    Python::attach(|py| {
        let module = PyModule::new(py, "example")?;
        dlbridge::add_to_module!(&module, naturals, relay)?;
        py.run(SCRIPT, Some(&module.dict()), None)
    })
}
