"""A method takes the options of a function, in an extension and in a library alike."""

import sys
import threading
import time

import dlbridge
import dlbridge_probe
import numpy as np
import pytest
import torch


@pytest.fixture(params=["extension", "library"])
def probe(request):
    is_extension = request.param == "extension"
    return dlbridge_probe if is_extension else dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)


def test_a_getter_has_its_name_and_its_tensor_class(probe):
    gauge = probe.Gauge(2.5)
    assert type(gauge.levels) is np.ndarray and gauge.levels.tolist() == [2.5]
    assert not hasattr(gauge, "as_tensor")


def test_a_method_gives_callbacks_its_tensor_class(probe):
    assert probe.Gauge(1).show(lambda levels: type(levels) is torch.Tensor) is True


def test_a_method_holds_the_gil(probe):
    ticks, stop = [], threading.Event()

    def tick():
        while not stop.wait(0.001):
            ticks.append(time.monotonic())

    thread = threading.Thread(target=tick)
    thread.start()
    gauge, start = probe.Gauge(0), time.monotonic()
    gauge.sleep_held(0.6)
    stop.set()
    thread.join()
    ran_meanwhile = any(start + 0.25 < at < start + 0.55 for at in ticks)
    assert ran_meanwhile != getattr(sys, "_is_gil_enabled", lambda: True)()


def test_an_operator_declines_by_what_happened_and_not_by_the_words(probe):
    gauge, lookalike = probe.Gauge(0), "Gauge.__add__(): argument 'message' must be a str, got int"
    assert gauge.__add__(1) is NotImplemented
    with pytest.raises(TypeError, match="must be a str, got int"):
        gauge.__add__(lookalike)
    with pytest.raises(TypeError, match="takes at most"):
        gauge.__add__("one", "two")
