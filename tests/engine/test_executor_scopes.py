"""The current executor belongs to an asyncio task or a greenlet, in Rust as in Python."""

import asyncio
import contextvars
import itertools
import weakref

import dlbridge_probe as probe
import pytest
from dlbridge import Executor, py_func, submit
from greenlet import getcurrent, greenlet


def is_asynchronous():
    """Python's answer, which Rust must share."""
    answer = Executor.current().asynchronous
    assert probe.executor_is_asynchronous() == answer
    return answer


@pytest.mark.parametrize("shared", [False, True])
def test_tasks_leave_their_blocks_in_any_order(shared):
    common = Executor()

    async def task(turns):
        assert not is_asynchronous()
        with common if shared else Executor() as own:
            for _ in range(turns):
                await asyncio.sleep(0)
                assert Executor.current() == own and is_asynchronous()
        await asyncio.sleep(0)
        assert not is_asynchronous()

    async def main():
        await asyncio.gather(*map(task, [3, 1, 5, 2]))

    asyncio.run(main())
    assert not is_asynchronous()


def test_a_task_inherits_a_block_until_that_ends():
    async def child(outer, inner):
        assert Executor.current() == inner
        await asyncio.sleep(0)
        assert Executor.current() == outer

    async def main():
        with Executor() as outer:
            with Executor() as inner:
                task = asyncio.create_task(child(outer, inner))
                await asyncio.sleep(0)
            assert not await asyncio.to_thread(is_asynchronous)
            await task

    asyncio.run(main())


def test_a_block_may_end_in_another_context():
    executor, context = Executor(), contextvars.Context()
    context.run(executor.__enter__)
    assert context.run(is_asynchronous) and not is_asynchronous()
    executor.__exit__(None, None, None)
    assert not context.run(is_asynchronous)


def in_a_block(f):
    with Executor():
        f()


def in_an_eager_call(f):
    py_func(f, mode="eager")()


def under_a_rust_guard(f):
    assert probe.apply_with_executor(f, True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_greenlets_leave_their_scopes_in_any_order(order):
    main = getcurrent()

    def pause():
        own = Executor.current()
        main.switch()
        assert Executor.current() == own and is_asynchronous()

    scopes = [greenlet(scope) for scope in (in_a_block, in_an_eager_call, under_a_rust_guard)]
    for scope in scopes:
        scope.switch(pause)
        assert not is_asynchronous()
    for index in order:
        scopes[index].switch()
        assert scopes[index].dead and not is_asynchronous()


def test_a_failed_task_fails_the_call_of_its_own_greenlet():
    main = getcurrent()

    def submit_a_failure():
        main.switch()
        submit({}.__getitem__, 0)

    def do_nothing():
        main.switch()

    guilty, innocent = greenlet(in_an_eager_call), greenlet(in_an_eager_call)
    guilty.switch(submit_a_failure)
    innocent.switch(do_nothing)
    with pytest.raises(KeyError):
        guilty.switch()
    innocent.switch()
    assert innocent.dead


def test_destructors_that_switch_greenlets_do_not_stop_deep_containers_from_being_freed():
    main = getcurrent()

    class Pause:
        def __del__(self):
            main.switch()

    def drop():
        array = probe.echo([Pause()])
        del array

    droppers = [greenlet(drop), greenlet(drop)]
    for dropper in droppers * 2:
        dropper.switch()
    marker = type("Marker", (), {})()
    chain, alive = marker, weakref.ref(marker)
    for _ in range(100):
        chain = probe.echo([chain])
    del marker, chain
    assert all(dropper.dead for dropper in droppers) and alive() is None
