"""Python callables, called from Rust on any thread."""

import functools
import gc
import threading
import time
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from support import run_python

APPLY = [probe.apply, probe.apply_held, probe.apply_on_thread]


class Adder:
    def __call__(self, a, b):
        return a + b

    def add(self, a, b):
        return a + b


@pytest.mark.parametrize("apply", APPLY)
@pytest.mark.parametrize(
    "add",
    [lambda a, b: a + b, Adder(), Adder().add, int.__add__, functools.partial(Adder.add, None)],
    ids=["lambda", "instance", "method", "slot", "partial"],
)
def test_any_callable_is_a_function(apply, add):
    assert apply(add, 1, 2) == 3


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match=r"apply\(\): argument 'f' must be callable, got int"):
        probe.apply(3)
    with pytest.raises(TypeError, match="argument 'f' must be callable, got str"):
        dlbridge.convert_func("f")


def test_a_callback_runs_on_the_calling_thread():
    assert probe.apply(threading.get_ident) == threading.get_ident()
    assert probe.apply_on_thread(threading.get_ident) != threading.get_ident()


def test_callbacks_nest_across_threads():
    def descend(depth):
        return (
            0
            if depth == 0
            else 1 + (probe.apply, probe.apply_on_thread)[depth % 2](descend, depth - 1)
        )

    assert descend(40) == 40


def test_rust_stores_a_callback_and_lets_it_go():
    callback = Adder()
    alive = weakref.ref(callback)
    probe.store(callback)
    del callback
    assert probe.apply_on_thread(probe.stored(), 1, 2) == 3
    probe.store(None)
    assert alive() is None


def test_clones_are_called_from_many_threads_at_once():
    results = probe.repeat_on_threads(lambda thread, i: thread * 1000 + i, 8, 200)
    assert results == [[thread * 1000 + i for i in range(200)] for thread in range(8)]


def test_a_native_thread_keeps_its_thread_state_until_it_ends():
    local, alive = threading.local(), []

    def count(thread, i):
        if i == 0:
            local.marker, local.count = Adder(), 0
            alive.append(weakref.ref(local.marker))
        local.count += 1
        return local.count

    assert probe.repeat_on_threads(count, 2, 3) == [[1, 2, 3]] * 2
    assert [marker() for marker in alive] == [None, None]


@pytest.mark.parametrize("apply", APPLY)
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_tensors_reach_a_callback_as_the_same_object(apply, ones):
    x = ones(3)
    assert apply(lambda seen: seen is x, x)
    assert apply(lambda seen: seen, x) is x


@pytest.mark.parametrize("apply", APPLY)
def test_the_first_tensor_decides_the_kind(apply):
    array, tensor = np.ones(2), torch.ones(2)

    def kinds(*args):
        return [type(arg) for arg in args]

    assert apply(kinds, array, tensor) == [np.ndarray] * 2
    assert apply(kinds, 1, tensor, array) == [int, torch.Tensor, torch.Tensor]
    assert apply(dlbridge.convert_func(kinds), tensor, array) == [torch.Tensor] * 2
    assert apply(dlbridge.convert_func(kinds, tensor_cls=np.ndarray), tensor) == [np.ndarray]
    assert type(apply(lambda x: array, tensor)) is torch.Tensor
    assert type(apply(lambda: array)) is dlbridge.Tensor


def test_one_call_does_not_fix_the_kind_of_a_converted_function():
    f = dlbridge.convert_func(lambda x: type(x))
    assert [probe.apply(f, ones(1)) for ones in (np.ones, torch.ones)] == [np.ndarray, torch.Tensor]
    assert probe.lend(f) is dlbridge.Tensor


@pytest.mark.parametrize("cls", [None, np.ndarray, torch.Tensor])
def test_a_callback_may_keep_its_argument(cls):
    kept = []
    for _ in range(20):
        probe.lend(dlbridge.convert_func(kept.append, tensor_cls=cls))
    assert {type(x) for x in kept} == {cls or dlbridge.Tensor}
    assert [np.from_dlpack(x).tolist() for x in kept] == [[0, 1, 2, 3]] * 20


def test_a_fresh_closure_at_every_step_is_not_kept():
    alive = []
    gc.disable()
    try:
        for _ in range(100):
            captured = np.ones(3)
            alive.append(weakref.ref(captured))
            probe.apply(dlbridge.convert_func(lambda captured=captured: None))
        del captured
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


def test_results_are_released_during_a_long_native_loop():
    alive, most = weakref.WeakValueDictionary(), 0

    def step(x):
        nonlocal most
        result = np.from_dlpack(x) + 1
        alive[id(result)] = result
        most = max(most, len(alive))
        return result

    probe.stream_tensors(step, 5000, 4)
    assert (most, len(alive)) == (1, 0)


def test_a_million_callbacks_with_new_tensors_keep_memory_flat():
    run_python("""
        import resource, dlbridge_probe as probe
        def peak_mib():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        probe.stream_tensors(lambda x: (x, object()), 1000, 16)
        before = peak_mib()
        probe.stream_tensors(lambda x: (x, object()), 1_000_000, 16)
        assert peak_mib() - before < 4
    """)


DROPPED = {
    "array": (lambda: np.ones(3), lambda x: x),
    "torch": (lambda: torch.ones(3), lambda x: x),
    "capsule": (lambda: np.ones(3), lambda x: x.__dlpack__()),
    "callback": (Adder, lambda x: x),
}


@pytest.mark.parametrize("drop", [probe.drop_on_thread, probe.drop_on_thread_held])
@pytest.mark.parametrize("kind", DROPPED)
def test_the_last_reference_can_go_on_a_native_thread(drop, kind):
    make, give = DROPPED[kind]
    holder = [make()]
    alive = weakref.ref(holder[0])
    drop(lambda: give(holder.pop()))
    probe.sleep(0)
    assert not holder and alive() is None


@pytest.mark.parametrize("drop", [probe.drop_on_thread, probe.drop_on_thread_held])
def test_an_error_can_go_on_a_native_thread(drop):
    alive = []

    class Tracked(Exception):
        def __init__(self):
            alive.append(weakref.ref(self))

    def fail():
        raise Tracked

    drop(fail)
    probe.sleep(0)
    assert [reference() for reference in alive] == [None]


def test_a_deferred_release_needs_no_further_call():
    array = np.ones(3)
    alive = weakref.ref(array)
    probe.drop_later(array, 0.05)
    del array
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None
