"""Rust awaits Python with `Callback::call_async`, in an extension and in a plain library."""

import asyncio
import contextvars
import datetime
import functools
import gc
import glob
import threading
import types
import warnings
import weakref
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
import uvloop
from tensors.handmade import StreamProducer

REQUEST = contextvars.ContextVar("request", default=None)


@pytest.fixture(scope="module", params=["extension", "library"])
def rust(request):
    return probe if request.param == "extension" else dlbridge.load_module(probe.PLUGIN_PATH)


@pytest.fixture(params=["asyncio", "uvloop"])
def new_loop(request):
    return asyncio.new_event_loop if request.param == "asyncio" else uvloop.new_event_loop


@pytest.fixture(autouse=True)
def _no_noise(caplog):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield
        gc.collect(1)
    assert not [str(it.message) for it in caught if it.category is RuntimeWarning]
    assert not caplog.get_records("call")


@pytest.fixture
def run(new_loop):
    def run(main):
        loop = new_loop()
        try:
            return loop.run_until_complete(asyncio.wait_for(main(), 30))
        finally:
            loop.close()

    return run


async def double(x):
    await asyncio.sleep(0)
    return 2 * x


class Doubler:
    async def __call__(self, x):
        return await double(x)

    async def method(self, x):
        return await double(x)


class Awaitable:
    def __init__(self, x):
        self.x = x

    def __await__(self):
        return double(self.x).__await__()


@types.coroutine
def generator_based(x):
    yield
    return 2 * x


def test_a_function_is_awaited_as_a_callback_is(rust, run):
    async def main():
        for f in double, lambda x: 2 * x, Doubler():
            assert await rust.await_function(f, 4) == 8, f
        operation = dlbridge.py_func(double, dlbridge.Spec("float64", (2,)))
        assert (await rust.await_function(operation, np.ones(2))).tolist() == [2, 2]

    run(main)


def test_every_kind_of_callable(rust, run):
    async def main():
        future = asyncio.get_running_loop().create_future()
        future.get_loop().call_later(0.01, future.set_result, 8)
        callables = [
            lambda _: future,
            double,
            lambda x: 2 * x,
            (2).__mul__,
            functools.partial(double),
            Doubler(),
            Doubler().method,
            lambda x: double(x),
            Awaitable,
            generator_based,
            dlbridge.convert_func(double),
            dlbridge.convert_func(double, np.ndarray, builtins=True),
        ]
        for f in callables:
            assert await rust.await_apply(f, 4) == 8, f
        for native in probe.echo, functools.partial(probe.later, 0), lambda x: rust.later(0, x):
            assert await rust.await_apply(native, 4) == 4
        assert await rust.await_apply(probe.later, 0.001, 4) == 4
        assert await probe.await_apply(rust.await_apply, double, 4) == 8
        assert list(await rust.await_apply(lambda: (x for x in [1]))) == [1]

    run(main)


def test_values_convert_as_in_a_plain_call(rust, run):
    async def show(*args):
        return repr(args)

    async def same(x):
        return x

    operation = dlbridge.py_func(np.negative, dlbridge.Spec("float64"))

    async def main():
        for f in show, lambda *args: repr(args):
            assert await rust.await_apply(f, [1, (2,)], {"a": None}) == "([1, (2,)], {'a': None})"
        for x in np.ones(2), torch.ones(2):
            assert await rust.await_apply(same, x) is x
        assert np.from_dlpack(await rust.await_apply(operation, np.ones(2))).tolist() == [-1, -1]

    run(main)


def test_keywords_builtins_and_the_callers_kind(rust, run):
    async def collect(*args, **keywords):
        return args, keywords

    async def main():
        keywords = {"weights": torch.ones(1, requires_grad=True)}
        for f in collect, lambda *args, **keywords: (args, keywords):
            for x in np.ones(1), torch.ones(1):
                (*others, tensor), got = await rust.await_giving(f, keywords, x)
                assert others == [[Path("a/b")], {(1, 2)}, datetime.timedelta(seconds=1.5)]
                assert type(tensor) is type(x) and got["weights"] is keywords["weights"]
        with pytest.raises(TypeError, match="the value given as keywords must be a mapping"):
            await rust.await_giving(collect, 1)

    run(main)


def test_a_result_is_read_as_the_callers_type(rust, run):
    async def model(logits):
        return types.SimpleNamespace(logits=logits, other=object())

    async def wrong():
        return {"logits": "text"}

    async def main():
        got = await rust.await_logits(functools.partial(model, np.arange(2.0)))
        assert np.from_dlpack(got).tolist() == [0, 1]
        with pytest.raises(TypeError, match=r"wrong\(\).*logits.*got str"):
            await rust.await_logits(wrong)

    run(main)


def test_a_view_stays_read_only_until_the_coroutine_ends(rust, run):
    async def add_to(which, *tensors):
        await asyncio.sleep(0)
        tensors[which][:] += 1

    async def main():
        for ones, refusal in (np.ones, "read-only"), (torch.ones, "wrote to a tensor"):
            x, out = (ones(2, dtype=np.float32 if ones is np.ones else None) for _ in range(2))
            await rust.await_lending(functools.partial(add_to, 1), x, out)
            assert out.tolist() == [2, 2]
            with pytest.raises(ValueError, match=refusal):
                await rust.await_lending(functools.partial(add_to, 0), x, out)

    run(main)


@pytest.mark.skipif(bool(glob.glob("/dev/nvidia[0-9]*")), reason="the streams are made up")
def test_a_result_is_made_ready_on_the_calls_stream(rust, run):
    def plain(is_nested):
        return {"logits": StreamProducer(0x6000)} if is_nested else StreamProducer(0x6000)

    async def coroutine(is_nested):
        return plain(is_nested)

    async def main():
        for f in plain, coroutine:
            assert list(await rust.await_on_stream(f, StreamProducer(0x5000))) == [0x5000] * 2

    run(main)


def test_an_exception_comes_back_as_itself(rust, run):
    error = KeyError("lost")

    def fail():
        raise error

    async def fail_later():
        await asyncio.sleep(0)
        fail()

    async def main():
        for f in fail, fail_later, lambda: fail_later():
            with pytest.raises(KeyError) as caught:
                await rust.await_apply(f)
            assert caught.value is error
        with pytest.raises(TypeError, match="missing 1 required"):
            await rust.await_apply(double)
        with pytest.raises(dlbridge.PanicError):
            await rust.await_apply(probe.panic_holding, np.ones(1))

    run(main)


def test_each_call_has_its_callers_loop_and_context(rust, run):
    def look():
        seen = REQUEST.get()
        REQUEST.set("changed")
        return seen

    async def look_on_loop():
        return look(), asyncio.get_running_loop()

    converted = dlbridge.convert_func(look_on_loop, np.ndarray)

    async def request(name):
        REQUEST.set(name)
        assert await rust.await_apply(look) == name
        for f in look_on_loop, functools.partial(look_on_loop), converted:
            assert await rust.await_apply(f) == (name, asyncio.get_running_loop())
        return REQUEST.get()

    async def main():
        return await asyncio.gather(*map(request, range(4)))

    results = []
    threads = [threading.Thread(target=lambda: results.append(run(main))) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == [[0, 1, 2, 3]] * 3


def test_a_stored_callback_has_its_own_loop_and_the_awaiting_tasks_context(rust, run):
    async def look():
        return REQUEST.get(), asyncio.get_running_loop()

    async def ask(is_spawned):
        REQUEST.set("asking")
        return await rust.await_stored("stored", is_spawned)

    async def from_no_loop():
        assert await ask(False) == ("asking", asyncio.get_running_loop())

    async def from_this_loop():
        REQUEST.set("storing")
        dlbridge.register_global_func("stored", look, override=True)
        for is_spawned, request in (False, "asking"), (True, "storing"):
            seen = await asyncio.to_thread(run, functools.partial(ask, is_spawned))
            assert seen == (request, asyncio.get_running_loop())

    dlbridge.register_global_func("stored", look)
    try:
        run(from_no_loop), run(from_no_loop), run(from_this_loop)
    finally:
        dlbridge.remove_global_func("stored")


def test_a_coroutine_has_a_task_of_the_loops_factory(rust, run):
    async def own_task():
        return [asyncio.current_task()]

    class Special(asyncio.Task):
        pass

    async def main():
        (task,) = await rust.await_apply(own_task)
        assert task is not asyncio.current_task() and task.done() and repr(task)
        task.get_coro()
        asyncio.get_running_loop().set_task_factory(lambda loop, it, **_: Special(it, loop=loop))
        assert type((await rust.await_apply(own_task))[0]) is Special

    run(main)


def test_a_coroutine_may_be_made_before_its_loop(rust):
    assert asyncio.run(rust.await_apply(double, 1)) == 2


def test_plain_functions_block_neither_the_loop_nor_each_other(rust, run):
    barrier = threading.Barrier(5, timeout=20)

    async def main():
        calls = asyncio.gather(*(rust.await_apply(barrier.wait) for _ in range(4)))
        while barrier.n_waiting < 4:
            await asyncio.sleep(0.001)
        return {barrier.wait(), *await calls}

    assert run(main) == set(range(5))


def test_a_blocking_caller_needs_no_loop_for_a_plain_function(rust):
    def main():
        REQUEST.set("outer")
        return rust.block_on_apply(lambda: (REQUEST.get(), threading.get_ident()))

    request, thread = contextvars.Context().run(main)
    assert request == "outer" and thread != threading.get_ident()


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial], ids=["direct", "partial"])
def test_dropping_the_future_cancels_the_task(rust, run, wrap):
    async def main():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def wait():
            started.set()
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()

        future = rust.start_awaiting(wrap(wait))
        await started.wait()
        del future
        await cancelled.wait()
        # These are dropped at every stage before that.
        for delay in range(40):
            future = rust.start_awaiting(wrap(wait))
            for _ in range(delay % 4):
                await asyncio.sleep(0)
            del future
        await rust.await_apply(wrap(double), 1)
        while len(asyncio.all_tasks()) > 2:
            await asyncio.sleep(0.001)

    run(main)


def test_cancelling_reaches_the_innermost_task(rust, run):
    async def main():
        cancelled = asyncio.Event()

        async def wait():
            outermost.cancel()
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()

        outermost = asyncio.ensure_future(rust.await_apply(lambda: probe.await_apply(wait)))
        await cancelled.wait()
        assert outermost.cancelled()

    run(main)


def test_a_cancelled_task_is_an_error(rust, run):
    async def cancel_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    async def main():
        wait = rust.start_awaiting(cancel_itself)
        with pytest.raises(asyncio.CancelledError):
            await rust.await_apply(cancel_itself)
        return await asyncio.to_thread(probe.status_of, wait)

    assert run(main) == "CANCELLED"


@pytest.mark.parametrize("turns", range(5))
def test_closing_the_loop_ends_its_calls(rust, new_loop, turns):
    loop, futures, held = new_loop(), [], weakref.WeakSet()

    async def wait():
        held.add(local := Doubler())
        await asyncio.sleep(60, local)

    async def main():
        await rust.await_apply(double, 1)
        futures.extend(rust.start_awaiting(f) for f in (wait, lambda: wait()))
        for _ in range(turns):
            await asyncio.sleep(0)
        return dlbridge.convert_func(wait)

    stale = loop.run_until_complete(main())
    loop.close()
    for future in *futures, rust.start_awaiting(stale):
        with pytest.raises(RuntimeError, match=r"(?i)event loop is closed"):
            future()
    assert not held


def test_a_callback_in_its_own_context_is_collected(run):
    async def main():
        REQUEST.set(holder := Doubler())
        holder.callback = dlbridge.convert_func(double)
        return weakref.ref(holder)

    holder = run(main)
    gc.collect()
    assert holder() is None


@pytest.mark.parametrize("f", [double, lambda x: double(x), Doubler()])
def test_ignoring_a_coroutine_is_an_error(rust, f):
    for call in rust.call_ignoring_result, rust.call_function_ignoring_result:
        with pytest.raises(TypeError, match="returned a coroutine, which this call would never"):
            call(f, 1)


def test_ignoring_a_task_is_no_error(rust, run):
    async def main():
        task = asyncio.ensure_future(double(1))
        rust.call_ignoring_result(lambda: task)
        return await task

    assert run(main) == 2
