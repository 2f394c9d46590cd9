"""Every dtype is carried, the common ones have types, and conversion is opt-in."""

import dlbridge
import dlbridge_probe as probe
import jax
import jax.numpy as jnp
import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import run_python
from tensors import handmade
from tensors.handmade import PADDED, Source
from tensors.kinds import KINDS, OLD_TORCH, floats, native, skip_if

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = [*INTEGERS, "float16", "bfloat16", "float32", "float64"]
COMMON = ["bool", *REALS, "complex64", "complex128"]
FP8 = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
RARE_FP8 = ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
SUB_BYTE = ["float4_e2m1fn", "float6_e2m3fn", "int4"]


def without(names, *missing):
    return [name for name in names if name not in missing]


SUPPORTED = {
    "numpy": COMMON + FP8 + RARE_FP8 + SUB_BYTE,
    "torch": COMMON + FP8,
    "jax": COMMON + FP8 + RARE_FP8,
    "tensorflow": COMMON,
    "arrow array": without(REALS, "bfloat16"),
    "arrow tensor": without(REALS, "bfloat16"),
    "mlx": without(COMMON, "float64", "complex128"),
    "strict": without(COMMON, "float16", "bfloat16"),
}


@pytest.mark.parametrize(("kind", "dtype"), [(k, d) for k in SUPPORTED for d in SUPPORTED[k]])
def test_a_dtype_goes_out_and_comes_back(kind, dtype):
    array = np.array([1, 2, 4]).astype(dtype)
    with jax.enable_x64():
        there = probe.plain_as(probe.copy_of(dlbridge.from_dlpack(array)), KINDS[kind].cls)
    assert isinstance(there, KINDS[kind].cls)
    assert probe.layout_of(there)[:2] == (dtype, [3])
    assert bytes(probe.bytes_of(there)) == array.tobytes()


@pytest.mark.parametrize("dtype", REALS)
def test_typed_access_by_dispatch(dtype):
    values = [1, 2, 100] if dtype.startswith("u") else [-1, 4, 100]
    assert probe.real_sum(np.array(values, dtype)) == 103
    assert probe.real_sum(torch.tensor(values, dtype=getattr(torch, dtype))) == 103


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_access(dtype):
    assert probe.complex_sum(np.array([1 + 2j, 3 - 5j], dtype)) == (4, -3)


def test_dispatch_names_the_dtypes_that_it_has():
    with pytest.raises(TypeError, match=r"one of \[complex64, complex128\], got float32"):
        probe.complex_sum(floats(2))


def test_a_bool_may_be_any_byte():
    odd = np.uint8([0, 1, 24, 255]).view(bool)
    assert probe.count_true(odd) == 3
    assert probe.converted_f32(odd)[0] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("dtype", "flags", "name", "nbytes"),
    [
        ((200, 8, 1), 0, "code200_8", 5),
        ((2, 32, 4), 0, "float32x4", 80),
        ((0, 24, 1), 0, "int24", 15),
        ((3, 64, 1), 0, "handle64", 40),
        ((18, 32, 1), 0, "bcomplex32", 20),
        ((6, 1, 1), 0, "bool1", 1),
        ((17, 4, 1), 0, "float4_e2m1fn", 3),
        ((17, 4, 1), PADDED, "float4_e2m1fn", 5),
        ((17, 4, 2), 0, "float4_e2m1fnx2", 5),
        ((15, 6, 1), 0, "float6_e2m3fn", 4),
        ((15, 6, 2), 0, "float6_e2m3fnx2", 8),
    ],
)
def test_any_dtype_is_carried_and_copied_with_its_size(dtype, flags, name, nbytes):
    source = Source((5,), dtype=dtype, flags=flags, byte_offset=4)
    tensor = dlbridge.from_dlpack(source.capsule())
    for x in tensor, probe.copy_of(tensor):
        assert (probe.layout_of(x)[0], probe.layout_of(x)[3]) == (name, nbytes)
        assert bytes(probe.bytes_of(x)) == bytes(source.memory)[4 : 4 + nbytes]
        capsule = x.__dlpack__(max_version=(1, 0))
        taken = handmade.peek(capsule)
        assert (taken.dtype, taken.managed.flags) == (dtype, flags)
    with pytest.raises(TypeError, match=f"got dlbridge.Tensor {name}"):
        probe.sum_f32(tensor)


def test_packed_elements_with_gaps_cannot_be_copied():
    with pytest.raises(BufferError, match="packed"):
        probe.copy_of(Source(dtype=(17, 4, 1), strides=(2,)).capsule())


def test_fp8_is_raw_bytes():
    array = np.array([1, -2], ml_dtypes.float8_e4m3fn)
    for x in array, jnp.array(array), torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn):
        assert probe.raw_fp8(x) == [0x38, 0xC0]


def test_fp4_in_its_three_forms():
    skip_if(OLD_TORCH)
    pairs = torch.tensor([0x21, 0x43], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert probe.raw_fp4(pairs) == [0x21, 0x43]
    assert probe.copy_of(pairs).dtype == pairs.dtype
    padded = np.array([0.5, 1, 1.5, 2], ml_dtypes.float4_e2m1fn)
    packed = jnp.array(padded)
    assert (probe.bytes_of(packed), probe.bytes_of(padded)) == ([0x21, 0x43], [1, 2, 3, 4])
    assert probe.copy_of(packed).tolist() == padded.tolist()
    for x in packed, padded:
        with pytest.raises(TypeError, match="must be a float4_e2m1fnx2 tensor"):
            probe.raw_fp4(x)
    with pytest.raises(BufferError, match="packed"):
        probe.plain_as(packed, np.ndarray)


REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
# These go out as a copy in another form, and so do not come back as they were.
REPACKED = {("arrow array", "bool")}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (kind, dtype)
        for kind in SUPPORTED
        for dtype in without(SUPPORTED["numpy"], *SUPPORTED[kind])
        if (kind, dtype) not in REPACKED
    ],
)
def test_no_other_dtype_is_taken_for_something_else(kind, dtype):
    # The sub-byte ones are padded here, and must not be read as packed.
    tensor = probe.copy_of(dlbridge.from_dlpack(np.array([1, 2, 4]).astype(dtype)))
    with jax.enable_x64(), pytest.raises(REFUSALS):
        probe.plain_as(tensor, KINDS[kind].cls)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [(2, 32, 4), (200, 8, 1)])
def test_a_framework_that_lacks_a_dtype_refuses_it_and_the_tensor_is_released(kind, dtype):
    source = Source(dtype=dtype)
    with pytest.raises(REFUSALS):
        probe.plain_as(source.capsule(), KINDS[kind].cls)
    assert source.counts == (1, 1)


@pytest.mark.parametrize(
    ("cls", "dtype"),
    [(jax.Array, dtype) for dtype in ("int64", "uint64", "float64", "complex128")]
    + [(mx.array, "float64"), (mx.array, "complex128")],
)
def test_silent_narrowing_is_refused(cls, dtype):
    with pytest.raises(BufferError, match="narrowed silently"):
        probe.plain_as(native(np.ones(2, dtype)), cls)


def test_bfloat16_reaches_a_numpy_callback():
    seen = []
    callback = dlbridge.convert_func(seen.append, tensor_cls=np.ndarray)
    for x in torch.ones(2, dtype=torch.bfloat16), tf.ones(2, tf.bfloat16), mx.ones(2, mx.bfloat16):
        probe.apply(callback, x)
        assert (seen[-1].dtype, seen[-1].tolist()) == (ml_dtypes.bfloat16, [1, 1])


def test_ml_dtypes_is_imported_on_demand_and_named_when_missing():
    run_python("""
        import sys, numpy as np, dlbridge_probe as probe
        zeros = probe.zeros_of("bfloat16", [2])
        sys.modules["ml_dtypes"] = None
        try:
            probe.plain_as(zeros, np.ndarray)
            sys.exit("no error")
        except BufferError as error:
            assert "takes the ml_dtypes package" in str(error)
        del sys.modules["ml_dtypes"]
        assert probe.plain_as(zeros, np.ndarray).dtype.name == "bfloat16"
    """)


@pytest.mark.parametrize("dtype", [">f4", "O", "U2", "S2", "M8[s]", "m8[s]", "f4,i4", "g", "G"])
def test_numpy_dtypes_that_dlpack_lacks_are_type_errors(dtype):
    with pytest.raises(TypeError, match=r"'x' must be an array of numbers.*astype"):
        probe.address_of(np.zeros(2, dtype))


def test_a_mutable_argument_is_never_converted():
    integers = np.zeros(2, "i8")
    with pytest.raises(TypeError, match="writable float32"):
        probe.fill_f32(integers, 1)
    assert not integers.any()


def test_converted_shares_what_fits():
    x = floats(2, 2)
    assert probe.converted_f32(x) == ([0, 1, 2, 3], x.ctypes.data)


@pytest.mark.parametrize(
    "x",
    [np.arange(4).astype(dtype) for dtype in without(REALS, "float32")]
    + [floats(4, offset=1), np.float32([[0, 2], [1, 3]]).T, torch.arange(4), jnp.arange(4)]
    + [np.frombuffer(b"\0" + np.arange(4.0).tobytes(), offset=1)],
)
def test_converted_copies_what_does_not(x):
    elements, address = probe.converted_f32(x)
    assert (elements, address % 64) == ([0, 1, 2, 3], 0)
    assert address != probe.address_of(x)


@pytest.mark.parametrize(
    ("convert", "value"),
    [(probe.converted_u8_vector, value) for value in (256, -1, 1.5, np.nan, np.inf, 1e300)]
    + [(probe.converted_f32, 1e300), (probe.converted_f32, 1 + 2j)],
)
def test_converted_loses_no_more_than_rounding(convert, value):
    with pytest.raises(ValueError, match=r"'x' is \w+, with a value that does not fit"):
        convert(np.array([value]))


def test_converted_rounds_floats_and_keeps_infinities():
    assert probe.converted_f32(np.array([0.1, np.inf]))[0] == [float(np.float32(0.1)), np.inf]


@pytest.mark.parametrize(
    "description", [{"shape": (2, 2)}, {"device": (handmade.CUDA, 0)}, {"dtype": (200, 8, 1)}]
)
def test_converted_changes_neither_rank_nor_device_nor_an_unknown_dtype(description):
    with pytest.raises(TypeError, match="must be a 1-d uint8 tensor on the CPU"):
        probe.converted_u8_vector(Source(**description).capsule())
