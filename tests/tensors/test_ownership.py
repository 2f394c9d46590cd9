"""Every deleter runs exactly once, and nothing outlives its memory."""

import ctypes
import gc
import sys
import threading
import weakref
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from support import run_python
from tensors import handmade
from tensors.handmade import CUDA, ROUTES, VERSIONED_ROUTES, Producer, Source

every_route = pytest.mark.parametrize("route", ROUTES)
both_forms = pytest.mark.parametrize("versioned", [False, True])


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


@every_route
@pytest.mark.parametrize("total", [probe.sum_f32, probe.plain_sum])
def test_a_view_is_released_when_the_call_ends(route, total):
    source = Source()
    assert total(ROUTES[route](source)) == 6
    assert source.counts == (1, 1)


@every_route
def test_an_owned_tensor_is_released_with_its_last_user(route):
    source = Source()
    array = np.from_dlpack(dlbridge.from_dlpack(ROUTES[route](source)))
    assert (array.ctypes.data, source.counts) == (source.address, (1, 0))
    del array
    assert source.counts == (1, 1)


@both_forms
def test_a_capsule_is_renamed_and_then_refused(versioned):
    source = Source()
    capsule = source.capsule(versioned)
    probe.sum_f32(capsule)
    assert handmade.name_of(capsule) == b"used_dltensor" + b"_versioned" * versioned
    for take in probe.sum_f32, probe.echo, probe.plain_sum, dlbridge.from_dlpack:
        with pytest.raises(ValueError, match="has been used already"):
            take(capsule)
    assert source.counts == (1, 1)


def test_one_capsule_given_twice_in_a_call_is_taken_once():
    source = Source()
    capsule = source.capsule()
    with pytest.raises(ValueError, match=r"'out' .* used already"):
        probe.double_into(capsule, capsule)
    assert source.counts == (1, 1)


@every_route
def test_a_null_deleter_is_skipped(route):
    source = Source(deleter=False)
    assert probe.sum_f32(ROUTES[route](source)) == 6
    assert source.counts == (1, 0)


REFUSED = {
    "dtype": ({"dtype": (0, 32, 1)}, TypeError, "got .* int32"),
    "device": ({"device": (CUDA, 0)}, TypeError, "on the CPU, got .* on cuda:0"),
    "misaligned": ({"byte_offset": 1}, TypeError, "not aligned to 4 bytes"),
    "rank 65": ({"shape": (1,) * 65}, ValueError, "rank 65, and the most is 64"),
    "negative rank": ({"ndim": -1}, ValueError, "rank -1"),
    "no shape": ({"shape": None, "ndim": 2}, ValueError, "has no shape"),
    "negative size": ({"shape": (-1,)}, ValueError, "impossible shape"),
    "count overflows": ({"shape": (2**32, 2**32)}, ValueError, "impossible shape"),
    "size overflows": ({"shape": (2**62,), "strides": (0,)}, ValueError, "impossible shape"),
    "stride overflows": ({"strides": (2**62,)}, ValueError, "impossible shape"),
    "lowest stride": ({"shape": (2,), "strides": (-(2**63),)}, ValueError, "impossible shape"),
    "below address 0": ({"strides": (-(2**55),)}, ValueError, "outside the address space"),
    "offset wraps": ({"byte_offset": 2**64 - 4}, ValueError, "outside the address space"),
    "null data": ({"data": None}, ValueError, "elements but no memory"),
    "null data, offset": ({"data": None, "byte_offset": 64}, ValueError, "no memory"),
    "no bits": ({"dtype": (2, 0, 1)}, ValueError, "no width"),
    "no lanes": ({"dtype": (2, 32, 0)}, ValueError, "no width"),
}


@every_route
@pytest.mark.parametrize("fault", REFUSED)
def test_a_refused_tensor_is_released_once(route, fault, capfd):
    description, error, message = REFUSED[fault]
    for total in probe.sum_f32, probe.plain_sum:
        source = Source(**description)
        with pytest.raises(error, match=message):
            total(ROUTES[route](source))
        assert source.counts == (1, 1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("route", VERSIONED_ROUTES)
def test_only_the_major_version_matters(route):
    assert probe.sum_f32(ROUTES[route](Source(version=(1, 99)))) == 6
    source = Source(version=(2, 0))
    with pytest.raises(BufferError, match="DLPack version 2"):
        probe.sum_f32(ROUTES[route](source))
    assert source.counts == (1, 1)


def fail(*_):
    raise KeyError("from Python")


class Failing:
    __dlpack__ = fail


LATER_FAILURES = {
    "next argument": (lambda x: probe.double_into(x, "text"), TypeError),
    "next plain argument": (lambda x: probe.plain_double_into(x, "text"), TypeError),
    "next producer": (lambda x: probe.double_into(x, Failing()), KeyError),
    "next element": (lambda x: probe.plain_list([x, 1]), TypeError),
    "body": (lambda x: probe.double_into(x, np.zeros(3, "f")), ValueError),
    "panic": (probe.panic_holding, dlbridge.PanicError),
    "callback": (lambda x: probe.stream_around(x, fail), KeyError),
}


@every_route
@pytest.mark.parametrize("failure", LATER_FAILURES)
def test_a_later_failure_releases_once_and_keeps_its_exception(route, failure):
    # The deleter is Python code, which a pending exception would derail.
    call, error = LATER_FAILURES[failure]
    source = Source()
    with pytest.raises(error):
        call(ROUTES[route](source))
    assert source.counts == (1, 1)


EXPORTS = {
    "tensor": dlbridge.from_dlpack,
    "legacy capsule": lambda x: probe.plain_capsule(x, False),
    "versioned capsule": lambda x: probe.plain_capsule(x, True),
    "legacy __dlpack__": lambda x: dlbridge.from_dlpack(x).__dlpack__(),
    "versioned __dlpack__": lambda x: dlbridge.from_dlpack(x).__dlpack__(max_version=(1, 0)),
    "memoryview": lambda x: memoryview(dlbridge.from_dlpack(x)),
    "array": lambda x: probe.plain_as(x, np.ndarray),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_unused_export_is_released(export):
    source = Source()
    exported = EXPORTS[export](source.capsule())
    assert source.counts == (1, 0)
    del exported
    assert source.counts == (1, 1)


@pytest.mark.parametrize("export", EXPORTS)
def test_a_release_keeps_a_pending_exception(export):
    source = Source()
    with pytest.raises(ZeroDivisionError):
        # The export is dropped from the stack while the exception unwinds.
        print(EXPORTS[export](source.capsule()), 1 / source.deleted)
    assert source.counts == (1, 1)


@both_forms
@pytest.mark.parametrize("capsule_goes_first", [False, True])
def test_a_consumed_capsule_leaves_its_tensor_to_the_consumer(versioned, capsule_goes_first):
    source = Source()
    capsules = [probe.plain_capsule(source.capsule(), versioned)]
    taken = handmade.consume(capsules[0])
    if capsule_goes_first:
        capsules.clear()
    assert (taken.shape, taken.dl.data, source.counts) == ((4,), source.address, (1, 0))
    taken.delete()
    capsules.clear()
    assert wait_for_release(source) == (1, 1)


def wait_for_release(source):
    """A release from a thread without the GIL is due by the end of the next call."""
    probe.stream_on("cpu")
    return source.counts


class HeapUse(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t * 3)]


@both_forms
@pytest.mark.parametrize("is_offered_again", [False, True])
def test_a_consumer_that_runs_the_deleter_and_leaves_the_name_frees_once(
    versioned, is_offered_again
):
    # TensorFlow and torch 2.9 do, when they lack the device.
    source = Source()
    held = dlbridge.from_dlpack(source.capsule())
    capsule = probe.plain_capsule(held, versioned)
    handmade.peek(capsule).delete()
    in_its_memory = probe.plain_capsule(held, versioned)
    if is_offered_again:
        with pytest.raises(ValueError, match="used already"):
            dlbridge.from_dlpack(capsule)
    del capsule, held
    assert source.counts == (1, 0)
    del in_its_memory
    assert source.counts == (1, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc about its heap")
@both_forms
@pytest.mark.parametrize("device", [handmade.CPU, handmade.OPENCL])
def test_a_consumer_that_clears_the_destructor_leaks_nothing(versioned, device):
    # JAX, TensorFlow and MLX all do.
    heap = ctypes.CFUNCTYPE(HeapUse)(("mallinfo2", ctypes.CDLL(None)))
    tensor, rounds = dlbridge.from_dlpack(Source(device=(device, 0)).capsule()), 3000
    before = heap().used[0]
    for _ in range(rounds):
        capsule = probe.plain_capsule(tensor, versioned)
        handmade.clear_destructor(capsule, None)
        handmade.consume(capsule).delete()
    assert heap().used[0] - before < 16 * rounds


def test_our_deleter_works_on_another_thread():
    source = Source()
    taken = handmade.consume(probe.plain_capsule(source.capsule(), True))
    thread = threading.Thread(target=taken.delete)
    thread.start()
    thread.join()
    assert wait_for_release(source) == (1, 1)


@every_route
def test_a_drop_on_a_native_thread_does_not_wait_for_the_gil(route):
    source = Source()
    probe.drop_tensor_on_thread(ROUTES[route](source))
    assert wait_for_release(source) == (1, 1)


def test_a_long_native_loop_releases_as_it_goes():
    source, alive = Source(), []

    def produce():
        alive.append(source.made - source.deleted)
        return Producer(source)

    probe.fetch_tensors(produce, 1000)
    assert max(alive) <= 1
    assert source.counts == (1000, 1000)


def test_a_callback_may_keep_its_argument():
    kept = []
    for _ in range(50):
        probe.lend(lambda x: kept.append(np.from_dlpack(x)))
    assert len({array.ctypes.data for array in kept}) == 50
    assert all(array.tolist() == [0, 1, 2, 3] for array in kept)


def test_a_traceback_keeps_a_callbacks_argument_alive():
    source = Source()
    with pytest.raises(KeyError) as caught:
        probe.while_reading(source.capsule(), fail)
    (argument,) = caught.traceback[-1].locals["_"]
    assert (np.asarray(argument).tolist(), source.counts) == ([0, 1, 2, 3], (1, 0))


def test_a_callback_and_its_captures_go_with_the_call():
    array = np.zeros(4)
    watch = weakref.ref(array)
    probe.lend(lambda x, captured=array: None)
    del array
    assert watch() is None


def test_a_borrowed_array_can_be_kept():
    array = np.arange(4, dtype="f")
    watch, read = weakref.ref(array), probe.keep_view(array)
    del array
    assert watch() is not None
    assert read() == [0, 1, 2, 3]
    del read
    probe.stream_on("cpu")
    assert watch() is None


def test_a_bare_dltensor_can_be_used_but_not_kept():
    # A failed call leaves its error in the library, so this has a process of its own.
    code = """
        import ctypes as c
        from dlbridge_probe import PLUGIN_PATH
        from tensors.handmade import Source

        library, source, DLTENSOR_POINTER = c.CDLL(PLUGIN_PATH), Source(byte_offset=4), 7
        argument = (c.c_int64 * 2)(DLTENSOR_POINTER, c.addressof(source.dl))
        result = (c.c_double * 2)()
        assert (library["__tvm_ffi_sum_f32"](None, argument, 1, result), result[1]) == (0, 10)
        assert library["__tvm_ffi_keep_view"](None, argument, 1, (c.c_double * 2)()) == -1
    """
    run_python(code, env={"PYTHONPATH": str(Path(__file__).parents[1])})


def test_a_rust_owner_is_dropped_once_and_without_the_gil():
    """Its destructor joins a thread that needs the GIL, so a fault here is a hang."""
    run_python(
        """
        import dlbridge, dlbridge_probe, numpy, torch

        for probe in dlbridge_probe, dlbridge.load_module(dlbridge_probe.PLUGIN_PATH):
            for hold in lambda x: x, memoryview, numpy.asarray, torch.from_dlpack:
                drops = []
                holder = hold(probe.tensor_over_witness(lambda: drops.append(1)))
                assert (probe.sum_f32(holder), drops) == (16, [])
                del holder
                assert drops == [1]
        """
    )
