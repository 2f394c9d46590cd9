"""Feeds Rust the items of an iterable. Extensions embed this, as they run without the package."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
else:
    Any = object

HELD = 2
"""What `push` says if Rust gets the item only with the next `flush`."""


def pump_of(iterable: Any, loop: Any) -> Callable[..., Awaitable[None]] | None:
    if getattr(type(iterable), "__aiter__", None):
        return Pump(aiter(iterable), loop).run
    if getattr(type(iterable), "__iter__", None):
        return Pump(Plain(iter(iterable)), loop).run
    return None


class Plain(AsyncIterator[Any]):
    """An ordinary iterator as an async one."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items

    async def __anext__(self) -> Any:
        try:
            return next(self.items)
        except StopIteration:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        # A file has `close` too, but is not ours to close.
        if isinstance(self.items, Generator):
            self.items.close()


class Pump:
    def __init__(self, items: AsyncIterator[Any], loop: Any) -> None:
        self.items, self.loop, self.has_run = items, loop, False

    async def run(
        self,
        room: Callable[[], Awaitable[int]],
        push: Callable[[Any], int],
        flush: Callable[[], None],
    ) -> None:
        from asyncio import get_running_loop, sleep

        self.has_run, next_item, loop_is_gone = True, self.items.__anext__, False
        try:
            count = await room()
            while count and (pushed := push(await next_item())):
                if pushed == HELD:
                    get_running_loop().call_soon(flush)
                count = count - 1 or await room()
            # Rust has stopped reading. Its cancellation is on its way, and must not hit the
            # iterator's clean-up. The limit is for an iterator that has swallowed it.
            await sleep(1)
        except StopAsyncIteration:
            pass
        except GeneratorExit:
            loop_is_gone = True
            raise
        finally:
            if not loop_is_gone:
                await close(self.items)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Closes an iterator that Rust has dropped before the task's first step."""
        items, loop = self.items, self.loop
        if not self.has_run and loop and not loop.is_closed() and not is_finalizing():
            loop.call_soon_threadsafe(lambda: loop.create_task(close(items)))


async def close(items: object) -> None:
    try:
        if hasattr(items, "aclose"):
            await items.aclose()
    except Exception as error:
        # Rust has stopped reading, so only the loop is left to tell.
        from asyncio import get_running_loop

        message = f"an error occurred while closing {items!r}, which Rust has dropped"
        get_running_loop().call_exception_handler({"message": message, "exception": error})
