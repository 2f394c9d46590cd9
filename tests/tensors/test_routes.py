"""The other tests run with and without `DLBRIDGE_PORTABLE`; these show that it takes effect."""

import os
import sys

import dlbridge_probe as probe
import numpy as np
import torch
from tensors.kinds import OLD_TORCH

PORTABLE = os.environ.get("DLBRIDGE_PORTABLE", "") not in ("", "0")


def test_only_the_portable_route_calls_torchs_methods(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.Tensor, "is_neg", lambda t: asked.append(t))
    assert probe.sum_f32(torch.ones(2)) == 2
    assert bool(asked) == (PORTABLE or OLD_TORCH)


def test_only_the_portable_route_exports_a_numpy_array():
    x, counts = np.ones(2), []
    for argument in np.ones(2), x:
        probe.stream_around(argument, lambda: counts.append(sys.getrefcount(x)))
    # The loop and the call refer to it anyway. An export adds two references.
    assert (counts[1] - counts[0] > 2) == PORTABLE
