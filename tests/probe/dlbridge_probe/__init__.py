"""The test extension of dlbridge, written on its public, safe API."""

import os

from ._probe import *  # noqa: F403
from ._probe import Ledger

PLUGIN_PATH = os.path.join(os.path.dirname(__file__), "plugin.so")
"""The same functions as a plain shared library, with no Python in it."""


class TaggedLedger(Ledger):
    """A Python subclass that a stored pickle can name."""
