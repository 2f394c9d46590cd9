"""Stands for `_probe` under `pytest --library`."""

import os

import dlbridge

dlbridge.load_as_module(__name__, os.environ["DLBRIDGE_PROBE_LIBRARY"])
