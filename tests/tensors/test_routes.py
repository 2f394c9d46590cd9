"""The other tests run with and without `DLBRIDGE_PORTABLE`; these show which route is taken."""

import os
import sys

import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from dlbridge._native import _route_of
from support import run_python
from tensors.kinds import OLD_TORCH

PORTABLE = os.environ.get("DLBRIDGE_PORTABLE", "") not in ("", "0")


def test_only_the_portable_route_calls_torchs_methods(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.Tensor, "is_neg", lambda t: asked.append(t))
    assert probe.sum_f32(torch.ones(2)) == 2
    assert bool(asked) == (PORTABLE or OLD_TORCH)


def test_only_the_portable_route_exports_a_numpy_array():
    x, counts = np.ones(2), []

    def count():
        counts.append(sys.getrefcount(x))

    # How often an argument is referred to depends on the Python, so a built-in shows it.
    next(iter(count, None), x)
    probe.stream_around(x, count)
    assert (counts[1] > counts[0]) == PORTABLE


def test_the_route_is_named():
    assert (_route_of(np.ones(2)) == "array struct") != PORTABLE
    assert (_route_of(torch.ones(2)) == "C shim") != (PORTABLE or OLD_TORCH)
    assert _route_of(b"") == "buffer protocol"
    with pytest.raises(TypeError, match="int is no tensor"):
        _route_of(1)


@pytest.mark.parametrize(
    ("package", "tuned", "lie"),
    [
        (
            "numpy",
            "array struct",
            "class Odd(numpy.ndarray): dtype = None\n"
            "numpy.zeros = lambda *args: numpy.ones(*args).view(Odd)",
        ),
        ("torch", "C shim", "torch.Tensor._cdata = 0"),
    ],
    ids=["numpy", "torch"],
)
def test_a_route_that_fails_its_check_is_not_taken(package, tuned, lie):
    run_python(
        f"import {package}, dlbridge._native, dlbridge_probe as probe\n{lie}\n"
        f"x = {package}.ones(3, dtype={package}.float32)\n"
        f"assert probe.sum_f32(x) == 3 and dlbridge._native._route_of(x) != {tuned!r}\n"
        "assert probe.apply(lambda _, y: y.sum(), x, probe.copy_of(b'ab')) == 195"
    )


def test_a_mode_can_call_rust_while_the_first_tensor_comes_in():
    run_python("""
        import dlbridge_probe as probe, torch

        class Check(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, f, types, args=(), kwargs=None):
                result = f(*args, **(kwargs or {}))
                if type(result) is torch.Tensor and result.dtype == torch.float32:
                    probe.sum_f32(result.detach())
                return result

        x = torch.ones(3)
        with Check():
            assert probe.sum_f32(x) == 3
    """)
