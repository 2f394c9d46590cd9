"""A Rust library under `tvm_ffi.load_module`: containers, streams and allocation."""

import ctypes

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
import tvm_ffi
from interop.peer import RUNTIME, address
from tensors.handmade import Source, table_class

library = tvm_ffi.load_module(probe.PLUGIN_PATH)
CUDA, INDEX = 2, 7
DEVICE = tvm_ffi.device("cuda", INDEX)  # made up: nothing here touches a device
RUNTIME.TVMFFIEnvGetStream.restype = ctypes.c_void_p


def on_stream(stream):
    return table_class(stream=stream)(Source(device=(CUDA, INDEX), data=0x1000))


def their_stream():
    return RUNTIME.TVMFFIEnvGetStream(CUDA, INDEX) or 0


def test_its_containers_come_in_and_ours_go_out():
    table = library.as_table({"a": [1, 2], "a long key": []})
    assert isinstance(table, tvm_ffi.Map)
    assert {key: list(value) for key, value in table.items()} == {"a": [1, 2], "a long key": []}
    assert isinstance(library.new_dict(), tvm_ffi.Dict)
    elements, entries = tvm_ffi.List([]), tvm_ffi.Dict({})
    library.list_push(elements, 1)
    library.dict_insert(entries, "a", 2)
    assert (list(elements), dict(entries)) == ([1], {"a": 2})
    ours = library.new_list()
    ours.append(1)
    assert list(library.as_ints(ours)) == [1]


def test_a_read_only_result_is_a_copy():
    array = np.arange(3.0)
    result = np.from_dlpack(library.read_only_alias(array))
    assert result.tolist() == [0, 1, 2] and address(result) != address(array)


@pytest.mark.parametrize("side", [library, probe])
def test_its_stream_is_ours(side):
    with tvm_ffi.use_raw_stream(DEVICE, 0x1230):
        assert side.stream_on(DEVICE) == 0x1230
    assert side.stream_on(DEVICE) == 0


def test_our_stream_is_its_stream_for_the_call():
    seen = []

    def look():
        seen.append(their_stream())
        with tvm_ffi.use_raw_stream(DEVICE, 0):
            seen.append(probe.stream_on(DEVICE))
        seen.append(library.stream_on(DEVICE))

    x = on_stream(0x4560)
    with tvm_ffi.use_raw_stream(DEVICE, 0x1230):
        probe.stream_around(x, look)
        assert their_stream() == 0x1230
    assert seen == [0x4560, 0, 0x4560] and their_stream() == 0


def test_a_result_comes_back_as_the_callers_framework():
    result, made_at = library.arange_like(torch.zeros(3))
    result = torch.from_dlpack(result)  # older releases leave the elements of an array as they are
    assert result.tolist() == [0, 1, 2] and result.data_ptr() == made_at
    assert type(library.copy_of(torch.ones(2))) is torch.Tensor


def test_the_callers_framework_allocates():
    result, _ = library.allocate_for(torch.ones(1234))
    assert torch.from_dlpack(result).tolist() == [0] * 1234
    # A tensor that torch cannot hold shows who was asked.
    lanes = tvm_ffi.from_dlpack(Source(dtype=(2, 32, 4)).capsule())
    library.allocate_for(lanes)
    with pytest.raises(Exception, match="lanes"):
        library.apply(lambda _: library.allocate_for(lanes), torch.ones(1))


def test_a_lent_allocator_serves_any_device():
    made = Source(device=(CUDA, INDEX), data=0x2000)
    pointer = ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.POINTER(pointer), pointer, pointer)
    def allocate(prototype, out, context, set_error):
        out[0] = made.managed()
        return 0

    before = pointer()
    RUNTIME.TVMFFIEnvSetDLPackManagedTensorAllocator(allocate, 0, ctypes.byref(before))
    try:
        x = dlbridge.from_dlpack(on_stream(0))
        assert probe.allocate_for(x)[0].data_ptr() == 0x2000
        with pytest.raises(RuntimeError, match="the caller's allocator made float32"):
            probe.allocate_for(np.ones(5))
    finally:
        RUNTIME.TVMFFIEnvSetDLPackManagedTensorAllocator(before, 0, None)
    assert made.counts == (2, 2)


def test_dlbridge_allocates_on_the_host_when_no_framework_does():
    # The extension has lent its allocator, which the library reaches through libtvm_ffi.
    result, made_by_the_library = library.allocate_for(np.ones((2, 3)))
    assert np.from_dlpack(result).tolist() == [[0] * 3] * 2 and not made_by_the_library
    with pytest.raises(RuntimeError, match="lends no allocator for tensors on cuda:7"):
        probe.allocate_for(on_stream(0))


def test_their_result_is_ready_on_the_stream_of_the_call():
    made = tvm_ffi.from_dlpack(Source(device=(CUDA, INDEX), data=0x2000).capsule())
    x = dlbridge.from_dlpack(on_stream(0x4560))
    result = dlbridge.Executor().submit(tvm_ffi.convert(lambda _: made), x).result()
    assert probe.streams_of(result) == [(0x4560, 0x4560)]
