"""The test extension of dlbridge, written on its public, safe API."""

import os

if "DLBRIDGE_PROBE_LIBRARY" in os.environ:
    from ._library import *  # noqa: F403
    from ._library import Ledger

    def __getattr__(name):
        """The functions that are written with PyO3 still come from the extension."""
        if not (name.startswith("plain_") or name == "start_event_loop"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module("._probe", __name__), name)

else:
    from ._probe import *  # noqa: F403
    from ._probe import Ledger

PLUGIN_PATH = os.path.join(os.path.dirname(__file__), "plugin.so")
"""The same functions as a plain shared library, with no Python in it."""


class TaggedLedger(Ledger):
    """A Python subclass that a stored pickle can name."""
