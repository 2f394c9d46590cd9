"""Connects a mailbox to its loop. Extensions embed this, as they run without the package."""

import math
import weakref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
else:
    Any = object


class Tether(int):
    """A descriptor's number, which the loop lets go of when it closes.

    The listener may outlive that: the traceback of a Ctrl-C or a `sys.exit()` can hold it.
    """

    listener: weakref.ReferenceType[Any]

    def __del__(self) -> None:
        listener = self.listener()
        # Some loops keep only a copy of the number.
        if listener is not None and listener.event_loop.is_closed():
            listener.close()


def connect(listener: Any, descriptor: int) -> None:
    """Has the loop own the listener, and watch `descriptor` unless that is negative."""
    tether = Tether(descriptor)
    tether.listener = weakref.ref(listener)
    if descriptor < 0:
        listener.event_loop.call_later(math.inf, lambda: (listener, tether))
    else:
        listener.event_loop.add_reader(tether, listener)
