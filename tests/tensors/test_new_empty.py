"""`new_empty`: a result on its input's device, from that framework's allocator.

The real frameworks allocate on the CPU here, and their capsules are relabelled as another device's.
"""

import glob
import sys
import types

import dlbridge
import dlbridge_probe as probe
import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from tensors import handmade
from tensors.handmade import CUDA, CUDA_HOST, OPENCL, ROCM, Pool, Producer, Source, table_class

SIDE, EXT_DEV = 0x5000, 12
SIDES = {"extension": probe, "library": dlbridge.load_module(probe.PLUGIN_PATH)}

pytestmark = pytest.mark.skipif(
    bool(glob.glob("/dev/nvidia[0-9]*")), reason="a real driver would follow the made-up streams"
)


def pooled(allocate, device=(CUDA, 1)):
    return table_class(stream=SIDE, allocate=allocate)(Source(device=device))


def relabelled(capsule):
    handmade.peek(capsule).dl.device_type = EXT_DEV
    return capsule


def test_on_the_cpu_it_is_zeros_in_the_callers_kind():
    assert probe.new_empty(np.ones(2), "int8", [1, 3]).tolist() == [[0, 0, 0]]
    assert torch.equal(probe.new_empty(torch.ones(2), "float32", [3]), torch.zeros(3))
    assert str(probe.new_empty(Source(device=(CUDA_HOST, 0)).capsule(), "int8", []).device) == "cpu"


@pytest.mark.parametrize("side", SIDES.values(), ids=SIDES)
@pytest.mark.parametrize(("device", "stream"), [(CUDA, SIDE), (ROCM, SIDE), (OPENCL, 0)])
def test_a_table_allocates_for_functions_methods_and_threads(side, device, stream):
    pool, launches = Pool(), []
    x = pooled(pool, (device, 1))
    results = [
        side.new_empty(x, "uint8", [2, 3]),
        side.Workspace().filled(x, lambda *launch: launches.append(launch)),
        side.new_empty_elsewhere(x),
    ]
    assert [it.data_ptr() for it in results] == [made.address for made in pool.made]
    assert {it.device for it in results} == {dlbridge.from_dlpack(x).device}
    assert (str(results[0].dtype), results[0].shape) == ("uint8", (2, 3))
    assert launches == [(pool.made[1].address, stream)]
    assert [made.counts for made in pool.made] == [(1, 0)] * 3
    del results
    assert [made.counts for made in pool.made] == [(1, 1)] * 3


def test_a_stored_tensor_and_its_parts_still_know_their_framework():
    pool = Pool()
    part = dlbridge.from_dlpack(pooled(pool))[1:]
    assert probe.new_empty_layout(part, "float32") == [(it.address, SIDE, True) for it in pool.made]


def test_an_allocators_failure_is_the_calls():
    def exhausted(*_):
        raise MemoryError("the pool is empty")

    with pytest.raises(MemoryError, match="the pool is empty"):
        probe.new_empty(pooled(exhausted), "float32", [4])
    with pytest.raises(OverflowError):
        probe.new_empty(pooled(Pool()), "float32", [1 << 63])


@pytest.mark.parametrize(
    "fault", [{"shape": (3,)}, {"dtype": handmade.UINT8}, {"device": (CUDA, 0)}, {"strides": (2,)}]
)
def test_an_allocator_that_makes_something_else_is_refused(fault):
    made = Source(**{"device": (CUDA, 1), **fault})
    with pytest.raises(RuntimeError, match=r"allocator made .*, not .* float32\[4\] on cuda:1"):
        probe.new_empty(pooled(lambda *_: made), "float32", [4])
    assert made.counts == (1, 1)


@pytest.mark.parametrize("route", handmade.ROUTES.values(), ids=handmade.ROUTES)
def test_without_an_allocator_it_is_an_error(route):
    with pytest.raises(RuntimeError, match="lends no allocator for tensors on cuda:1"):
        probe.new_empty(route(Source(device=(CUDA, 1))), "float32", [4])


def test_the_array_api_allocates_unless_its_tensors_are_immutable():
    class Array(Producer):
        device, flags = "its GPU", 0

        def __array_namespace__(self):
            return types.SimpleNamespace(empty=empty, float32=handmade.FLOAT32)

    def empty(shape, *, dtype, device):
        assert device == "its GPU"
        made.append(Array(Source(shape, dtype=dtype, device=(CUDA, 1), flags=Array.flags)))
        return made[-1]

    x, made = Array(Source(device=(CUDA, 1))), []
    assert [probe.new_empty(x, "float32", [2])] == made
    with pytest.raises(TypeError, match=r"cannot allocate int8 on cuda:1: .* no such dtype"):
        probe.new_empty(x, "int8", [2])
    Array.flags = handmade.READ_ONLY
    with pytest.raises(BufferError, match="Array is read-only, so it cannot be an output"):
        probe.new_empty(x, "float32", [2])


def test_cupy_allocates_on_the_arrays_gpu(monkeypatch):
    class Gpu:
        def __enter__(self):
            log.append("enter")

        def __exit__(self, *_):
            log.append("exit")

    def empty(shape, *, dtype):
        log.append((shape, dtype))
        return cupy.ndarray(SIDE, (CUDA, 1))

    cupy, log = types.ModuleType("cupy"), []
    members = {"__module__": "cupy", "device": Gpu()}
    cupy.ndarray, cupy.empty = type("ndarray", (handmade.StreamProducer,), members), empty
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    x = cupy.ndarray(SIDE, (CUDA, 1))
    new = probe.new_empty(x, "float32", [4])
    assert (type(new), new is x, new.streams) == (cupy.ndarray, False, [SIDE])
    assert log == ["enter", ((4,), "float32"), "exit"]


def test_torch_allocates_and_gets_its_own_tensor_back():
    class Elsewhere(torch.Tensor):
        def __dlpack__(self, **keywords):
            return relabelled(super().__dlpack__(**keywords))

    x = torch.ones(2).as_subclass(Elsewhere)
    for name in "bool", "bfloat16", "complex64":
        new = probe.new_empty(x, name, [3, 1])
        assert (type(new), new.dtype, new.shape) == (Elsewhere, getattr(torch, name), (3, 1))
        assert new.resize_(100).numel() == 100
    with pytest.raises(TypeError, match="cannot allocate float32x4 on ext_dev:0"):
        probe.new_empty(x, "float32x4", [1])


def assert_separate_and_writable(layouts):
    (first, _, first_is_writable), (second, _, second_is_writable) = layouts
    assert first != second and first_is_writable and second_is_writable


@pytest.mark.parametrize("shape", [(), (3,)])
def test_jax_gives_new_buffers_even_while_it_traces(monkeypatch, shape):
    # Other dtypes would come in as buffers.
    x = jax.numpy.ones(shape, "bfloat16")
    export = type(x).__dlpack__
    monkeypatch.setattr(type(x), "__dlpack__", lambda *a, **k: relabelled(export(*a, **k)))
    assert_separate_and_writable(probe.new_empty_layout(x, "bfloat16"))
    jax.eval_shape(lambda: assert_separate_and_writable(probe.new_empty_layout(x, "bfloat16")))


@pytest.mark.skipif(not hasattr(tf.constant(0), "__dlpack__"), reason="it cannot be relabelled")
@pytest.mark.parametrize("shape", [(), (3,)])
def test_tensorflow_gives_new_buffers_even_while_it_traces(monkeypatch, shape):
    def check():
        assert_separate_and_writable(probe.new_empty_layout(x, "int32"))

    x = tf.ones(shape)
    export = type(x).__dlpack__
    monkeypatch.setattr(type(x), "__dlpack__", lambda *a, **k: relabelled(export(*a, **k)))
    check()
    tf.function(check, autograph=False)()
