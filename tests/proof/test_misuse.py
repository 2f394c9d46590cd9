"""Python and safe Rust try to free what the other still uses. `make sanitize` would notice."""

import ctypes
import gc
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from libraries.toolchain import c_library
from support import run_python
from tensors.handmade import ROUTES, Deleter, Source

SIZE = 2000
ITEM = ("é" * SIZE, [1] * SIZE, [2] * SIZE)
MAKERS = {
    "numpy": lambda: np.full(SIZE, 2, "u1"),
    "torch": lambda: torch.full((SIZE,), 2, dtype=torch.uint8),
    "capsule": lambda: np.full(SIZE, 2, "u1").__dlpack__(),
    "native": lambda: probe.copy_of(dlbridge.from_dlpack(b"\2" * SIZE)),
    "bytearray": lambda: bytearray(b"\2" * SIZE),
}


@pytest.mark.parametrize("container", [list, dlbridge.List])
@pytest.mark.parametrize("name", MAKERS)
def test_a_callback_empties_the_list_that_the_arguments_borrow_from(name, container):
    tensor = MAKERS[name]
    if container is dlbridge.List and name == "bytearray":
        tensor = lambda: memoryview(MAKERS[name]())  # noqa: E731
    inner = container(["é" * SIZE, b"\1" * SIZE, tensor()])
    items = container([inner])
    assert probe.read_after(items, lambda: (inner.clear(), items.clear(), gc.collect())) == [ITEM]


def test_a_callback_cannot_move_borrowed_memory():
    data, array, buffer = bytearray(b"\1" * SIZE), np.full(SIZE, 2, "u1"), bytearray(b"\2" * SIZE)

    def meddle():
        data.clear()
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(SIZE * 100)
        with pytest.raises(BufferError):
            buffer.clear()

    items = [[ITEM[0], b"\1" * SIZE, buffer], [ITEM[0], data, array]]
    assert probe.read_after(items, meddle) == [ITEM] * 2


def test_an_array_may_change_its_class_under_a_view():
    first, second = (type(name, (np.ndarray,), {}) for name in "AB")
    array = np.full(SIZE, 2, "u1").view(first)
    del first

    def meddle():
        array.__class__ = second
        gc.collect()

    assert probe.read_after([[ITEM[0], b"\1" * SIZE, array]], meddle) == [ITEM]


def test_a_panics_payload_may_panic_too():
    array = np.ones(1)
    alive = weakref.ref(array)
    with pytest.raises(dlbridge.PanicError, match="without a message"):
        probe.panic_with_a_bomb(array)
    del array
    assert alive() is None


@pytest.mark.parametrize("route", ROUTES)
def test_a_producers_deleter_may_assume_the_gil(route, tmp_path):
    # A deleter written in Python would take the GIL by itself.
    source = """
        int PyGILState_Check(void), with_gil, without;
        void deleter(void *managed) { ++*(PyGILState_Check() ? &with_gil : &without); }
    """
    library, tensor = ctypes.CDLL(str(c_library(tmp_path / "deleter.so", source))), Source()
    tensor.deleter = ctypes.cast(library.deleter, Deleter)
    probe.drop_tensor_on_thread(ROUTES[route](tensor))
    probe.drop_on_thread(lambda: ROUTES[route](tensor))
    probe.sum_f32(ROUTES[route](tensor))
    counts = [ctypes.c_int.in_dll(library, name).value for name in ("with_gil", "without")]
    assert counts == [3, 0]


def test_values_in_thread_locals_outlive_their_thread_state_and_python():
    done = run_python("""
        import threading, time, weakref, numpy as np, dlbridge_probe as probe
        def store():
            x = np.ones(3)
            probe.store_with_the_thread([x, x.__dlpack__(), lambda: x, OSError(x), memoryview(x)])
            alive.append(weakref.ref(x))
        alive = []
        probe.apply_on_thread(store)
        threading.Thread(target=store).start()
        while len(alive) < 2 or any(x() is not None for x in alive):
            probe.sleep(0.001)
        threading.Thread(target=lambda: (store(), time.sleep(60)), daemon=True).start()
        store()
        print("end")
    """)
    assert done.stdout == "end\n"
