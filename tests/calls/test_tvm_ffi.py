"""The real apache-tvm-ffi uses our objects, which pins their layouts."""

import ctypes
import gc
import subprocess
import weakref

import dlbridge_probe as probe
import numpy as np
import pytest
import torch
import tvm_ffi
from support import run_python


@pytest.fixture(scope="module")
def library():
    return tvm_ffi.load_module(probe.PLUGIN_PATH)


def test_the_library_needs_neither_python_nor_tvm_ffi():
    symbols = subprocess.check_output(["nm", "-D", probe.PLUGIN_PATH], text=True)
    assert " T __tvm_ffi_sum_f32\n" in symbols
    assert " Py" not in symbols and " TVMFFI" not in symbols
    assert ctypes.CDLL(probe.PLUGIN_PATH)["__tvm_ffi_echo"]


def test_it_calls_our_function_object(library):
    adder = library.make_adder(40)
    assert isinstance(adder, tvm_ffi.Function)
    assert adder(2) == 42
    assert tvm_ffi.get_global_func("testing.apply")(adder, 1) == 41  # from its C++


def test_it_gets_our_errors(library):
    failing = library.make_failing("a reason")
    with pytest.raises(ValueError, match="a reason"):
        failing()
    with pytest.raises(ValueError, match="a reason"):
        tvm_ffi.get_global_func("testing.apply")(lambda: failing())
    with pytest.raises(TypeError, match=r"greet\(\): argument 'name' must be a str, got int"):
        library.greet(1)
    with pytest.raises(RuntimeError, match="the probe panicked"):
        library.make_panicking()()


def test_we_call_its_function_and_get_its_error(library):
    assert library.apply_on_thread(lambda a, b: a + b, 1, 2) == 3

    def fail():
        raise TypeError("theirs")

    assert list(library.describe_error(fail))[:2] == ["TypeError", "theirs"]
    assert library.status_of(fail) == "INVALID_ARGUMENT"


def test_it_holds_our_tensor(library):
    kept = []
    for _ in range(20):
        library.lend(kept.append)
    assert all(isinstance(tensor, tvm_ffi.Tensor) for tensor in kept)
    arrays = [np.from_dlpack(tensor) for tensor in kept]
    del kept
    assert [array.tolist() for array in arrays] == [[0, 1, 2, 3]] * 20
    assert all(array.ctypes.data % 64 == 0 for array in arrays)


def test_it_drops_our_tensor(library):
    # Our object is then all that keeps the array alive.
    array = np.arange(3, dtype=np.float32)
    alive = weakref.ref(array)
    ours = library.rewrap(array)
    del array
    gc.collect()
    assert alive() is not None and np.from_dlpack(ours).tolist() == [0, 1, 2]
    del ours
    assert alive() is None


def test_our_text_and_sequences_have_its_layout(library):
    assert library.greet("a", "b") == "b, a"
    assert library.greet("a long name", "hello") == "hello, a long name"
    for value in None, True, -1, 2**100, -(2**200), 1.5, b"", b"more than seven":
        assert library.echo(value) == value
    results = library.repeat_on_threads(lambda thread, i: thread + i, 2, 2)
    assert [list(row) for row in results] == [[0, 1], [1, 2]]


def test_its_tensors_come_in(library):
    x, out = torch.arange(3.0), np.zeros(3, np.float32)
    library.double_into(x, out)
    assert out.tolist() == [0, 2, 4]


def test_the_error_slot_is_found_when_tvm_ffi_comes_later():
    run_python("""
        import ctypes, sys, dlbridge_probe as probe
        sys.modules.update(torch=None)  # spares tvm_ffi the import
        result = ctypes.create_string_buffer(16)
        assert ctypes.CDLL(probe.PLUGIN_PATH)["__tvm_ffi_greet"](None, None, 0, result) == -1
        import tvm_ffi
        try:
            tvm_ffi.load_module(probe.PLUGIN_PATH).fail("KeyError", "later")
        except KeyError as error:
            assert error.args == ("later",)
        else:
            raise AssertionError
    """)
