"""Ctrl-C is never lost, and never becomes another error."""

import _thread
import contextlib
import functools
import operator
import os
import signal
import sys
import threading

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from support import run_python


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def call_with_a_signal_pending(f, *args):
    """Only C runs between the signal and `f`, so Python has not yet run the handler."""
    calls = [_thread.interrupt_main, functools.partial(f, *args)]
    return list(map(operator.methodcaller("__call__"), calls))


@pytest.mark.parametrize(
    "f, args",
    [
        (probe.as_device, [torch.device("cpu")]),
        (probe.as_dtype, [torch.float32]),
        (probe.as_table, [{"key": None}]),
        (probe.sum_f32, [np.array(["text"])]),
        (probe.sum_f32, [torch.eye(2).to_sparse()]),
        (dlbridge.DataType("int8").__repr__, []),
        (dlbridge.DataType("int8").__eq__, [torch.int8]),
        (dlbridge.Dict(a=1).__repr__, []),
        (dlbridge.List([1]).__repr__, []),
        (dlbridge.convert_func(len).__repr__, []),
    ],
    ids=range(10),
)
def test_a_signal_at_each_place_where_a_conversion_or_a_message_looks_for_one(f, args):
    class SignalAgain:
        __del__ = staticmethod(_thread.interrupt_main)  # runs once the handler has returned

    def handler(*_):
        return SignalAgain() if next(checks_left) else interrupt()

    with contextlib.suppress(TypeError, ValueError):
        f(*args)  # the first call runs Python, to examine the classes
    signal.signal(signal.SIGINT, handler)
    for skipped in range(5):
        checks_left = iter(range(skipped, -1, -1))
        with pytest.raises(KeyboardInterrupt):
            with contextlib.suppress(TypeError, ValueError):
                call_with_a_signal_pending(f, *args)
            for _ in range(100):
                pass


def test_a_loop_of_builtin_callbacks_stops():
    tensors = iter([np.ones(1)] * 4)
    probe.fetch_tensors(tensors.__next__, 1)
    with pytest.raises(KeyboardInterrupt):
        call_with_a_signal_pending(probe.fetch_tensors, tensors.__next__, 3)
    assert len(list(tensors)) == 3


def test_an_interrupt_while_rust_formats_an_error_arrives_afterwards():
    class Slow(Exception):
        __str__ = interrupt

    def fail():
        raise Slow

    with pytest.raises(KeyboardInterrupt):
        probe.describe_error(fail)
        for _ in range(1000):
            pass


def test_an_interrupt_while_a_class_is_examined_does_not_decide_its_route():
    armed = [True]

    class Meta(type):
        def __getattribute__(cls, name):
            if name == "__module__" and armed and armed.pop():
                interrupt()
            return super().__getattribute__(name)

    thing = Meta("Thing", (), {})()
    with pytest.raises(KeyboardInterrupt):
        probe.echo(thing)
    assert probe.echo(thing) is thing


def test_an_interrupt_while_an_exception_is_made():
    class Interrupted(Exception):
        __init__ = interrupt

    dlbridge.register_error(Interrupted, "UNKNOWN")
    with pytest.raises(KeyboardInterrupt):
        probe.fail("Interrupted", "")


def test_an_interrupt_while_keys_are_compared():
    class Key:
        def __eq__(self, other):
            return False

        def __hash__(self):
            return interrupt() if self is armed else 0

    armed, key = None, Key()
    table = dlbridge.Dict({key: 1})
    armed = key
    with pytest.raises(KeyboardInterrupt):
        table.get(Key())


def test_an_interrupt_while_ml_dtypes_is_imported(monkeypatch):
    tensor = dlbridge.from_dlpack(torch.ones(2, dtype=torch.bfloat16))
    monkeypatch.delitem(sys.modules, "ml_dtypes", raising=False)
    monkeypatch.setattr(sys, "meta_path", [type("Finder", (), {"find_spec": interrupt})])
    with pytest.raises(KeyboardInterrupt):
        tensor.__array__()


def test_a_synchronous_task_does_not_keep_it_in_an_unread_future():
    executor = dlbridge.Executor(asynchronous=False)
    with pytest.raises(KeyboardInterrupt):
        executor.submit(interrupt)
    executor.wait()


def test_an_eager_call_that_has_failed_is_interrupted_while_it_waits():
    failing, done = threading.Event(), threading.Event()

    def task():
        failing.wait()
        done.wait(0.1)
        os.kill(os.getpid(), signal.SIGINT)
        done.wait()

    def f():
        dlbridge.submit(task)
        failing.set()
        raise KeyError

    with pytest.raises(KeyboardInterrupt):
        dlbridge.py_func(f, mode="eager")()
    done.set()


def test_a_tvm_ffi_function_that_polls_for_signals():
    run_python(
        """
        import _thread, functools, operator, signal
        import dlbridge, tvm_ffi.testing

        signal.signal(signal.SIGINT, signal.default_int_handler)
        poll = functools.partial(dlbridge.get_global_func("testing.run_check_signal"), 1)
        try:
            list(map(operator.methodcaller("__call__"), [_thread.interrupt_main, poll]))
        except KeyboardInterrupt as error:
            assert error.__context__ is None
        else:
            assert False
        """
    )
