"""`dlbridge.Tensor` speaks every protocol."""

import ctypes
import inspect
import io
import re
import zlib

import array_api_strict as xp
import dlbridge
import dlbridge_probe as probe
import jax.numpy as jnp
import ml_dtypes
import mlx.core as mx
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from tensors import handmade
from tensors.handmade import CUDA, IS_COPIED, LEGACY, READ_ONLY, VERSIONED, Source, name_of, peek
from tensors.kinds import OLD_TORCH, floats, frozen, native, skip_if


def on_gpu():
    return dlbridge.from_dlpack(Source(device=(CUDA, 1), data=0x1000).capsule())


def test_metadata():
    array = floats(2, 3).T
    x = dlbridge.from_dlpack(array)
    assert (x.shape, x.strides, x.ndim, x.read_only) == ((3, 2), (1, 3), 2, False)
    assert (x.dtype, x.device) == (dlbridge.DataType("float32"), dlbridge.Device("cpu"))
    assert (x.data_ptr(), x.__dlpack_device__()) == (array.ctypes.data, (1, 0))
    assert on_gpu().__dlpack_device__() == (2, 1)


def test_repr():
    assert repr(native(floats(2, 3))) == "<dlbridge.Tensor float32[2, 3]>"
    assert repr(native(frozen(floats()))) == "<dlbridge.Tensor read-only float32[]>"
    assert repr(on_gpu()) == "<dlbridge.Tensor float32[4] on cuda:1>"


def test_it_cannot_be_made_empty_or_changed():
    with pytest.raises(TypeError):
        dlbridge.Tensor()
    with pytest.raises(AttributeError):
        native(floats(2)).shape = (1, 2)


@pytest.mark.parametrize(
    "consume",
    [
        np.from_dlpack,
        np.asarray,
        torch.from_dlpack,
        torch.as_tensor,
        jnp.from_dlpack,
        xp.from_dlpack,
        pa.Tensor.from_dlpack,
        pa.Array.from_dlpack,
        lambda x: tf.experimental.dlpack.from_dlpack(x.__dlpack__()),
        memoryview,
    ],
)
def test_a_framework_takes_it_by_itself_without_a_copy(consume):
    skip_if(OLD_TORCH and consume is torch.as_tensor)
    x = native(floats(4))
    result = consume(x)
    assert (probe.address_of(result), probe.elements_f32(result)) == (x.data_ptr(), [0, 1, 2, 3])


def test_mlx_takes_it_by_itself():
    assert mx.from_dlpack(native(floats(3))).tolist() == [0, 1, 2]


def test_the_signature_is_the_standards():
    x = native(floats(2))
    assert str(inspect.signature(x.__dlpack__)) == (
        "(*, stream=None, max_version=None, dl_device=None, copy=None)"
    )
    for misuse in {"colour": 1}, {"max_version": 1}, {"dl_device": "cpu"}, {"stream": "1"}:
        with pytest.raises(TypeError):
            x.__dlpack__(**misuse)
    with pytest.raises(TypeError):
        x.__dlpack__(None)


@pytest.mark.parametrize(
    ("max_version", "name"),
    [(None, LEGACY), ((0, 8), LEGACY), ((1, 0), VERSIONED), ((2, 0), VERSIONED)],
)
def test_max_version_chooses_the_form(max_version, name):
    capsule = native(floats(2, 3)).__dlpack__(max_version=max_version)
    assert (name_of(capsule), peek(capsule).shape, peek(capsule).strides) == (name, (2, 3), (3, 1))


@pytest.mark.parametrize("copy", [None, False, True])
def test_copy_and_the_flags(copy):
    x = native(frozen(floats(4)[::-1]))
    capsule = x.__dlpack__(max_version=(1, 0), copy=copy)
    assert peek(capsule).managed.flags == (IS_COPIED if copy else READ_ONLY)
    assert (peek(capsule).dl.data == x.data_ptr()) == (not copy)
    assert probe.elements_f32(capsule) == [3, 2, 1, 0]


def test_a_legacy_capsule_of_a_read_only_tensor_needs_a_copy():
    x = native(frozen(floats(4)))
    with pytest.raises(BufferError, match="flags would be lost"):
        x.__dlpack__()
    assert probe.address_of(x.__dlpack__(copy=True)) != x.data_ptr()


def test_dl_device():
    x = native(floats(4))
    assert probe.address_of(x.__dlpack__(dl_device=(1, 0))) == x.data_ptr()
    for tensor, device in (x, (2, 0)), (on_gpu(), (1, 0)), (on_gpu(), (2, 0)):
        for copy in None, True:
            with pytest.raises(BufferError, match="moves nothing between devices"):
                tensor.__dlpack__(dl_device=device, copy=copy)


@pytest.mark.parametrize("copy", [None, False, True])
def test_pinned_memory_can_be_asked_for_as_cpu_memory(copy):
    source = Source(device=(handmade.CUDA_HOST, 0))
    capsule = dlbridge.from_dlpack(source.capsule()).__dlpack__(dl_device=(1, 0), copy=copy)
    assert peek(capsule).dl.device_type == handmade.CPU
    assert (peek(capsule).dl.data == source.address) == (not copy)


@pytest.mark.parametrize(
    ("device", "good", "bad"),
    [
        (handmade.CPU, [None, -1], [0, 1, 7]),
        (CUDA, [None, -1, 1], [0, -2]),
        (handmade.ROCM, [None, -1, 0], [1, 2, -2]),
    ],
)
def test_stream_numbers(device, good, bad):
    x = dlbridge.from_dlpack(Source(device=(device, 0)).capsule())
    assert [name_of(x.__dlpack__(stream=stream)) for stream in good] == [LEGACY] * len(good)
    for stream in bad:
        with pytest.raises(ValueError, match="is not a stream on"):
            x.__dlpack__(stream=stream)


@pytest.mark.parametrize("dtype", "?bBhHiIlLefdFD")
def test_the_buffer_is_numpys(dtype):
    def facts(view):
        return view.format, view.itemsize, view.shape, view.strides, view.nbytes, view.tobytes()

    array = np.arange(12).astype(dtype).reshape(3, 4)
    for view in array, array.T, array[::-1, ::2], array[1, 1, ...]:
        assert facts(memoryview(native(view))) == facts(memoryview(view))


def test_a_buffer_is_writable_only_if_the_tensor_is():
    array = np.zeros(2, "u1")
    io.BytesIO(b"ab").readinto(native(array))
    assert array.tobytes() == b"ab"
    assert memoryview(native(frozen(array))).readonly
    with pytest.raises(TypeError):
        io.BytesIO(b"cd").readinto(native(array))


def test_a_plain_buffer_needs_c_order():
    array = np.arange(6, dtype="u1")
    assert zlib.crc32(native(array)) == zlib.crc32(array)
    with pytest.raises(BufferError, match="not contiguous"):
        zlib.crc32(native(array[::2]))


def test_what_has_no_buffer():
    with pytest.raises(BufferError, match="no format"):
        memoryview(probe.zeros_of("bfloat16", [2]))
    for convert in memoryview, np.asarray:
        with pytest.raises(BufferError, match="not on the host"):
            convert(on_gpu())


def test_asarray_without_a_buffer_format():
    x = probe.zeros_of("bfloat16", [2])
    assert (np.asarray(x).dtype.name, np.asarray(x).ctypes.data) == ("bfloat16", x.data_ptr())
    assert np.array(x).ctypes.data != x.data_ptr()
    assert x.__array__(copy=False).ctypes.data == x.data_ptr()
    assert x.__array__("f4").dtype == np.float32
    with pytest.raises(ValueError, match="without a copy"):
        x.__array__("f4", copy=False)


@pytest.fixture
def table():
    return handmade.table_of(dlbridge.Tensor)


def test_its_table_exports_and_describes(table):
    assert (table.major, table.minor, table.previous) == (1, 4, None)
    source, out, dl = Source((2, 3)), ctypes.c_void_p(), handmade.DLTensor()
    x = dlbridge.from_dlpack(source.capsule())
    assert table.describe(x, dl) == table.from_object(x, out) == 0
    assert (dl.data, dl.shape[:2], dl.strides[:2]) == (source.address, [2, 3], [3, 1])
    del x
    taken = handmade.Taken(handmade.Versioned.from_address(out.value))
    assert (taken.shape, taken.managed.flags, source.counts) == ((2, 3), 0, (1, 0))
    taken.delete()
    probe.stream_on("cpu")
    assert source.counts == (1, 1)
    with pytest.raises(TypeError, match=r"expected a dlbridge\.Tensor"):
        table.from_object("text", out)


def test_its_table_imports(table):
    source, out = Source(), ctypes.c_void_p()
    assert table.to_object(source.managed(), out) == 0
    assert (probe.elements_f32(handmade.steal(out)), source.counts) == ([0, 1, 2, 3], (1, 1))
    source = Source((1,) * 65)
    with pytest.raises(ValueError, match="rank 65"):
        table.to_object(source.managed(), out)
    assert source.counts == (1, 1)


def test_its_table_allocates(table):
    errors, out = [], ctypes.c_void_p()
    set_error = handmade.SetError(lambda _, kind, message: errors.append(kind))
    assert table.allocate(Source((2, 3)).dl, out, None, set_error) == 0
    table.to_object(out.value, out)
    x = handmade.steal(out)
    assert (np.asarray(x).tolist(), x.data_ptr() % 64) == ([[0] * 3] * 2, 0)
    for prototype in Source(device=(CUDA, 0)), Source((1,) * 65), Source((2**55,)):
        assert table.allocate(prototype.dl, out, None, set_error) == -1
    assert errors == [b"ValueError", b"ValueError", b"MemoryError"]


def test_its_table_tells_the_calls_stream(table):
    out = ctypes.c_void_p()

    def ask():
        assert table.current_stream(CUDA, 0, out) == 0

    probe.stream_around(handmade.StreamProducer(0x50), ask)
    assert out.value == 0x50
    ask()
    assert out.value is None


@pytest.mark.parametrize("array", [np.ones(4), np.ones((2, 2), "f"), np.ones((4, 4), "u1")])
def test_bare_bytes_are_given_only_through_a_memoryview(array):
    with pytest.raises(RuntimeError, match="buffer"):
        torch.asarray(native(array))
    with pytest.raises(BufferError, match="pass a memoryview"):
        io.BytesIO().write(native(array))
    assert io.BytesIO().write(memoryview(native(array))) == array.nbytes


def test_an_array_of_a_writable_tensor_can_be_made_writable_again():
    array = probe.lend_as_numpy(id)[1]
    array.setflags(write=False)
    array.setflags(write=True)
    assert array.flags.writeable


SMALL_FLOATS = [name for name in dir(ml_dtypes) if re.match(r"b?float(?!8_e5m3)", name)]


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdFD", *SMALL_FLOATS, "int4", "uint4"])
def test_one_element_is_as_true_as_numpy_finds_it(dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    # Every single bit, which covers the zeros of both signs and the smallest numbers.
    is_narrow = dtype.name.startswith(("float4", "float6", "int4", "uint4"))
    width = 1 if dtype.kind == "b" else 4 if is_narrow else 8 * dtype.itemsize
    for bits in 0, *(1 << place for place in range(width)):
        array = np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)
        for shape in (), (1,), (1, 1):
            assert bool(dlbridge.from_dlpack(array.reshape(shape))) == bool(array[0] != 0), bits


def test_truth_looks_at_the_element_itself_and_not_at_its_neighbours():
    assert [bool(native(floats(3)[at::5])) for at in (0, 1)] == [False, True]
    packed = Source((1,), dtype=(1, 4, 1))
    ctypes.memset(packed.address, 0xF0, 1)
    assert not dlbridge.from_dlpack(packed.capsule())


@pytest.mark.parametrize("shape", [(0,), (2,), (1, 2)])
def test_any_other_tensor_is_true(shape):
    assert dlbridge.from_dlpack(np.zeros(shape))
    assert dlbridge.from_dlpack(Source(shape, device=(CUDA, 0), data=0x1000).capsule())


def test_the_truth_of_an_element_off_the_host_is_refused():
    with pytest.raises(BufferError, match="off the host is unknown"):
        bool(dlbridge.from_dlpack(Source((), device=(CUDA, 0), data=0x1000).capsule()))
