"""Rust's streams are async iterators in Python, and Python's async iterables are Rust's streams."""

import asyncio
import collections.abc
import contextlib
import contextvars
import gc
import itertools
import threading
import time
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from support import run_python

AHEAD = 128


@pytest.fixture(params=["extension", "library"])
def module(request):
    return probe if request.param == "extension" else dlbridge.load_module(probe.PLUGIN_PATH)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


async def collect(items):
    return [item async for item in items]


async def each(items):
    for item in items:
        yield item


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def endless(log, make=lambda index: ("", index)):
    try:
        for index in itertools.count():
            log.append(index)
            yield make(index)
    finally:
        await asyncio.sleep(0)
        log.append("closed")


def test_a_stream_is_an_async_iterator_that_stays_at_its_end(module):
    async def main():
        numbers = module.count_up_async(1000)
        assert isinstance(numbers, collections.abc.AsyncIterator)
        assert await asyncio.create_task(anext(numbers)) == 0
        assert await collect(numbers) == list(range(1, 1000))
        assert await anext(numbers, "over") == "over"
        assert await collect(module.count_up_async(0)) == []
        assert await anext(module.count_up_async(1)) == 0

    run(main())


@pytest.mark.parametrize("like", [np.zeros(3), torch.zeros(3)])
def test_items_convert_as_the_result_would(module, like):
    async def main():
        lists, count = await module.zeros_async(like)
        return await collect(lists), count

    lists, count = run(main())
    assert [(type(x), len(x)) for (x,) in lists] == [(type(like), n) for n in range(count)]
    assert type(lists[0]) is (list if module is probe else dlbridge.Array)


def test_a_stream_runs_ahead_only_as_far_as_its_reader_is_quick(module):
    async def main():
        ticker = module.Ticker()
        ticks = aiter(ticker)
        await asyncio.sleep(0.02)
        assert ticker.made == 0
        for count in range(1, 2000):
            await anext(ticks)
            assert ticker.made <= count + AHEAD
        slow = module.Ticker()
        async for tick in slow.ticks(0.015):
            if tick == 2:
                await asyncio.sleep(0.1)
                return slow.made

    assert run(main()) <= 4


def test_closing_freeing_and_cancelling_drop_the_stream(module):
    async def main():
        ticker = module.Ticker()
        for taken in 0, 1, 200:
            ticks = ticker.ticks(0)
            for _ in range(taken):
                await anext(ticks)
            assert ticker.alive == 1
            await ticks.aclose()
            assert ticker.alive == 0 and await collect(ticks) == []
            await ticks.aclose()

        async for _ in ticker:
            break
        await eventually(lambda: ticker.alive == 0)

        async def read(pause):
            async for _ in ticker.ticks(pause):
                time.sleep(0.001)

        # Even a stream that is always ready lets the loop run.
        for pause in 0, 100:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(read(pause), 0.01)
            await eventually(lambda: ticker.alive == 0)

        ticks = ticker.ticks(100)
        reader = asyncio.create_task(collect(ticks))
        await asyncio.sleep(0.005)
        await ticks.aclose()
        assert await reader == []

    run(main())


def test_no_item_is_lost_when_a_read_is_cancelled(module):
    async def main():
        ticks, seen, cancelled = module.Ticker().ticks(0.001), [], 0
        for rounds in itertools.cycle(range(4)):
            read = asyncio.create_task(anext(ticks))
            for _ in range(rounds):
                await asyncio.sleep(0.0005 * (rounds == 3))
            read.cancel()
            try:
                seen.append(await read)
            except asyncio.CancelledError:
                cancelled += 1
            if len(seen) == 30:
                return seen, cancelled

    seen, cancelled = run(main())
    assert seen == list(range(30)) and cancelled


def test_tasks_and_loops_can_share_a_stream(module):
    async def in_tasks(numbers):
        return itertools.chain(*await asyncio.gather(*(collect(numbers) for _ in range(3))))

    numbers, seen = module.count_up_async(3000), []
    seen.append(run(anext(numbers)))
    threads = [threading.Thread(target=lambda: seen.extend(run(in_tasks(numbers)))) for _ in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(3000))


def test_an_error_is_an_item_and_a_panic_is_the_last(module, capfd):
    error, stop = KeyError("one"), StopAsyncIteration()

    async def f(index):
        if index in (1, 2):
            raise [error, stop][index - 1]
        return None if index == 4 else index

    async def main():
        results = module.results_async(f, 9)
        return [await asyncio.gather(anext(results), return_exceptions=True) for _ in range(6)]

    [zero], [one], [two], [three], [four], [five] = run(main())
    assert (zero, one, three) == (0, error, 3)
    assert type(two) is RuntimeError and two.__cause__ is stop
    assert (type(four), type(five)) == (dlbridge.PanicError, StopAsyncIteration)
    assert "a result" in capfd.readouterr().err


def test_any_iterable_is_a_stream(module):
    class Countdown:
        left = 4

        def __aiter__(self):
            return self

        async def __anext__(self):
            await asyncio.sleep(0)
            self.left -= 1
            if self.left < 0:
                raise StopAsyncIteration
            return self.left

    for items, total in [
        (each(range(3000)), 4498500),
        (each([]), 0),
        (Countdown(), 6),
        (probe.count_up_async(300), 44850),
        ([1, 2], 3),
        ((n for n in range(4)), 6),
    ]:
        assert run(module.sum_items_async(items)) == total
    with pytest.raises(TypeError, match="argument 'items' must be an async iterable, got int"):
        run(module.sum_items_async(3))


def test_a_generator_runs_on_its_loop_and_in_the_callers_context(module):
    variable = contextvars.ContextVar("variable")

    async def items(loop):
        token = variable.set(variable.get() + 1)
        try:
            assert asyncio.get_running_loop() is loop
            yield variable.get()
            await asyncio.sleep(0.001)
            yield variable.get()
        finally:
            variable.reset(token)

    async def main():
        variable.set(20)
        return await module.sum_items_async(items(asyncio.get_running_loop()))

    assert run(main()) == 42


def test_a_generators_error_comes_after_its_items_as_the_same_object(module):
    error, kept = KeyError("torn"), object()

    async def items():
        yield "a", kept
        yield "b"
        yield "c", kept
        raise error

    first, misfit, third, last = run(module.outcomes_async(items(), 9))
    assert (tuple(first), tuple(third), last) == (("a", kept), ("c", kept), "'torn'")
    assert misfit.startswith("outcomes_async(): argument 'items'[1] must be")

    async def numbers():
        yield 1
        raise error

    with pytest.raises(KeyError) as caught:
        run(module.sum_items_async(numbers()))
    assert caught.value is error


def test_a_generator_is_read_ahead_boundedly_and_closed_when_rust_drops_it(module):
    async def main():
        for count, pause, most in [(0, 0, 1), (3, 0.015, 5), (40, 0, 40 + AHEAD)]:
            log = []
            items = endless(log)
            await anext(items)
            assert len(await module.outcomes_async(items, count, pause)) == count
            await eventually(lambda log=log: log[-1] == "closed")
            assert len(log) - 1 <= most

        # Even a generator that never waits lets the loop run.
        log = []
        items = endless(log, int)
        await anext(items)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(module.sum_items_async(items), 0.02)
        await eventually(lambda: log[-1] == "closed")

    run(main())


def test_a_generator_that_swallows_the_cancellation_is_closed_too():
    async def stubborn():
        while True:
            yield "", 0
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(100)

    async def main():
        items = stubborn()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(probe.outcomes_async(items, 2), 0.05)
        await eventually(lambda: items.ag_frame is None)

    run(main())


def test_an_error_in_closing_goes_to_the_loop(module):
    async def items():
        try:
            while True:
                yield "", 0
        finally:
            raise OSError("stuck")

    async def main():
        reports = []
        asyncio.get_running_loop().set_exception_handler(lambda _, it: reports.append(it))
        await module.outcomes_async(items(), 1)
        await eventually(lambda: reports)
        return reports[0]["exception"]

    assert str(run(main())) == "stuck"


def test_tensors_pass_through_both_directions_and_are_released(module):
    sent = []

    def tensor(index):
        x = np.full(2, index, np.float32)
        sent.append(weakref.ref(x))
        return x

    async def main():
        log = []
        doubled = module.doubled_async(endless(log, tensor))
        for index in range(300):
            assert np.from_dlpack(await anext(doubled)).tolist() == [2 * index] * 2
        await doubled.aclose()
        await eventually(lambda: log[-1] == "closed")

    run(main())
    deadline = time.monotonic() + 10
    while any(x() is not None for x in sent):
        assert time.monotonic() < deadline
        gc.collect()


def test_streams_cross_between_native_callers_and_others_get_an_error(module):
    assert run(module.doubled_by_function(200)) == 39800
    with pytest.raises(TypeError, match="this is an async stream, and cannot be called"):
        module.call_stream()


@pytest.mark.parametrize("source", ["probe", "dlbridge.load_module(probe.PLUGIN_PATH)"])
def test_a_closed_loop_a_fork_and_the_exit_end_cleanly(source):
    done = run_python(
        f"""
        import asyncio, os, threading, warnings
        import dlbridge, dlbridge_probe as probe
        module = {source}
        warnings.simplefilter("ignore", DeprecationWarning)

        async def stalled():
            yield dlbridge.from_dlpack(memoryview(bytes(4)).cast("f"))
            await asyncio.sleep(100)

        async def begin():
            doubled = module.doubled_async(stalled())
            await anext(doubled)
            return doubled

        async def attempt(items):
            try:
                return await anext(items)
            except RuntimeError as error:
                return error

        loop = asyncio.new_event_loop()
        doubled = loop.run_until_complete(begin())
        loop.close()
        print(asyncio.run(attempt(doubled)), flush=True)

        begun, fresh = module.count_up_async(1000), module.count_up_async(1000)
        asyncio.run(attempt(begun))
        if os.fork() == 0:
            print(asyncio.run(attempt(begun)), asyncio.run(attempt(fresh)), sep="\\n", flush=True)
            del begun
            os._exit(0)
        assert os.wait()[1] == 0
        print(asyncio.run(attempt(begun)))

        async def ones():
            while True:
                busy.set()
                yield 1

        async def forever():
            async def read():
                async for _ in module.Ticker():
                    pass
            await asyncio.gather(read(), module.sum_items_async(ones()))

        def serve():
            try:
                asyncio.run(forever())
            except BaseException:
                pass

        busy = threading.Event()
        threading.Thread(target=serve, daemon=True).start()
        busy.wait()
        """
    )
    assert done.stdout.splitlines() == [
        "the event loop is closed",
        "the stream was started before this process was forked",
        "0",
        "1",
    ]
