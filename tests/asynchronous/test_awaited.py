"""Python awaits exported async functions, of an extension and of a plain library."""

import asyncio
import collections.abc
import contextvars
import gc
import glob
import inspect
import os
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
import trio
import uvloop
from tensors.handmade import StreamProducer

plugin = dlbridge.load_module(probe.PLUGIN_PATH)
LONG = 3600


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """It cannot watch a descriptor for its users, as Windows' proactor loop cannot."""

    add_reader = asyncio.AbstractEventLoop.add_reader


LOOPS = [asyncio.new_event_loop, uvloop.new_event_loop, LoopWithoutReaders]


@pytest.fixture(params=[probe, plugin], ids=["extension", "library"])
def rust(request):
    yield request.param
    assert request.param.live_futures() == 0


@pytest.fixture(params=LOOPS, ids=["asyncio", "uvloop", "no_readers"])
def loop(request):
    loop = request.param()
    yield loop
    loop.close()


@pytest.fixture
def quick_collections():
    """Spares the collector all that exists already, such as torch."""
    gc.freeze()
    yield
    gc.unfreeze()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


async def started(coroutine):
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0)
    return task


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_it_works_wherever_a_coroutine_does(rust, loop):
    async def main():
        start = time.monotonic()
        assert await rust.later(0.02, "a") == "a"
        assert time.monotonic() - start >= 0.02
        assert await asyncio.create_task(rust.later(value=[], seconds=0)) == []
        many = [rust.later(n % 3 / 1000, n) for n in range(300)]
        assert await asyncio.gather(*many) == list(range(300))
        assert await asyncio.wait_for(rust.soon(1), 30) == 1
        assert await asyncio.shield(rust.soon(2)) == 2
        assert await rust.later_by_function(0.001, 3) == 3
        if hasattr(asyncio, "TaskGroup"):
            async with asyncio.TaskGroup() as group:
                task = group.create_task(rust.soon(4))
            assert task.result() == 4
        submit = asyncio.run_coroutine_threadsafe
        assert await asyncio.to_thread(lambda: submit(rust.soon(5), loop).result(30)) == 5

    loop.run_until_complete(main())
    assert asyncio.run(rust.soon(6)) == 6


def test_it_looks_like_a_coroutine(rust):
    coroutine = rust.Turnstile(1).count(0)
    assert asyncio.iscoroutine(coroutine) and isinstance(coroutine, collections.abc.Coroutine)
    assert inspect.isawaitable(coroutine) and not asyncio.isfuture(coroutine)
    assert (coroutine.__name__, coroutine.__qualname__) == ("count", "Turnstile.count")

    async def main():
        task = await started(coroutine)
        assert "Turnstile.count" in repr(task) and task.get_stack() == []
        return await task

    assert run(main()) == 1


def test_several_loops_on_several_threads(rust):
    async def main(base):
        return await asyncio.gather(*(rust.later(0.001, base + n) for n in range(50)))

    def work(index):
        loop = LOOPS[index % 3]()
        try:
            return loop.run_until_complete(main(50 * index))
        finally:
            loop.close()

    with ThreadPoolExecutor(6) as pool:
        assert [n for part in pool.map(work, range(6)) for n in part] == list(range(300))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_trio_and_anyio(rust, backend):
    async def main():
        assert [await rust.later(0.001 * n, n) for n in range(3)] == [0, 1, 2]
        with anyio.move_on_after(0.01) as scope:
            async with anyio.create_task_group() as group:
                group.start_soon(rust.later, LONG, None)
                await rust.later(LONG, None)
        return scope.cancelled_caught

    assert anyio.run(main, backend=backend)
    assert trio.run(rust.later, 0.001, 5) == 5


def test_a_future_that_is_ready_needs_no_loop(rust):
    with pytest.raises(StopIteration) as stop:
        rust.ready_at_once(3, 4, 3).send(None)
    assert stop.value.value == ({3, 4} if rust is probe else [3, 4])
    with pytest.raises(RuntimeError, match=r"later\(\) has to wait, and there is no running"):
        rust.later(LONG, 1).send(None)


def test_a_task_is_resumed_in_its_own_context(rust, loop):
    variable = contextvars.ContextVar("variable")

    async def one(n):
        variable.set(n)
        await rust.later(0.001, None)
        return variable.get(), asyncio.current_task()

    tasks = [loop.create_task(one(n)) for n in range(5)]
    assert loop.run_until_complete(asyncio.gather(*tasks)) == list(enumerate(tasks))


def test_a_task_that_nobody_refers_to_still_finishes(rust, quick_collections):
    async def main():
        done = asyncio.Event()
        (await started(rust.later(0.01, None))).add_done_callback(lambda _: done.set())
        gc.collect()
        await done.wait()

    run(main())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_tensors_come_back_in_the_callers_kind(rust, make, dtype):
    x, y = make(np.ones(3, dtype)), make(np.arange(3, dtype=dtype))
    total = run(rust.add_later(0, x, y))
    assert type(total) is type(x) and total.tolist() == y.tolist() == [1, 2, 3]
    assert make is np.array or y._version > 0
    assert run(rust.soon(x)) is x


@pytest.mark.skipif(bool(glob.glob("/dev/nvidia[0-9]*")), reason="the streams are made up")
def test_the_calls_stream_is_current_on_the_worker_and_only_there(rust):
    async def main():
        streams = [0x5000, 0x6000, None]
        tasks = [await started(rust.stream_later(StreamProducer(it))) for it in streams]
        return await asyncio.gather(*tasks)

    assert run(main()) == [0x5000, 0x6000, 0]


def test_bad_arguments(rust):
    with pytest.raises(TypeError, match="value"):
        run(rust.later(0))
    with pytest.raises(TypeError, match=r"later\(\): argument 'seconds'"):
        run(rust.later("soon", 1))
    with pytest.raises(ValueError, match="axis 0 of 'y' is 3"):
        run(rust.add_later(0, np.ones(2), np.ones(3)))


def test_what_it_borrows_stays_alive_and_is_then_released(rust):
    async def main():
        array, tensor = np.full(1 << 16, 7.0), torch.full([1 << 16], 7.0, dtype=torch.float64)
        words, gone = ["é" * 100 + str(id(array))], weakref.ref(array)
        expected = words[0].encode()
        first = await started(rust.first_later(0.01, words, array))
        out = np.zeros(1 << 16)
        second = await started(rust.add_later(0.01, tensor, out))
        words.clear()
        tensor.resize_(1 << 20).zero_()
        del array
        litter = [np.zeros(1 << 16) + 1, ["x" * 115 + str(n) for n in range(100)]]
        word, x = await first
        assert word.encode() == expected and (x == 7).all() and litter
        await second
        assert (out == 7).all()
        return gone

    assert run(main())() is None


def test_views_are_under_the_aliasing_rule_until_the_end(rust):
    async def main():
        x, ys = np.ones(2), [np.zeros(2) for _ in range(20)]
        tasks = [await started(rust.add_later(LONG, x, y)) for y in ys]
        for read, written in (ys[-1], np.zeros(2)), (np.ones(2), x):
            with pytest.raises(ValueError, match="overlap"):
                await rust.add_later(0, read, written)
            with pytest.raises(ValueError, match="overlap"):
                await asyncio.to_thread(asyncio.run, rust.add_later(0, read, written))
        for task in tasks:
            await cancelled(task)
        # One that has not started borrows nothing, and one that has ended nothing more.
        for coroutine in [rust.add_later(0, x, ys[0]) for _ in range(50)]:
            await coroutine
        assert ys[0].tolist() == [50, 50]

    run(main())


def test_methods(rust):
    async def main():
        async with await rust.Turnstile.open(2) as turnstile:
            await turnstile.turn(0)
            assert await asyncio.gather(turnstile.count(0.001), turnstile.count(0)) == [3, 3]
            reading = await started(turnstile.count(LONG))
            # Waiting here would stop the loop, which the other call needs.
            with pytest.raises(RuntimeError, match="in use by an async call"):
                turnstile.reset()
            with pytest.raises(RuntimeError, match="in use by an async call"):
                await turnstile.turn(0)
            await cancelled(reading)
            assert [count async for count in turnstile] == [2, 1, 0]
            turning = await started(turnstile.turn(0.02))
            await asyncio.to_thread(turnstile.reset)
            await turning
            assert await turnstile.count(0) == 0
        assert await turnstile.count(0) == -1

    run(main())


def test_errors_and_panics(rust, capfd):
    def raising(error):
        def throw():
            raise error

        return rust.call_from_worker(throw)

    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        run(raising(error))
    assert caught.value is error
    with pytest.raises(RuntimeError, match="coroutine raised StopIteration"):
        run(raising(StopIteration(1)))
    for on_worker in False, True:
        with pytest.raises(dlbridge.PanicError, match="the future gave up"):
            run(rust.panic_later(on_worker))
    capfd.readouterr()
    assert run(rust.call_from_worker(threading.get_ident)) != threading.get_ident()


def test_cancelling_drops_the_future(rust, loop):
    async def main():
        task = await started(rust.later(LONG, None))
        assert rust.live_futures() == 1
        task.cancel("enough")
        await asyncio.sleep(0)
        assert task.cancelled() and rust.live_futures() == 0
        await cancelled(asyncio.create_task(rust.later(LONG, None)))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(rust.later(LONG, None), 0.001)
        for round in range(200):
            tasks = [await started(rust.soon(n)) for n in range(round % 5)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            assert rust.live_futures() == 0

    loop.run_until_complete(main())


def test_a_cancelled_task_ends_only_when_the_worker_has_stopped_writing(rust):
    async def main():
        out = np.zeros(2)
        task = await started(rust.fill_stubbornly(0.1, out))
        while not out[0]:
            await asyncio.sleep(0.001)
        await cancelled(task)
        assert out.tolist() == [2, 2]
        await rust.add_later(0, np.ones(2), out)

    run(main())


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancellation_that_is_repeated_waits_for_the_worker_too(rust, backend):
    async def main():
        out = np.zeros(2)
        async with anyio.create_task_group() as group:
            group.start_soon(rust.fill_stubbornly, 0.1, out)
            while not out[0]:
                await anyio.sleep(0.001)
            group.cancel_scope.cancel()
        return out.tolist()

    assert anyio.run(main, backend=backend) == [2, 2]


def test_never_awaited(rust, quick_collections):
    with pytest.warns(RuntimeWarning, match="coroutine 'later' was never awaited"):
        rust.later(0, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rust.soon(1).close()

    class Owner:
        pass

    owner = Owner()
    owner.coroutine, gone = rust.soon(owner), weakref.ref(owner)
    del owner
    with pytest.warns(RuntimeWarning, match="never awaited"):
        gc.collect()
    assert gone() is None


def test_awaited_twice_or_closed_meanwhile(rust):
    async def main():
        coroutine = rust.soon(1)
        assert await coroutine == 1
        with pytest.raises(RuntimeError, match="cannot reuse"):
            await coroutine
        coroutine = rust.later(LONG, 1)
        task = await started(coroutine)
        with pytest.raises(RuntimeError, match="being awaited already"):
            await coroutine
        assert rust.live_futures() == 1
        coroutine.close()
        with pytest.raises(RuntimeError, match="cannot reuse"):
            await task

    run(main())


def test_a_loop_that_a_traceback_refers_to_still_lets_go_when_it_closes(rust, loop):
    async def main():
        loop.create_task(rust.later(LONG, None))
        stale.append(dlbridge.convert_func(main))
        await rust.later(0.05, None)
        raise SystemExit

    stale = []
    loop.set_exception_handler(lambda *_: None)
    with pytest.raises(SystemExit) as _keeps_the_traceback:
        loop.run_until_complete(main())
    loop.close()
    gc.collect(1)
    assert rust.live_futures() == 0
    with pytest.raises(RuntimeError, match=r"(?i)event loop is closed"):
        rust.block_on_apply(stale[0])


@pytest.mark.parametrize("new_loop", LOOPS)
def test_a_closed_loop_leaves_nothing_behind(rust, new_loop, quick_collections):
    def abandon():
        loop = new_loop()
        loop.set_exception_handler(lambda *_: None)
        for seconds in 0.002, LONG:
            loop.create_task(rust.later(seconds, None))
        loop.run_until_complete(rust.later(0.001, None))
        loop.close()
        return weakref.ref(loop)

    def descriptors_after(count):
        loops, deadline = [abandon() for _ in range(count)], time.monotonic() + 20
        # A worker or a relay may be using one for a moment longer.
        while any(loop() for loop in loops) or rust.live_futures():
            assert time.monotonic() < deadline
            gc.collect()
            time.sleep(0.001)
        return len(os.listdir("/dev/fd"))

    before = descriptors_after(1)
    assert descriptors_after(8) <= before + 1
