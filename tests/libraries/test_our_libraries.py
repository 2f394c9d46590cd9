"""A Rust library, loaded by dlbridge, behaves as the same code does in an extension."""

import gc
import inspect
import os
import shutil
import sys
import sysconfig
import threading
import time
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from libraries.toolchain import run, run_alone


@pytest.fixture(scope="module")
def library():
    return dlbridge.load_module(probe.PLUGIN_PATH)


def test_it_lists_functions_and_classes(library):
    assert {"greet", "renamed", "Counter", "Witness"} <= set(dir(library))
    # The extension's module leaves this exception class out on purpose.
    assert set(dir(library)) - set(dir(probe)) == {"Unlisted"}
    assert not any(name.startswith("_") for name in dir(library))
    assert repr(library) == f"<dlbridge.Module 'plugin' from {probe.PLUGIN_PATH!r}>"


def test_signatures_and_docs_are_the_extensions(library):
    for name in set(dir(library)) - {"Unlisted", "Witness"}:
        loaded, built_in = getattr(library, name), getattr(probe, name)
        assert (loaded.__name__, loaded.__doc__) == (built_in.__name__, built_in.__doc__)
        if inspect.isbuiltin(built_in):
            assert inspect.signature(loaded) == inspect.signature(built_in)


def test_keywords_and_their_errors(library):
    assert library.greet(times=2, name="a", greeting="b") == "b, ab, a"
    with pytest.raises(TypeError, match=r"greet\(\) got an unexpected keyword argument 'x'"):
        library.greet("a", x=1)
    with pytest.raises(TypeError, match=r"greet\(\): argument 'name' must be a str, got int"):
        library.greet(1)


def test_tensors_come_back_in_the_callers_kind(library):
    x = torch.arange(3.0)
    assert library.echo(x) is x
    assert type(library.copy_of(x)) is torch.Tensor
    assert library.lend(type) is dlbridge.Tensor
    assert library.lend_as_numpy(type, x)[0] is np.ndarray


def test_read_only_and_aliasing_rules_hold_across_the_boundary(library):
    x = np.ones(3, np.float32)
    with pytest.raises(ValueError, match="overlaps a tensor that is borrowed"):
        probe.while_reading(x, lambda _: library.fill_f32(x, 2))
    x.flags.writeable = False
    with pytest.raises(TypeError, match="read-only"):
        library.fill_f32(x, 2)
    assert library.sum_f32(x) == 3


@pytest.mark.parametrize("name", ["apply", "apply_on_thread"])
def test_an_exception_is_the_same_object(library, name):
    error = KeyboardInterrupt()

    def fail():
        raise error

    with pytest.raises(KeyboardInterrupt) as raised:
        getattr(library, name)(fail)
    assert raised.value is error


def test_a_panic_is_an_exception(library):
    with pytest.raises(dlbridge.PanicError, match="the probe panicked"):
        library.panic()


def test_its_functions_stay_native_as_arguments(library):
    assert probe.echo(library.greet) is library.greet
    assert probe.apply_on_thread(library.greet, "a", "b") == "b, a"


def test_classes(library):
    counter = library.Counter(start=1)
    counter.count = 40
    assert (counter.add(amount=2), library.count_of(counter)) == (42, 42)
    assert type(library.make_counter(1)) is library.Counter
    assert library.Parent(counter).child is counter
    assert str(inspect.signature(counter.add)) == "(amount=1)"


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="there is no GIL")
@pytest.mark.parametrize(("name", "others_run"), [("sleep", True), ("sleep_held", False)])
def test_hold_gil(library, name, others_run):
    ticks, stop = [], threading.Event()

    def tick():
        while not stop.is_set():
            ticks.append(None)
            time.sleep(0.001)

    thread, sleep = threading.Thread(target=tick), getattr(library, name)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the GIL then moves only when it is let go
    try:
        thread.start()
        before = len(ticks)
        sleep(0.5)
        assert (len(ticks) > before) == others_run
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()


def test_any_path_to_it_gives_the_same_module(library, tmp_path, monkeypatch):
    (tmp_path / "link.so").symlink_to(probe.PLUGIN_PATH)
    monkeypatch.chdir(tmp_path)
    assert dlbridge.load_module("link.so") is dlbridge.load_module(Path("link.so")) is library


def test_objects_outlive_the_module_and_the_file(tmp_path):
    path = shutil.copy(probe.PLUGIN_PATH, tmp_path / "copy.so")
    module = dlbridge.load_module(path)
    adder, counter = module.make_adder(1), module.Counter(3)
    del module
    os.remove(path)
    gc.collect()
    assert (adder(1), counter.add()) == (2, 4)


ALONE = f"""
    import array, inspect, dlbridge
    library = dlbridge.load_module({probe.PLUGIN_PATH!r})
    assert library.sum_f32(x=array.array("f", [1, 2])) == 3
    assert library.apply_on_thread(lambda n: library.Counter(n).add(), 1) == 2
    assert str(inspect.signature(library.apply)) == "(f, *args)"
    error = OSError()
    def fail():
        raise error
    try:
        library.apply_on_thread(fail)
    except OSError as raised:
        assert raised is error and "libtvm" not in open("/proc/self/maps").read()
        print(sys.version_info.minor)
"""


def test_it_needs_no_other_package(only_dlbridge):
    assert int(run_alone(ALONE, only_dlbridge)) == sys.version_info.minor


def test_a_rust_host(rust_host):
    run(rust_host, "ours", probe.PLUGIN_PATH)
