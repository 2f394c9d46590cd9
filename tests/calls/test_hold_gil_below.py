"""A function with `hold_gil_below` keeps the GIL just while its tensors are small."""

import asyncio
import sys
import threading

import dlbridge
import dlbridge_probe
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

SMALL = 10

pytestmark = pytest.mark.skipif(
    not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="there is no GIL to keep"
)


@pytest.fixture(params=["extension", "library", "library with builtins"])
def probe(request):
    """The probe, with a thread that calls its `tick` whenever it can get the GIL."""
    module = dlbridge_probe
    if request.param != "extension":
        builtins = request.param != "library"
        module = dlbridge.load_module(dlbridge_probe.PLUGIN_PATH, builtins=builtins)
    stop = threading.Event()

    def keep_ticking():
        while not stop.wait(0.001):
            module.tick()

    thread = threading.Thread(target=keep_ticking)
    thread.start()
    yield module
    stop.set()
    thread.join()


def keeps_gil(wait, *args):
    return not wait(0.02, *args)


def releases_gil(wait, *args):
    return wait(30.0, *args)


def floats(count):
    return np.ones(count, np.float32)


KINDS = {
    "numpy": floats,
    "strided": lambda count: floats(2 * count)[::2],
    "torch": torch.ones,
    "parameter": lambda count: torch.nn.Parameter(torch.ones(count), requires_grad=False),
    "jax": jnp.ones,
    "native": lambda count: dlbridge.from_dlpack(floats(count)),
    "buffer": lambda count: memoryview(floats(count)),
    "pandas": lambda count: pd.Series(floats(count)),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_the_limit_is_exact_for_every_kind(probe, make):
    for wait in probe.waits_with_views, probe.waits_with_converted, probe.Waiter().wait:
        assert keeps_gil(wait, make(SMALL - 1))
        assert releases_gil(wait, make(SMALL))


def test_the_tensors_are_added_up(probe):
    assert keeps_gil(probe.waits_with_views, *[floats(1) for _ in range(SMALL - 1)])
    assert releases_gil(probe.waits_with_views, *[floats(1) for _ in range(SMALL)])


@pytest.mark.parametrize("name", ["waits_with_nested", "waits_with_any"])
def test_tensors_in_containers_count(probe, name):
    wait = getattr(probe, name)
    assert keeps_gil(wait, {"a": [floats(4)], "b": [torch.ones(5)]})
    assert releases_gil(wait, {"a": [floats(4)], "b": [torch.ones(5), floats(1)]})


def test_a_huge_broadcast_does_not_wrap_around(probe):
    huge = torch.ones(1).expand(2**57)
    assert releases_gil(probe.waits_with_views, *[huge] * 128)


def test_what_is_not_counted_is_taken_for_large(probe):
    assert releases_gil(probe.waits_with_any, dlbridge.List([floats(1)]))
    assert releases_gil(probe.waits_with_any, dlbridge.move(floats(1)))
    assert releases_gil(probe.waits_with_converted, [1.0] * SMALL)


def test_a_call_without_tensors_is_small(probe):
    assert keeps_gil(probe.waits_with_any, "text")
    assert keeps_gil(probe.waits_with_converted, 1.5)


def test_an_async_function_is_polled_likewise(probe):
    def wait(*args):
        return asyncio.run(probe.waits_async(*args))

    assert keeps_gil(wait, floats(SMALL - 1))
    assert releases_gil(wait, floats(SMALL))


@pytest.mark.parametrize("out", [None, lambda x, seconds: dlbridge.Spec(x.dtype, x.shape)])
def test_an_op_counts_its_outputs_too(probe, out):
    op = dlbridge.op(probe.waits_into, out)

    def wait(seconds, x):
        return op(x, seconds=seconds).all()

    assert keeps_gil(wait, floats(SMALL - 1))
    assert releases_gil(wait, floats(SMALL))
