"""Read-only stays read-only, and two live views never conflict."""

import threading

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from tensors import handmade
from tensors.handmade import IS_COPIED, READ_ONLY, ROUTES, VERSIONED_ROUTES, Source
from tensors.kinds import OLD_NUMPY, floats, frozen, native, skip_if

READ_ONLY_ARRAYS = {
    "flag": lambda: frozen(floats(4)),
    "bytes": lambda: np.frombuffer(floats(4).tobytes(), "f"),
    "broadcast": lambda: np.broadcast_to(np.float32(1.5), (4,)),
}


@pytest.mark.parametrize("case", READ_ONLY_ARRAYS)
def test_a_read_only_array_is_read_and_not_written(case):
    x = READ_ONLY_ARRAYS[case]()
    assert (probe.sum_f32(x), probe.address_of(x)) == (6, x.ctypes.data)
    with pytest.raises(TypeError, match="writable"):
        probe.fill_f32(x, 0)


@pytest.mark.parametrize("route", VERSIONED_ROUTES)
@pytest.mark.parametrize("flag", [READ_ONLY, IS_COPIED])
def test_a_write_that_is_forbidden_or_would_be_lost_is_refused(route, flag):
    with pytest.raises(TypeError, match="writable"):
        probe.fill_f32(ROUTES[route](Source(flags=flag)), 0)


@pytest.mark.parametrize("route", ROUTES)
def test_read_only_is_not_invented(route):
    source = Source()
    probe.plain_as(ROUTES[route](source), np.ndarray)[0] = 5
    convert = np.asarray if OLD_NUMPY else np.from_dlpack
    probe.fill_f32(convert(dlbridge.from_dlpack(ROUTES[route](source)))[1:2], 7)
    assert source.memory[:3] == [5, 7, 2]


@pytest.mark.parametrize(
    "convert", [np.asarray, np.from_dlpack, lambda x: probe.plain_as(x, np.ndarray)]
)
def test_read_only_is_not_lost(convert):
    skip_if(OLD_NUMPY and convert is np.from_dlpack)
    result = convert(native(frozen(floats(4))))
    assert not result.flags.writeable
    with pytest.raises(ValueError, match="WRITEABLE"):
        result.flags.writeable = True


@pytest.mark.parametrize("x", [frozen(floats(4)), probe.read_only_alias(native(floats(4)))])
def test_a_torch_callback_cannot_write_to_read_only_memory(x):
    probe.while_reading(x, dlbridge.convert_func(lambda t: t.add_(1), tensor_cls=torch.Tensor))
    assert probe.elements_f32(x) == [0, 1, 2, 3]


def test_a_read_only_alias_does_not_go_back_as_its_writable_origin():
    x = floats(4)
    alias = probe.read_only_alias(x)
    assert (alias.ctypes.data, alias.flags.writeable) == (x.ctypes.data, False)


CONFLICTS = {
    "same": lambda a: (a, a),
    "shifted": lambda a: (a[1:], a[:-1]),
    "reversed": lambda a: (a, a[::-1]),
    "transposed": lambda a: (a, a.T),
    "row and column": lambda a: (a[0], a[:, 3]),
    "through torch": lambda a: (torch.from_numpy(a), a),
    "through a buffer": lambda a: (memoryview(a), dlbridge.from_dlpack(a)),
}

DISJOINT = {
    "rows": lambda a: (a[0], a[1]),
    "columns": lambda a: (a[:, 0], a[:, 1]),
    "halves": lambda a: (a[:, :2], a[:, 2:]),
    "interleaved": lambda a: (a.ravel()[::2], a.ravel()[1::2]),
    "interleaved and reversed": lambda a: (a.ravel()[::2], a.ravel()[::-2]),
    "checkered": lambda a: (a[::2, 1::2], a[1::2, ::2]),
    "real and imaginary": lambda a: (a.view("c8").real, a.view("c8").imag),
    "empty": lambda a: (a[:0], a[:0]),
}


@pytest.mark.parametrize("case", CONFLICTS)
@pytest.mark.parametrize("write", [probe.double_into, probe.plain_double_into, probe.fill_both])
def test_overlapping_arguments_are_refused(case, write):
    a = floats(4, 4)
    with pytest.raises(ValueError, match="is to be written but overlaps"):
        write(*CONFLICTS[case](a))
    np.testing.assert_array_equal(a, floats(4, 4))
    probe.fill_f32(a, 0)
    assert not a.any()


@pytest.mark.parametrize("case", DISJOINT)
def test_disjoint_views_of_one_buffer_are_allowed(case):
    first, second = DISJOINT[case](floats(4, 4))
    probe.fill_both(first, second)
    assert (first == 1).all()
    assert (second == 2).all()


@pytest.mark.parametrize(
    "out",
    [torch.zeros(1).expand(4), np.lib.stride_tricks.as_strided(floats(4), (2, 2), (4, 4))],
)
def test_an_output_that_overlaps_itself_is_refused(out):
    with pytest.raises(ValueError, match="'out' overlaps itself"):
        probe.fill_f32(out, 1)


def on_a_thread(f):
    def run(x):
        outcome = []
        thread = threading.Thread(target=lambda: outcome.append(f(x)))
        thread.start()
        thread.join()
        return outcome[0]

    return run


def allowed(x):
    """Which of a read, a write, a copy and a write next door go through."""

    def attempt(f, *arguments):
        try:
            f(*arguments)
        except ValueError as error:
            assert "overlaps" in str(error)
            return False
        return True

    attempts = {
        "read": attempt(probe.sum_f32, x),
        "write": attempt(probe.fill_f32, x, 0),
        "copy": attempt(probe.copy_of, x),
        "neighbour": attempt(probe.fill_f32, x.base[1::2], 0),
    }
    return " ".join(name for name, went in attempts.items() if went)


@pytest.mark.parametrize("where", [lambda f: f, on_a_thread])
def test_the_rule_holds_across_nested_calls_and_threads(where):
    x = np.zeros(8, "f")[::2]
    assert probe.while_reading(x, lambda _: where(allowed)(x)) == "read copy neighbour"
    assert probe.while_writing(x, where(allowed)) == "neighbour"
    assert allowed(x) == "read write copy neighbour"


def test_pinned_memory_is_host_memory_and_a_gpu_is_not():
    x = floats(4)

    def at(device):
        return Source(device=(device, 0), data=x.ctypes.data).capsule()

    with pytest.raises(ValueError, match="overlaps"):
        probe.double_into(at(handmade.CUDA_HOST), x)
    assert probe.while_writing(x, lambda _: probe.cuda_view(at(handmade.CUDA))[0]) == x.ctypes.data
