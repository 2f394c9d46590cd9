"""Hand-built tensors, owned and lent."""

import pickle
import threading

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import pytest
import torch
from values import abi
from values.abi import DELETED, SHARED, UNTOUCHED, Memory, raw

classes = pytest.mark.parametrize("cls", [np.ndarray, torch.Tensor, dlbridge.Tensor])


def finish_releases():
    """torch frees a tensor without the GIL, so a foreign one goes when the next call ends."""
    probe.stream_on("cpu")


@classes
def test_a_tensor_arrives_in_the_callbacks_class_with_one_count(cls):
    memory = Memory((2, 2), (1, 2))
    native = memory.tensor()
    got = abi.as_argument(native.value, cls)
    assert (type(got), probe.address_of(got), native.state) == (cls, memory.address, SHARED)
    assert np.from_dlpack(got).tolist() == [[0, 2], [1, 3]]
    abi.release(native.value)
    del got
    finish_releases()
    assert native.state == DELETED


@classes
def test_a_tensor_of_ours_gains_one_count_while_python_has_it(cls):
    value, counts = abi.call(probe.new_tensor), []
    abi.call(dlbridge.convert_func(lambda x: counts.append(abi.count(value)), cls), value)
    assert [*counts, abi.count(value)] == [2, 1]
    abi.release(value)


@classes
def test_tensors_in_a_foreign_array_come_out_in_the_callbacks_class(cls):
    native = Memory().tensor()
    outer = abi.foreign_array(abi.foreign_array(native.value).value)
    assert type(abi.as_argument(outer.value, cls)[0][0]) is cls
    abi.release(outer.value)
    assert native.state == DELETED


def test_a_tensor_result_takes_the_class_of_the_first_tensor_argument():
    native = Memory().tensor()
    got = abi.returning(native.value)(torch.ones(1))
    assert (type(got), got.tolist(), native.state) == (torch.Tensor, [0, 1, 2, 3], UNTOUCHED)
    del got
    finish_releases()
    assert native.state == DELETED


@pytest.mark.parametrize(
    "steps",
    [lambda x: None, lambda x: x.__dlpack__(max_version=(1, 0)), np.from_dlpack],
    ids=["before the export", "with an unused capsule", "after the import"],
)
def test_a_failed_import_releases_the_export_once(steps):
    class Picky:
        __dlpack__ = print

        @staticmethod
        def from_dlpack(x):
            steps(x)
            del x
            raise LookupError("not today")

    native = Memory().tensor()
    with pytest.raises(LookupError, match="not today"):
        abi.as_argument(native.value, Picky)
    assert native.state == UNTOUCHED


@pytest.mark.parametrize(
    ("cls", "memory"),
    [
        (np.ndarray, Memory(device=(2, 0))),
        (np.ndarray, Memory(dtype=(2, 8, 4))),
        (torch.Tensor, Memory(dtype=(0, 24, 1))),
    ],
)
def test_a_tensor_that_the_class_cannot_hold_is_an_error(cls, memory):
    native = memory.tensor()
    with pytest.raises((BufferError, RuntimeError)):
        abi.as_argument(native.value, cls)
    assert native.state == UNTOUCHED


@pytest.mark.parametrize("cross", [abi.as_argument, abi.as_result])
def test_a_malformed_tensor_is_refused(cross):
    native = Memory(shape=(-1,)).tensor()
    with pytest.raises(ValueError, match="a tensor"):
        cross(native.value)
    assert native.state == UNTOUCHED


@pytest.mark.parametrize(
    "cls", [int, list, bytes, np.ma.MaskedArray, torch.nn.Parameter, "torch", 3]
)
def test_a_class_that_cannot_be_produced_fails_at_convert_func(cls):
    with pytest.raises(TypeError, match="tensor_cls must be"):
        dlbridge.convert_func(print, tensor_cls=cls)


def test_a_lent_tensor_describes_itself_and_expires():
    lent = abi.as_argument(Memory((2, 2)).lent)
    assert (lent.shape, lent.dtype, lent.device) == ((2, 2), "float32", "cpu")
    assert "expired" in repr(lent)
    for use in np.from_dlpack, np.asarray, torch.from_dlpack, probe.sum_f32:
        with pytest.raises(BufferError, match="call that has ended"):
            use(lent)
    with pytest.raises(TypeError, match="is lent for one call"):
        pickle.dumps(lent)


@pytest.mark.parametrize("take", [np.from_dlpack, np.asarray, torch.from_dlpack])
def test_what_leaves_a_lent_tensor_is_a_copy_that_is_written_back(take):
    if take is np.from_dlpack and np.lib.NumpyVersion(np.__version__) < "2.2.5":
        pytest.skip("this NumPy makes what it takes read-only")
    memory, kept = Memory((2,), (2,)), []

    def write(x):
        kept.append(take(x))
        kept[0][1] = 20
        kept.append(take(x)[1].item())

    abi.call(write, memory.lent)
    assert (list(memory.elements), kept[1]) == ([0, 1, 20, 3], 20)
    memory.elements[:] = [-1] * 4
    assert kept[0].tolist() == [0, 20]


def test_only_changed_elements_are_written_back():
    memory = Memory()

    def write(a, b):
        np.asarray(a)[0], np.asarray(b)[1], memory.elements[2] = 10, 11, 12

    abi.call(write, memory.lent, memory.lent)
    assert list(memory.elements) == [10, 11, 12, 3]


def test_a_callback_that_raises_still_writes_back_and_ends_the_loan():
    memory, kept = Memory(), []

    def write(x):
        kept.append(x)
        probe.double_into(np.ones(4, "f4"), x)
        raise KeyError

    with pytest.raises(KeyError):
        abi.call(write, memory.lent)
    assert (list(memory.elements), "expired" in repr(kept[0])) == ([2] * 4, True)


def test_a_failed_write_back_is_an_error_and_spares_the_other_loans():
    busy, plain, barrier = Memory(), Memory(), threading.Barrier(2, timeout=30)
    view = np.frombuffer(busy.elements, "f4")
    rust = threading.Thread(
        target=twin.while_writing, args=(view, lambda: [barrier.wait() for _ in "12"])
    )

    def write(a, b):
        np.asarray(a)[:], np.asarray(b)[:] = 8, 9
        rust.start()
        barrier.wait()

    with pytest.raises(ValueError, match="overlap"):
        abi.call(write, busy.lent, plain.lent)
    barrier.wait()
    rust.join()
    assert (list(busy.elements), list(plain.elements)) == ([0] * 4, [9] * 4)


def test_a_lent_tensor_that_is_returned_outlives_its_memory():
    memory = Memory()
    result = abi.call(lambda x: x, memory.lent)
    memory.elements[:] = [-1] * 4
    assert (result.type_index, abi.count(result)) == (abi.TENSOR, 1)
    assert np.asarray(abi.returning(result)()).tolist() == [0, 1, 2, 3]


def test_a_lent_tensor_off_the_host_cannot_leave_its_wrapper():
    with pytest.raises(BufferError, match="off the host"):
        abi.call(lambda x: x.__dlpack__(), Memory(device=(2, 0)).lent)


def test_rust_can_view_and_lend_on_a_lent_tensor_but_not_keep_it():
    memory, f = Memory(), dlbridge.convert_func(probe.sum_f32)
    six = bytes(raw(abi.FLOAT, "d", 6))
    assert bytes(abi.call(f, memory.lent)) == six
    callback = dlbridge.convert_func(lambda x: f(x))
    assert bytes(abi.call(probe.apply_on_thread, abi.value_of(callback), memory.lent)) == six
    with pytest.raises(TypeError, match="cannot be kept"):
        abi.call(probe.echo, memory.lent)
    with pytest.raises(TypeError, match="cannot be kept"):
        abi.as_result(memory.lent)
