"""Lists, scalars, columns and images as tensors, for an extension and for a plain library."""

import array
import collections
import ctypes
import re
import sys
import types

import dlbridge
import dlbridge_probe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
import xarray as xr
from PIL import Image
from support import run_python

OWNERS = {"extension": dlbridge_probe, "library": dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)}


@pytest.fixture(params=OWNERS)
def probe(request):
    return OWNERS[request.param]


def each(**makers):
    """Runs a test with each input, which is made only then, since its package may be absent."""
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


def floats():
    return np.array([1, 2, 3], np.float32)


class Wrapping:
    def __init__(self, make):
        self.make = make

    def __array__(self, dtype=None, copy=None):
        return self.make()


@each(
    list=lambda: [1, 2.0, True],
    nested=lambda: ([1, 2], (3, 4.0)),
    empty=lambda: [[], []],
    int=lambda: 3,
    float=lambda: 3.0,
    bool=lambda: True,
    numpy_scalar=lambda: np.float16(3),
    numpy_scalars=lambda: [np.int8(1), np.float32(2), np.array(3)],
    arrays=lambda: [floats(), floats()[::-1]],
    mixed_rows=lambda: [floats(), floats(), np.arange(3), [4, 5, 6], range(3), pd.Series(floats())],
    torch_rows=lambda: list(torch.eye(2)),
    range=lambda: range(4),
    deque=lambda: collections.deque([1, 2]),
    swapped=lambda: np.arange(6, dtype=np.dtype("i4").newbyteorder()).reshape(2, 3).T,
    long_double=lambda: np.arange(3, dtype=np.longdouble),
    record_field=lambda: np.array([(1, 2), (3, 4)], "u1,i4")["f1"],
    series=lambda: pd.Series([1, 2], index=[5, 4]),
    nullable=lambda: pd.Series([1, 2], dtype="Int64"),
    categories=lambda: pd.Series([7, 9, 7], dtype="category"),
    index=lambda: pd.RangeIndex(3),
    frame=lambda: pd.DataFrame({"a": [1, 2], "b": [3.0, 4.0]}),
    polars=lambda: pl.Series([True, False]),
    polars_frame=lambda: pl.DataFrame({"a": [1, 2], "b": [3.0, 4.0]}),
    polars_rows=lambda: pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int8, 2)),
    xarray=lambda: xr.DataArray(np.eye(2, 3)).T,
    image=lambda: Image.frombytes("RGB", (3, 2), bytes(range(18))),
    swapped_image=lambda: Image.frombytes("I;16B", (2, 1), b"\1\0\0\1"),
    chunks=lambda: pa.chunked_array([[1], [2, 3]]),
    table=lambda: pa.table({"a": [1, 2], "b": [3, 4]}),
    interface=lambda: types.SimpleNamespace(
        kept=(kept := floats()), __array_interface__=kept.__array_interface__
    ),
)
def test_converted_takes_what_numpy_makes_numbers_of(probe, make):
    value = make()
    expected, result = np.asarray(value), probe.converted_i64(value)
    assert type(result) is np.ndarray
    assert (result.shape, result.tolist()) == (expected.shape, expected.tolist())


@each(
    booleans=lambda: pa.array([True, False]),
    dictionary=lambda: pa.array([1, 0]).dictionary_encode(),
    swapped_buffer=lambda: (ctypes.c_int32.__ctype_be__ * 2)(1, 0),
    buffer=lambda: array.array("d", [1, 0]),
    bytes=lambda: b"\1\0",
)
def test_converted_takes_any_arrow_column_and_buffer(probe, make):
    assert list(probe.converted_u8_vector(make())) == [1, 0]


def test_complex_numbers(probe):
    assert probe.converted_complex([1, 2j, np.complex64(3)]).tolist() == [1, 2j, 3]
    assert probe.converted_complex(2j) == 2j
    with pytest.raises(ValueError, match="does not fit float32"):
        probe.converted_f32([2j])


def test_the_integers_of_a_list_stay_exact(probe):
    assert probe.converted_i64([2**53 + 1, 1.0]).tolist() == [2**53 + 1, 1]
    assert probe.converted_i64([np.array([2**62 + 1]), floats()[:1]]).tolist() == [[2**62 + 1], [1]]
    assert probe.converted_complex([2**70, 0.5]).tolist() == [2.0**70, 0.5]
    for lossy in [2**63], [-(2**63) - 1], [2**53 + 1, 0.5], [float("nan")], 0.5:
        with pytest.raises(ValueError, match=r"argument 'x' is .* does not fit int64"):
            probe.converted_i64(lossy)
    with pytest.raises(OverflowError, match=r"argument 'x'\[0\] is out of the range"):
        probe.converted_f32([10**400])


@pytest.mark.skipif(np.finfo(np.longdouble).max == np.finfo(float).max, reason="it is a double")
def test_a_long_double_does_not_overflow_silently(probe):
    with pytest.raises(ValueError, match="argument 'x' has a value that does not fit"):
        probe.converted_f32(np.array([np.finfo(np.longdouble).max]))


def nested(depth):
    value = [0]
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        ([[1, 2], [3]], ValueError, "[1] has the shape [1], but those before it have [2]"),
        ([[1, [2]]], ValueError, "[0][1] has the shape [1], but those before it have []"),
        ([floats(), floats()[:2]], ValueError, "[1] has the shape [2]"),
        (collections.deque([[1], []]), ValueError, "[1] has the shape [0]"),
        (nested(65), ValueError, " has more than 64 axes"),
        ([1, "2"], TypeError, "[1] must be a number, got str"),
        ([b"12"], TypeError, "[0] must be a number, got bytes"),
        ([[None]], TypeError, "[0][0] must be a number, got None"),
        ([1, np.ma.masked], TypeError, "[1] is a masked array"),
        ([np.ma.array([1], mask=[True])], TypeError, "[0] is a masked array"),
        (np.ma.array([1], ">f4", mask=[True]), TypeError, " is a masked array"),
        (Wrapping(lambda: np.ma.array([1], mask=[True])), TypeError, " is a masked array"),
        (np.array(["1"]), TypeError, " must be an array of numbers, got numpy.ndarray of text"),
        (np.array([1], "M8[s]"), TypeError, " must be an array of numbers, got numpy.ndarray of t"),
        *[(it, TypeError, " must be ") for it in ("12", {1: 2}, {1}, None, iter([1]), np.float32)],
    ],
)
def test_ragged_masked_and_textual_input_is_refused(probe, value, kind, text):
    with pytest.raises(kind, match=re.escape(f"converted_f32(): argument 'x'{text}")):
        probe.converted_f32(value)


def test_a_list_that_holds_itself(probe):
    cycle = []
    cycle.append(cycle)
    with pytest.raises((ValueError, RecursionError), match="argument 'x'"):
        probe.converted_f32(cycle)


@each(
    integers=lambda: pd.Series([1, None], dtype="Int64"),
    floats=lambda: pd.array([1, None], dtype="Float32"),
    on_arrow=lambda: pd.Series([1, None], dtype="float32[pyarrow]"),
    categories=lambda: pd.Series([1, None], dtype="category"),
    index=lambda: pd.Index([1, None], dtype="Int64"),
    frame=lambda: pd.DataFrame({"a": floats(), "b": pd.array([1, 2, None], dtype="Float32")}),
    xarray=lambda: xr.DataArray(pd.array([1, None])),
    polars=lambda: pl.Series([1.0, None]),
    polars_frame=lambda: pl.DataFrame({"a": [1, 2], "b": [1, None]}),
    polars_rows=lambda: pl.Series([[1, 2], [3, None]], dtype=pl.Array(pl.Int8, 2)),
    polars_structs=lambda: pl.Series([{"a": 1, "b": None}, {"a": 1, "b": 2}]),
    arrow=lambda: pa.array([1.0, None]),
    dictionary=lambda: pa.array([1, None]).dictionary_encode(null_encoding="encode"),
    chunks=lambda: pa.chunked_array([[1], [None]]),
    table=lambda: pa.table({"a": [1, 2], "b": [1, None]}),
)
def test_nulls_are_not_read_as_nan(probe, make):
    for function in probe.converted_f32, probe.sum_f32:
        with pytest.raises(TypeError, match=r"argument 'x' has nulls.*fill or drop them"):
            function(make())
    with pytest.raises(TypeError, match=r"argument 'x'\[0\] has nulls"):
        probe.converted_f32([make()])


def test_nan_is_a_number_and_pandas_na_is_not(probe):
    for column in pd.Series([np.nan]), pd.Series([np.nan]).array, pl.Series([np.nan]):
        assert np.isnan(probe.converted_f32(column)[0][0])
    with pytest.raises(TypeError, match=r"'x'\[1\] must be a number, got pandas\..*NAType"):
        probe.converted_f32([1, pd.NA])


@each(
    pandas=lambda: pd.Series(["1"]),
    polars=lambda: pl.Series(["1"]),
    arrow=lambda: pa.array(["1"]),
    scalar=lambda: np.str_("1"),
)
def test_columns_of_text_are_refused(probe, make):
    for function in probe.converted_f32, probe.sum_f32:
        with pytest.raises(TypeError, match=r"argument 'x' must be .*(of text|got numpy.str_)"):
            function(make())


@each(
    series=lambda: pd.Series(floats()),
    every_other=lambda: pd.Series(floats())[::2],
    frame=lambda: pd.DataFrame({"a": floats(), "b": floats()}),
    index=lambda: pd.Index(floats()),
    extension_array=lambda: pd.Series(floats()).array,
    on_arrow=lambda: pd.Series(floats(), dtype="float32[pyarrow]"),
    polars=lambda: pl.Series(floats()),
    one_chunk=lambda: pa.chunked_array([floats()]),
)
def test_a_view_shares_a_column_but_cannot_write_it(probe, make):
    column = make()
    plain = np.asarray(column)
    assert probe.address_of(column) == plain.ctypes.data
    assert probe.sum_f32(column) == plain.sum()
    assert type(probe.copy_of(column)) is np.ndarray
    assert not probe.optional_tensor(column).flags.writeable
    with pytest.raises(TypeError, match=r"read-only.*pass a writable tensor"):
        probe.fill_f32(column, 0)


def test_writes_reach_what_wraps_an_array(probe):
    data = floats()
    probe.fill_f32(xr.DataArray(data)[1:], 7)
    probe.fill_f32(Wrapping(lambda: data[:1]), 5)
    assert data.tolist() == [5, 7, 7]


def test_a_tensor_keeps_the_memory_of_its_column(probe):
    read = probe.keep_view(pl.Series(np.full(100_000, 2, np.float32)) + 1)
    assert set(read()) == {3}


@each(
    mixed_frame=lambda: pd.DataFrame({"a": floats(), "b": np.ones(3, np.int8)}),
    categories=lambda: pd.Series(floats(), dtype="category"),
    chunks=lambda: pa.chunked_array([floats(), floats()]),
    booleans=lambda: pa.array([True]),
    image=lambda: Image.new("F", (2, 2)),
    copying=lambda: Wrapping(floats),
    list=lambda: [1.0],
    number=lambda: 1.0,
)
def test_a_view_names_the_cure_for_what_it_cannot_share(probe, make):
    with pytest.raises(TypeError, match=r"sum_f32\(\): argument 'x' must be .*`np\.array`"):
        probe.sum_f32(make())
    with pytest.raises(TypeError, match=r"fill_f32\(\): argument 'out' must be .*`np\.array`"):
        probe.fill_f32(make(), 0)


def test_a_numpy_scalar_is_a_read_only_tensor_of_its_dtype(probe):
    assert probe.sum_f32(np.float32(2)) == 2
    for scalar in np.float64(1.5), np.uint8(3), np.bool_(True), np.complex64(2j):
        copy = probe.copy_of(scalar)
        assert (type(copy), copy.shape, copy.dtype, copy) == (np.ndarray, (), scalar.dtype, scalar)
    with pytest.raises(TypeError, match="pass a writable tensor"):
        probe.fill_f32(np.float32(1), 0)
    with pytest.raises(TypeError, match="convert it to float32 first"):
        probe.sum_f32(np.float64(1))


def test_tf_numpy_function_passes_scalars(probe):
    assert float(tf.numpy_function(probe.copy_of, [tf.constant(2.0)], tf.float32)) == 2


def test_every_kind_of_parameter(probe):
    views = [pd.Series(floats()), np.float32(1)]
    shapes = probe.shapes_in("", views, 1, [[1, 2]], last=range(4))
    assert [list(shape) for shape in shapes] == [[3], [], [], [1, 2], [4]]
    assert len(probe.shapes_in(last=None, views=views)) == 2
    with pytest.raises(TypeError, match=r"shapes_in\(\): argument 'rest'\[1\]\[0\] must be a n"):
        probe.shapes_in("", [], 1, ["a"])
    with pytest.raises(TypeError, match=r"shapes_in\(\): argument 'views'\[1\] has nulls"):
        probe.shapes_in(views=[floats(), pl.Series([1.0, None])])
    with pytest.raises(TypeError, match=r"must be a 1-d uint8 tensor.*\[1, 1\]"):
        probe.converted_u8_vector([[1]])


def test_a_generic_function(probe):
    single = pd.Series(floats())
    assert probe.dtype_of_converted(single, single)[0].dtype == np.float32
    assert [x.tolist() for x in probe.dtype_of_converted([0.1], 2)] == [[0.1], 2]
    assert probe.dtype_of_converted([0.1], 2, single)[0].dtype == np.float32
    with pytest.raises(TypeError, match=r"argument '_like' must be .*got \S+; pass an array"):
        probe.dtype_of_converted(1, 2, [3])


def test_a_parameter_that_takes_any_value_gets_the_object_itself(probe):
    series = pd.Series(floats())
    assert probe.echo(series) is series


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
def test_an_objects_own_exception_arrives_unchanged(probe, error):
    def fail():
        raise error

    for function in probe.converted_f32, probe.sum_f32:
        with pytest.raises(type(error)) as caught:
            function(Wrapping(fail))
        assert caught.value is error


def test_nothing_is_leaked(probe):
    data = floats()
    values = Wrapping(lambda: data), [data, data], [data, [1]]
    before = sys.getrefcount(data)
    for _ in range(10):
        probe.sum_f32(values[0]), probe.converted_f32(values[1])
        with pytest.raises(ValueError, match="ragged"):
            probe.converted_f32(values[2])
    assert sys.getrefcount(data) == before


def test_lists_need_no_numpy():
    code = """
        import sys
        sys.modules["numpy"] = None
        import dlbridge, dlbridge_probe as probe
        result = probe.converted_i64([[1, 2]])
        print(type(result) is dlbridge.Tensor, memoryview(result).tolist())
    """
    assert run_python(code).stdout == "True [[1, 2]]\n"
