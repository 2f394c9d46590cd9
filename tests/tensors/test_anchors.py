"""Memory that Rust holds or views stays alive, whatever Python does to the tensor."""

import contextlib
import gc
import mmap
import os
import pickle
import sys
import weakref
from array import array as TypedArray
from collections import UserList

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view as windows
from support import run_python

# Below the sizes that malloc maps on their own, so that freed memory is reused and not unmapped.
SIZE = 2000
ONES = [1.0] * SIZE


class TorchSubclass(torch.Tensor):
    pass


class ArraySubclass(np.ndarray):
    pass


def convert_module(x):
    module = torch.nn.Module()
    module.weight = x
    module.double()


def overwrite_freed_memory():
    return [(torch.full((SIZE,), 7.0), np.full(SIZE, 7, "f")) for _ in range(30)]


def owning_subclass():
    array = ArraySubclass(SIZE, "f")
    array[:] = 1
    return array


TENSORS = {
    "tensor": lambda: torch.ones(SIZE),
    "parameter": lambda: torch.nn.Parameter(torch.ones(SIZE), requires_grad=False),
    "subclass": lambda: torch.ones(SIZE).as_subclass(TorchSubclass).clone(),
    "slice": lambda: torch.ones(SIZE + 1)[1:].detach(),
    "from numpy": lambda: torch.from_numpy(np.ones(SIZE, "f")),
    "shared": lambda: torch.ones(SIZE).share_memory_(),
}
TORCH_CHANGES = {
    "share_memory_": lambda x: x.share_memory_(),
    "resize_": lambda x: x.resize_(9 * SIZE),
    "storage.resize_": lambda x: x.untyped_storage().resize_(0),
    "out=": lambda x: torch.zeros(9 * SIZE, out=x.resize_(0)),
    "data =": lambda x: setattr(x, "data", torch.zeros(1)),
    "set_": lambda x: x.set_(),
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, torch.zeros(1)),
    "module.double": convert_module,
}
ARRAYS = {
    "array": lambda: np.ones(SIZE, "f"),
    "subclass": owning_subclass,
    "slice": lambda: np.ones(2 * SIZE, "f")[::2],
    "unpickled": lambda: pickle.loads(pickle.dumps(np.ones(SIZE, "f"), 4)),
}
NUMPY_CHANGES = {
    "resize": lambda x: x.resize(9 * SIZE, refcheck=False),
    "shrink": lambda x: x.resize(1, refcheck=False),
    "base.resize": lambda x: isinstance(x.base, np.ndarray) and x.base.resize(1),
    "__setstate__": lambda x: x.__setstate__(np.zeros(3).__reduce__()[2]),
}


def cases(makers, changes):
    return [
        pytest.param(make, change, id=f"{kind}-{name}")
        for kind, make in makers.items()
        for name, change in changes.items()
    ]


def stored(keep):
    def run(x, disturb):
        read = keep(x)
        disturb()
        return read()

    return run


def around_global(x, disturb):
    dlbridge.register_global_func("test_anchors.disturb", disturb, override=True)
    try:
        return probe.read_around_global(x, "test_anchors.disturb")
    finally:
        dlbridge.remove_global_func("test_anchors.disturb")


HOLDS = {
    "tensor": stored(lambda x: probe.Held(x).read),
    "shared view": stored(probe.keep_view),
    "view": probe.read_around,
    "mutable view": lambda x, disturb: probe.write_around(x, disturb, 1),
    "native thread": probe.read_around_thread,
    "stored callback": around_global,
    "other extension": lambda x, f: probe.read_around(x, dlbridge.convert_func(f)),
    "in a list": lambda x, f: probe.read_around_nested([x], f),
    "in a long list": lambda x, f: probe.read_around_nested([torch.ones(1)] * 99 + [x], f),
}


def disturber(x, change):
    kept = []

    def disturb():
        # The framework may refuse.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            change(x)
        kept.append(overwrite_freed_memory())

    return disturb


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize(
    ("make", "change"), cases(TENSORS, TORCH_CHANGES) + cases(ARRAYS, NUMPY_CHANGES)
)
def test_rust_keeps_the_old_elements(hold, make, change):
    x = make()
    assert HOLDS[hold](x, disturber(x, change)) == ONES


@pytest.mark.parametrize("change", ["resize_", "data =", "share_memory_"])
def test_a_later_argument_and_a_destructor_cannot_free_a_view(change):
    class Disturbing:
        def __index__(self):
            disturb()
            return 0

    class Dying:
        def __del__(self):
            disturb()

    for read in (
        lambda x: probe.read_before_int(x, Disturbing()),
        lambda x: probe.read_around_drop(x, dlbridge.List([Dying()])),
    ):
        x = torch.ones(SIZE)
        address, disturb = x.data_ptr(), disturber(x, TORCH_CHANGES[change])
        assert read(x) == ONES
        assert x.data_ptr() != address


def test_a_later_argument_cannot_free_an_array():
    class Disturbing:
        def __index__(self):
            disturb()
            return 0

    class Iterable:
        def __iter__(self):
            disturb()
            return iter(())

    class Refilling:
        def __index__(self):
            x.__setstate__(np.ones(SIZE, "f").__reduce__()[2])
            return 0

    first = np.ones(1, "f")
    for read in (
        lambda x: probe.read_before_int(x, Disturbing()),
        lambda x: probe.read_before_items(first, [], x, [Disturbing()]),
        lambda x: probe.read_before_items(first, [], x, UserList([Disturbing()])),
        lambda x: probe.read_before_iterables(x, Iterable(), None),
        lambda x: probe.read_before_iterables(x, None, Iterable()),
        # The array is anchored too early here, and has other memory by the time that it is read.
        lambda x: probe.read_before_items(first, [Refilling()], x, [Disturbing()]),
    ):
        x = np.ones(SIZE, "f")
        disturb = disturber(x, NUMPY_CHANGES["__setstate__"])
        assert read(x) == ONES
        assert x.shape == (3,)


BASES = {
    "resize": (ARRAYS["array"], lambda x: x[1:], NUMPY_CHANGES["resize"]),
    "__setstate__": (ARRAYS["array"], lambda x: x[:0:-1], NUMPY_CHANGES["__setstate__"]),
    "share_memory_": (TENSORS["tensor"], lambda x: x.numpy()[1:], torch.Tensor.share_memory_),
    "window": (ARRAYS["array"], lambda x: windows(x, 2)[:, 1], NUMPY_CHANGES["__setstate__"]),
    "window on torch": (
        TENSORS["tensor"],
        lambda x: windows(x.numpy(), 2)[:, 1],
        torch.Tensor.share_memory_,
    ),
}


@pytest.mark.parametrize(("make", "view_of", "change"), BASES.values(), ids=BASES)
def test_a_view_whose_base_has_moved_on_is_not_returned(make, view_of, change):
    base = make()
    view = view_of(base)
    held = dlbridge.from_dlpack(view)
    assert probe.in_kind_of(view, held) is view
    change(base)
    returned = probe.in_kind_of(np.ones(1), held)
    assert returned is not view
    del held
    _others = overwrite_freed_memory()
    assert returned.tolist() == ONES[1:]


@pytest.mark.parametrize(("make", "view_of", "change"), BASES.values(), ids=BASES)
def test_a_view_whose_base_has_moved_on_is_not_kept_by_the_new_memory(make, view_of, change):
    base = make()
    assert probe.hold_after(view_of(base), lambda: None).read() == ONES[1:]
    try:
        held = probe.hold_after(view_of(base), disturber(base, change))
    except ValueError as error:
        assert "given other memory" in str(error)
    else:
        # The portable route holds the old memory from the start.
        _others = overwrite_freed_memory()
        assert held.read() == ONES[1:]


@pytest.mark.parametrize(
    "view",
    [
        np.ones(3, "c8")[-1:].imag,
        np.ones((), "c8").reshape(1).imag,
        np.ones((2, 3), "f", order="F")[::-1, 2],
        np.ndarray(3, "f", bytes(12), offset=8, strides=-4)[2:],
        torch.ones(4)[1:].numpy()[::-1],
    ],
)
def test_a_view_at_the_edge_of_its_base_is_kept_and_returned(view):
    assert probe.hold_after(view, lambda: None).read() == view.tolist()
    assert probe.in_kind_of(view, dlbridge.from_dlpack(view)) is view


@pytest.mark.parametrize("hold", HOLDS)
def test_an_array_of_a_torch_tensor_survives_sharing_that(hold):
    x = torch.ones(SIZE)
    assert HOLDS[hold](x.numpy(), disturber(x, torch.Tensor.share_memory_)) == ONES


def test_the_buffer_under_an_array_cannot_be_closed():
    memory = mmap.mmap(-1, 4 * SIZE)
    held = probe.Held(np.ndarray(SIZE, "f", memory))
    with pytest.raises(BufferError):
        memory.close()
    del held
    memory.close()


def test_a_plain_resize_of_an_array_that_only_rust_refers_to():
    items = probe.new_list()
    items.append(np.ones(SIZE, "f"))
    with contextlib.suppress(ValueError):  # on newer Pythons NumPy notices the other reference
        items[0].resize(1)
    _others = overwrite_freed_memory()
    assert probe.elements_f32(items[0]) == ONES


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (TENSORS["tensor"], TORCH_CHANGES["resize_"]),
        (TENSORS["subclass"], TORCH_CHANGES["data ="]),
        (TENSORS["tensor"], lambda x: x.unsqueeze_(0)),
        (ARRAYS["array"], NUMPY_CHANGES["resize"]),
    ],
)
def test_a_tensor_returns_as_its_origin_only_while_that_has_its_elements(make, change):
    x = make()
    held = dlbridge.from_dlpack(x)
    assert probe.in_kind_of(x, held) is x
    change(x)
    assert probe.in_kind_of(x, held).tolist() == ONES


def test_the_frameworks_work_as_before_while_rust_holds_their_memory():
    tensor, shared, array = torch.ones(2), torch.ones(2).share_memory_(), np.ones(2, "f")
    held = [dlbridge.from_dlpack(x) for x in (tensor, shared, array)]
    assert (tensor.is_shared(), shared.is_shared()) == (False, True)
    assert (array.base, array.flags.owndata) == (None, True)
    array.sort(kind="stable")
    array.resize(3, refcheck=False)
    assert (tensor.resize_(3)[:2].tolist(), array.tolist()) == ([1, 1], [1, 1, 0])
    shared += 1
    assert [probe.sum_f32(x) for x in held] == [2, 4, 2]


def test_shared_memory_cannot_be_resized_until_its_last_holder_goes():
    x = torch.ones(2).share_memory_()
    storage, holders = x.untyped_storage(), [probe.Held(x), dlbridge.from_dlpack(x)]
    while holders:
        with pytest.raises(RuntimeError, match="not resizable"):
            storage.resize_(0)
        holders.pop()
        probe.stream_on("cpu")  # Deferred releases are due by the end of a call.
    assert storage.resize_(0).nbytes() == 0


def test_memory_is_freed_with_its_last_owner():
    array = np.ones(2, "f")
    tensor, alive = torch.from_numpy(array), weakref.ref(array)
    holders = [probe.Held(tensor), dlbridge.from_dlpack(tensor)]
    del array
    tensor.share_memory_()
    holders.pop()
    assert alive() is not None
    holders.pop()
    assert alive() is None


def test_resizing_held_arrays_keeps_memory_flat():
    code = """
        import resource, dlbridge, dlbridge_probe as probe, numpy as np
        def churn():
            kept = np.ones(2, "f")
            for _ in range(30):
                array = np.ones(1 << 20, "f")
                held = probe.Held(array)
                array.resize(1, refcheck=False)
                for _ in range(1000):
                    probe.Held(kept), dlbridge.from_dlpack(kept)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(-churn() + churn())
    """
    assert int(run_python(code).stdout) < 8000


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="it needs a GIL")
@pytest.mark.skipif(torch.__version__ < (2, 16), reason="this torch takes the slow route")
def test_a_call_that_runs_no_python_leaves_the_storage_alone():
    if os.environ.get("DLBRIDGE_PORTABLE"):
        pytest.skip("the portable route runs Python")
    x = torch.ones(2)
    probe.double_into(torch.ones(2), x)
    assert x._lazy_clone().tolist() == [2, 2]


def test_a_lazy_clone_can_be_held():
    x = torch.ones(SIZE)
    clone = x._lazy_clone()
    held = probe.Held(clone)
    held.fill(2)
    assert (x.tolist(), clone.tolist()) == (ONES, [2] * SIZE)


def test_a_data_loader_with_spawned_workers(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import dlbridge_probe as probe, torch
if __name__ == "__main__":
    data = torch.ones(1 << 20)
    held = probe.Held(data)
    dataset = torch.utils.data.TensorDataset(data.view(2, -1))
    list(torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    assert data.is_shared() and sum(held.read()) == 1 << 20
""")
    run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", timeout=120)


class Producer:
    def __init__(self):
        self.array = np.ones(2)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Buffer(TypedArray):
    pass


@pytest.mark.parametrize(
    "make",
    [TENSORS["tensor"], TENSORS["subclass"], owning_subclass, Producer, lambda: Buffer("f", [1])],
)
def test_a_cycle_through_a_tensor_is_collected_once_rust_lets_go(make):
    x = make()
    x.native = dlbridge.from_dlpack(x)
    held, alive = probe.Held(x.native), weakref.ref(x)
    del x
    gc.collect()
    assert alive().native.shape
    del held
    gc.collect()
    assert alive() is None


def test_a_cycle_through_a_memoryview_stays_whole():
    x = Buffer("f", [1])
    x.native = dlbridge.from_dlpack(memoryview(x))
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert probe.sum_f32(alive().native) == 1
