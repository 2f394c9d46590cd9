"""An executor's futures can be awaited in both languages, and take done-callbacks."""

import asyncio
import sys
import threading

import dlbridge
import dlbridge_probe as probe
import pytest
from support import run_python


def fail(error):
    raise error


def test_python_awaits_a_future_while_its_loop_runs():
    async def main():
        executor, gate, result = dlbridge.Executor(), threading.Event(), object()
        future = executor.submit(lambda: gate.wait(30) and result)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.01)
        asyncio.get_running_loop().call_later(0.005, gate.set)
        assert await asyncio.gather(future, asyncio.ensure_future(future)) == [result, result]
        assert await future is result
        assert await executor.submit(probe.count_up, 0) is not None
        assert await dlbridge.submit(divmod, 7, 2) == (3, 1)

    asyncio.run(main())


def test_a_failure_and_the_tasks_that_it_cancels_raise_the_same_object():
    async def main():
        executor, error = dlbridge.Executor(), KeyError("lost")
        futures = executor.submit(fail, error), executor.submit(int)
        assert await asyncio.gather(*futures, return_exceptions=True) == [error, error]
        assert futures[0].exception() is error and futures[1].cancelled()
        with pytest.raises(RuntimeError, match="StopIteration"):
            await dlbridge.submit(next, iter([]))

    asyncio.run(main())


def test_callbacks_run_in_order_before_the_next_task_or_at_once(monkeypatch):
    gate, log, unraisable = threading.Event(), [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda it: unraisable.append(it.exc_value))
    with dlbridge.Executor() as executor:
        future = executor.submit(lambda: gate.wait(30) and 7)
        future.add_done_callback(lambda done: log.append((done, done.result())))
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(lambda _: log.append("third"))
        executor.submit(log.append, "next").add_done_callback(lambda _: log.append("last"))
        gate.set()
    assert log == [(future, 7), "third", "next", "last"]
    assert [type(error) for error in unraisable] == [ZeroDivisionError]
    future.add_done_callback(log.append)
    assert log[-1] is future
    with pytest.raises(TypeError, match="must be callable, got int"):
        future.add_done_callback(3)


@pytest.mark.parametrize("is_library", [False, True])
def test_rust_awaits_a_future_and_adds_a_callback(is_library):
    module = dlbridge.load_module(probe.PLUGIN_PATH) if is_library else probe

    async def main():
        gate, log, error = threading.Event(), [], KeyError("lost")
        asyncio.get_running_loop().call_later(0.01, gate.set)
        assert await module.await_submitted(lambda: gate.wait(30) and 7, log.append) == 7
        assert log == [True]
        with pytest.raises(KeyError) as caught:
            await module.await_submitted(lambda: fail(error), bool)
        assert caught.value is error

    asyncio.run(main())


def test_a_forked_child_cannot_wait_and_the_exit_is_quiet():
    done = run_python(
        """
        import asyncio, os, time, warnings
        import dlbridge
        warnings.simplefilter("ignore", DeprecationWarning)
        future = dlbridge.Executor().submit(time.sleep, 0.3)
        future.add_done_callback(id)

        async def main():
            await future

        if os.fork() == 0:
            for attempt in lambda: asyncio.run(main()), lambda: future.add_done_callback(id):
                try:
                    attempt()
                except RuntimeError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert done.stdout == "the task stayed with the parent process\n" * 2
