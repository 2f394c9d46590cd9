"""`py_func` takes an `async def`, for callers that await and for those that do not."""

import asyncio
import contextvars
import gc
import pickle
import time
import warnings

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from dlbridge import Spec, py_func

variable = contextvars.ContextVar("variable", default=0)
loops = []


async def shifted(x):
    assert type(x) is np.ndarray and not x.flags.writeable
    loops.append(asyncio.get_running_loop())
    await asyncio.sleep(0.001)
    return x + variable.get(), len(x)


def operation():
    return py_func(shifted, [Spec("float32", (None,)), Spec("int64", ())])


def test_a_caller_without_a_loop_waits_for_checked_outputs():
    op = pickle.loads(pickle.dumps(operation()))
    for call in op, lambda x: probe.apply(op, x), lambda x: probe.call_by_token(op.token, x):
        values, count = call(torch.ones(2))
        assert (type(values), values.tolist(), count.item()) == (torch.Tensor, [1, 1], 2)
        with pytest.raises(TypeError, match=r"output 0 must be float32\[None\]"):
            call(np.ones(2))


def test_it_runs_on_the_loop_and_in_the_context_that_it_came_from():
    early, x = operation(), np.zeros(1, np.float32)

    async def main():
        variable.set(5)
        op = operation()
        for call in [
            probe.await_apply(early, x),
            dlbridge.load_module(probe.PLUGIN_PATH).await_apply(early, x),
            early(x),
            probe.call_from_worker(lambda: probe.apply(op, x)),
            asyncio.to_thread(probe.call_by_token, op.token, x),
        ]:
            values, _ = await call
            assert values.tolist() == [5] and loops.pop() is asyncio.get_running_loop()
        assert type((await op(torch.ones(1)))[0]) is torch.Tensor
        with pytest.raises(RuntimeError, match="have Rust use call_async"):
            probe.apply(op, x)

    asyncio.run(main())


def test_errors_and_cancellation_cross():
    error, log = KeyError("lost"), []

    async def fails():
        raise error

    async def stalls():
        try:
            log.append("began")
            await asyncio.sleep(100)
        finally:
            log.append("cancelled")

    async def main():
        with pytest.raises(KeyError) as caught:
            await probe.await_apply(py_func(fails))
        assert caught.value is error
        call = asyncio.create_task(probe.await_apply(py_func(stalls)))
        for count in 1, 2:
            while len(log) < count:
                await asyncio.sleep(0.001)
            call.cancel()
        py_func(stalls)().close()
        gc.collect(0)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        asyncio.run(asyncio.wait_for(main(), 30))
    assert not [it for it in caught if "never awaited" in str(it.message)]


def test_an_eager_call_has_an_executor_and_awaits_it():
    log = []

    async def submits(task):
        await asyncio.sleep(0)
        assert dlbridge.Executor.current().asynchronous
        dlbridge.submit(task)
        asyncio.get_running_loop().call_soon(log.append, "loop")

    def slow():
        while not log:
            time.sleep(0.001)
        log.append("task")

    async def main():
        op = py_func(submits, mode="eager")
        await probe.await_apply(op, slow)
        assert log == ["loop", "task"]
        with pytest.raises(ZeroDivisionError):
            await probe.await_apply(op, lambda: 1 / 0)

    asyncio.run(main())
