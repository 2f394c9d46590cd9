"""Starts tasks and loops. Extensions embed this, as they run without the package."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Coroutine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
else:
    Any = object

Task: Any = asyncio.Task

if (3, 12) <= sys.version_info < (3, 12, 5):

    class Task(asyncio.Task):
        def get_coro(self) -> Any:
            # The inherited method crashes once an eager task has ended.
            return self._coro


def start(loop: Any, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Makes the first step at once if it may, which saves the loop one round or two."""
    if sys.version_info < (3, 12) or loop.get_task_factory() or hasattr(loop, "_nest_patched"):
        return loop.create_task(coroutine)
    task = Task.__new__(Task)
    try:
        task.__init__(coroutine, loop=loop, eager_start=True)
    except BaseException:
        # Ctrl-C is raised here and also kept by the task, which logs it unless it is read.
        if task.done():
            task.exception()
        raise
    return task


def run_on_thread(loop: asyncio.AbstractEventLoop) -> None:
    def serve() -> None:
        while not loop.is_closed():
            # What a task raises goes to its caller, and must not stop the others.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="dlbridge-loop", daemon=True).start()
