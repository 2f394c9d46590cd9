"""A write to an MLX array is like MLX's own `x[:] = v`: no other array notices it."""

import copy
import os

import dlbridge
import dlbridge_probe as probe
import mlx.core as mx
import numpy as np
import pytest
from support import run_python


def evaluated(array):
    mx.eval(array)
    return array


def address(array):
    return np.asarray(memoryview(array)).ctypes.data


WRITES = {
    "view": lambda x: probe.fill_f32(x, 0),
    "owned": lambda x: probe.fill_bytes(x, 0),
    "plain function": lambda x: probe.plain_double_into(np.zeros(4, "f"), x),
    "stored": lambda x: probe.fill_f32(dlbridge.from_dlpack(x), 0),
    "erased": lambda x: probe.apply(probe.fill_f32, x, 0),
    "callback's result": lambda x: probe.fill_f32(dlbridge.from_dlpack(probe.apply(lambda: x)), 0),
}

SHARERS = {
    "expression": lambda x: x * 1,
    "copy": copy.copy,
    "deep copy": copy.deepcopy,
    "reshaped": lambda x: evaluated(x.reshape(2, 2)),
    "slice": lambda x: evaluated(x[1:]),
    "broadcast": lambda x: evaluated(mx.broadcast_to(x, (2, 4))),
}


@pytest.mark.parametrize("sharer", SHARERS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_array_alone(write, sharer):
    x = evaluated(mx.ones(4))
    other = SHARERS[sharer](x)
    WRITES[write](x)
    assert (x.tolist(), other.min().item()) == ([0] * 4, 1)


def test_a_write_to_a_slice_leaves_its_base():
    base = mx.ones(4)
    part = base[2:]
    probe.fill_f32(part, 0)
    assert (part.tolist(), base.tolist()) == ([0, 0], [1] * 4)


def test_each_step_of_a_loop_keeps_its_value():
    x, steps = mx.zeros(()), []
    for step in range(4):
        probe.fill_f32(x, step)
        steps.append(x * 2)
    assert [step.item() for step in steps] == [0, 2, 4, 6]


@pytest.mark.parametrize("write", WRITES)
def test_an_array_that_shares_nothing_is_written_in_place(write):
    x = evaluated(mx.ones(4))
    before = address(x)
    WRITES[write](x)
    assert address(x) == before


@pytest.mark.parametrize("read", [probe.sum_f32, probe.converted_f32])
def test_a_read_only_view_copies_nothing(read):
    x = evaluated(mx.ones(4))
    twin = copy.copy(x)
    read(x)
    assert address(x) == address(twin)


def test_a_stored_tensor_stays_on_the_array():
    x = mx.ones(4)
    held = dlbridge.from_dlpack(x)
    probe.fill_f32(x, 2)
    assert probe.sum_f32(held) == 8
    probe.fill_f32(held, 3)
    assert x.tolist() == [3] * 4


def test_an_array_still_conflicts_with_itself():
    x = mx.ones(4)
    with pytest.raises(ValueError, match="argument 'b'"):
        probe.fill_both(x, x)


@pytest.mark.skipif(bool(os.environ.get("DLBRIDGE_PORTABLE")), reason="it takes the counts")
@pytest.mark.parametrize("shape", [(1,), (1000,)])
def test_threads_can_read_one_array_in_rust_and_in_mlx(shape):
    run_python(f"""
        import sys, dlbridge_probe as probe, mlx.core as mx
        from concurrent.futures import ThreadPoolExecutor

        sys.setswitchinterval(1e-5)
        x = mx.ones({shape})
        mx.eval(x)
        readers = [lambda: probe.real_sum(x), lambda: (x * 1).sum().item()] * 2
        with ThreadPoolExecutor(len(readers)) as pool:
            sums = pool.map(lambda read: {{read() for _ in range(300)}}, readers)
            assert list(sums) == [{{x.size}}] * len(readers)
    """)
