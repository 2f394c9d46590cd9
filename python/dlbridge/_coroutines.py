"""The rest of a call of a `py_func` whose function has returned something to await."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import os
import sys
import weakref
from collections.abc import Awaitable, Coroutine
from typing import Any

from . import _native

Home = tuple[asyncio.AbstractEventLoop, contextvars.Context]

# Where each operation was made, for the callers that know only its token.
_homes: weakref.WeakKeyDictionary[_native.PyFunc, Home] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_homes.clear)


def remember_home(operation: _native.PyFunc) -> None:
    if loop := asyncio._get_running_loop():
        _homes[operation] = loop, contextvars.copy_context()


def complete(
    operation: _native.PyFunc,
    awaitable: Awaitable[Any],
    asynchronous: bool | None,
    cls: type | None,
) -> Coroutine[Any, Any, Any]:
    """Awaits and checks the result, in a new executor unless `asynchronous` is None."""

    async def plainly() -> Any:
        return operation.check(await awaitable, cls)

    async def in_executor(executor: _native.Executor) -> Any:
        with executor:
            try:
                result = await awaitable
            finally:
                await _drained(executor)
        return operation.check(result, cls)

    call = plainly() if asynchronous is None else in_executor(_native.Executor(asynchronous))
    if isinstance(awaitable, Coroutine):
        # A call that is cancelled before its first step never reaches the user's coroutine.
        weakref.finalize(call, awaitable.close).atexit = False
    return call


async def _drained(executor: _native.Executor) -> None:
    """Leaves the end of the executor's block nothing to hold up the event loop for."""
    if executor._has_been_used():
        try:
            await executor.submit(int)
        except Exception:
            # The end of the block reports the failure that cancelled this task.
            return


def wait(operation: _native.PyFunc, call: Coroutine[Any, Any, Any], home: Home | None) -> Any:
    """Runs `call` for a caller that does not await: on its own loop, or else on a new one."""
    try:
        return _run(call, home or _homes.get(operation))
    except BaseException:
        if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
            call.close()
        raise


def _run(call: Coroutine[Any, Any, Any], home: Home | None) -> Any:
    here = asyncio._get_running_loop()
    if home and home[0] is not here and home[0].is_running():
        return _native._wait_on(home[0], home[1].copy(), call)
    if here:
        raise RuntimeError(
            "an async py_func cannot be waited for on the thread of a running event loop; "
            "have Rust use call_async, or call it from another thread"
        )
    if sys.version_info < (3, 11):
        return asyncio.run(call)
    # With a factory, the thread's current loop stays as it is.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(call)
