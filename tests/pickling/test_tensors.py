"""A tensor keeps its elements, dtype, order and access, with as few copies as can be."""

import copy
import gc
import pickle

import dlbridge
import dlbridge_probe as probe
import ml_dtypes
import numpy as np
import pytest
from tensors.handmade import CUDA, CUDA_HOST, CUDA_MANAGED, PADDED, Source

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
DENSE = {
    "C order": CUBE,
    "F order": np.asfortranarray(CUBE),
    "channels last": CUBE.transpose(0, 2, 1),
    "scalar": np.array(7, np.float32),
    "empty": CUBE[:, :0],
}
SCATTERED = {
    "gaps": CUBE[:, ::2, 1:],
    "reversed": CUBE[::-1, :, ::-1],
    "broadcast": np.broadcast_to(CUBE[0, 0], (3, 4)),
}


def out_of_band(value):
    buffers = []
    return pickle.dumps(value, 5, buffer_callback=buffers.append), buffers


def through_buffers(value):
    data, buffers = out_of_band(value)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


def at(protocol):
    return lambda value: pickle.loads(pickle.dumps(value, protocol))


WAYS = {f"protocol {protocol}": at(protocol) for protocol in PROTOCOLS}
WAYS |= {"out of band": through_buffers, "copy": copy.copy, "deepcopy": copy.deepcopy}
every_way = pytest.mark.parametrize("trip", WAYS.values(), ids=WAYS)


@every_way
@pytest.mark.parametrize("layout", [*DENSE, *SCATTERED])
@pytest.mark.parametrize("read_only", [False, True])
def test_a_layout(trip, layout, read_only):
    array = (DENSE | SCATTERED)[layout]
    tensor = dlbridge.from_dlpack(array)
    tensor = probe.read_only_alias(tensor) if read_only else tensor
    back = trip(tensor)
    assert type(back) is dlbridge.Tensor
    assert (back.dtype, back.shape, back.read_only) == ("float32", array.shape, tensor.read_only)
    np.testing.assert_array_equal(np.asarray(back), array)
    assert not np.shares_memory(np.asarray(back), array)
    if layout in SCATTERED:
        assert np.asarray(back).flags.c_contiguous
    elif array.size:
        assert back.strides == tensor.strides
    if not back.read_only:
        probe.fill_f32(back, 1)
        assert probe.sum_f32(back) == array.size


NUMPY = [*"?bBhHiIlLefdFD"]
SMALL = ["bfloat16", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int4", "uint4"]
SMALL += [f"float8_{name}" for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz")]
SMALL += [f"float8_{name}" for name in ("e5m2", "e5m2fnuz", "e8m0fnu")]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("dtype", NUMPY + SMALL)
def test_a_numpy_dtype(dtype, protocol):
    array = np.array([1, 0, 2, 0, 4]).astype(getattr(ml_dtypes, dtype, dtype))[::2]
    tensor = dlbridge.from_dlpack(array)
    back = at(protocol)(tensor)
    assert (back.dtype, back.shape) == (tensor.dtype, (3,))
    assert bytes(probe.bytes_of(back)) == array.tobytes()


@every_way
@pytest.mark.parametrize(
    ("dtype", "flags", "size"),
    [
        ((17, 4, 1), 0, 3),
        ((17, 4, 1), PADDED, 5),
        ((15, 6, 1), 0, 4),
        ((17, 4, 2), 0, 5),
        ((2, 32, 3), 0, 60),
        ((200, 16, 1), 0, 10),
    ],
)
def test_packed_vector_and_unknown_dtypes(trip, dtype, flags, size):
    source = Source((5,), dtype=dtype, flags=flags, byte_offset=6)
    back = trip(dlbridge.from_dlpack(source.capsule()))
    assert (back.dtype.code, back.dtype.bits, back.dtype.lanes) == dtype
    assert bytes(probe.bytes_of(back)) == bytes(source.memory)[6 : 6 + size]


def test_packed_elements_with_gaps_are_refused():
    tensor = dlbridge.from_dlpack(Source((4,), dtype=(17, 4, 1), strides=(3,)).capsule())
    with pytest.raises(BufferError, match="packed elements"):
        pickle.dumps(tensor)


@pytest.mark.parametrize("layout", ["C order", "F order", "channels last"])
def test_out_of_band_copies_nothing(layout):
    array = DENSE[layout].copy(order="K")
    data, buffers = out_of_band(dlbridge.from_dlpack(array))
    back = pickle.loads(data, buffers=buffers)
    assert array.tobytes("A")[-16:] not in data
    assert back.data_ptr() == array.ctypes.data
    del array, buffers
    gc.collect()
    np.testing.assert_array_equal(np.asarray(back), DENSE[layout])


def test_a_misaligned_buffer_is_copied():
    data, [buffer] = out_of_band(dlbridge.from_dlpack(CUBE))
    shifted = memoryview(bytearray(b"\0" + bytes(buffer)))[1:]
    assert probe.sum_f32(pickle.loads(data, buffers=[shifted])) == CUBE.sum()


def test_a_read_only_buffer_is_never_written():
    data, [buffer] = out_of_band(dlbridge.from_dlpack(CUBE))
    frozen = bytes(buffer)
    probe.fill_f32(pickle.loads(data, buffers=[frozen]), 0)
    assert frozen == CUBE.tobytes()


@every_way
@pytest.mark.parametrize(("device", "name"), [(CUDA, "cuda:1"), (CUDA_MANAGED, "cuda_managed:1")])
def test_a_device_tensor_is_refused(trip, device, name):
    tensor = dlbridge.from_dlpack(Source(device=(device, 1), data=0x7000_0000).capsule())
    with pytest.raises(TypeError, match=rf"float32\[4\] on {name}\); move it to the CPU"):
        trip(tensor)


@every_way
def test_pinned_memory_comes_back_as_ordinary(trip):
    back = trip(dlbridge.from_dlpack(Source(device=(CUDA_HOST, 0)).capsule()))
    assert (back.device, probe.elements_f32(back)) == ("cpu", [0, 1, 2, 3])
