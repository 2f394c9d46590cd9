"""Rust's types take Python's other sequences, mappings, sets, enums, time spans and columns."""

import array
import collections
import enum
import re
import sys
import types
from datetime import timedelta

import array_api_strict
import dlbridge
import dlbridge_probe as probe
import jax.numpy as jnp
import ml_dtypes
import mlx.core as mx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from tensors.kinds import skip_if


@pytest.fixture(params=["extension", "library"])
def module(request):
    return probe if request.param == "extension" else dlbridge.load_module(probe.PLUGIN_PATH)


@pytest.fixture
def through(module):
    return lambda name, x: getattr(module, f"as_{name}")(x)


class Endless:
    """Is no registered sequence, and has an element at any index."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index


class Method(enum.Enum):
    FIRST = "euler"
    RUNGE_KUTTA = 4
    Euler = "Euler's method"
    HEUN = "heun"


@pytest.mark.parametrize(
    "x",
    [
        range(3),
        collections.deque([0, 1, 2]),
        collections.UserList([0, 1, 2]),
        array.array("h", [0, 1, 2]),
        b"\0\1\2",
        Endless(),
        np.arange(3),
        np.array([2, 9, 1, 9, 0], np.uint8)[::-2],
        np.arange(3).astype(object),
        torch.arange(3),
        jnp.arange(3),
        tf.range(3),
        dlbridge.from_dlpack(np.arange(3)),
        pd.Series([0, 1, 2], index=[2, 1, 0]),
        pd.RangeIndex(3),
        pl.Series([0, 1, 2]),
        pa.array([0, 1, 2]),
        pa.chunked_array([[0], [1, 2]]),
    ],
    ids=lambda x: type(x).__name__,
)
def test_any_sequence_or_vector_makes_a_vec_or_an_array(through, x):
    for name in "ints", "triple", "floats", "nullable_u64s":
        assert through(name, x) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("ints", np.zeros(0), []),
        ("ints", np.array([True]), [1]),
        ("bools", torch.tensor([True, False]), [True, False]),
        ("floats", np.array([0.5, np.inf], ml_dtypes.bfloat16), [0.5, np.inf]),
        ("nullable_u64s", np.array([2**64 - 1], np.uint64), [2**64 - 1]),
        ("nullable_u64s", pd.Series([2**60 + 1, None], dtype="Int64"), [2**60 + 1, None]),
        ("nullable_u64s", pd.Categorical([2**60 + 1, None]), [2**60 + 1, None]),
        ("nullable_strings", pd.Series([None], dtype="float[pyarrow]"), [None]),
        ("nullable_u64s", pl.Series([1, None]), [1, None]),
        ("shape", np.array([2, 3]), (2, 3)),
        ("pair", collections.deque(["a", 1]), ("a", 1.0)),
        ("tree", collections.deque([range(0)]), [[]]),
        ("table", types.MappingProxyType({"a": range(1)}), {"a": [0]}),
        ("table", collections.ChainMap({"a": [1]}, {"a": [2], "b": []}), {"a": [1], "b": []}),
        ("map", collections.UserDict(a=1), {"a": 1}),
        ("figure", types.MappingProxyType({"circle": 1}), {"circle": 1.0}),
        ("char", "😀", "😀"),
        ("sorted_set", frozenset("ba"), {"a", "b"}),
        ("set", {1: 0}.keys(), {1}),
        ("set", [1, 1], {1}),
        ("set", np.arange(2), {0, 1}),
    ],
)
def test_values_that_stand_for_a_builtin(through, module, name, x, expected):
    got = through(name, x)
    # The call ABI has no set.
    is_array = module is not probe and isinstance(expected, set)
    assert (sorted(got) == sorted(expected)) if is_array else (got == expected)


def test_an_extension_takes_columns_that_are_no_tensors():
    assert probe.as_nullable_u64s(pa.array([1, None])) == [1, None]
    assert probe.as_nullable_u64s(np.ma.array([1, 2], mask=[0, 1])) == [1, None]
    assert probe.as_bools(pa.array([True])) == [True]
    assert probe.as_ints(np.array([1], ">i4")) == [1]


def test_nan_is_a_null_of_pandas_only_where_it_is_no_number(through):
    assert np.isnan(through("floats", pd.Series([np.nan]))[0])
    assert through("nullable_strings", pd.Series(["a", np.nan], dtype=object)) == ["a", None]


def test_a_tensor_that_is_read_as_a_vec_does_not_decide_the_results_kind():
    assert type(probe.zeros_shaped(np.array([2]), torch.ones(1))) is torch.Tensor


def string_dtype(texts):
    skip_if(not hasattr(np.dtypes, "StringDType"))
    return np.array(texts, np.dtypes.StringDType(na_object=None))


TEXT_COLUMNS = {
    "objects": lambda texts: np.array(texts, object),
    "StringDType": string_dtype,
    "arrow": pa.array,
    "arrow view": lambda texts: pa.array(texts, pa.string_view()),
    "arrow slice": lambda texts: pa.array(["x", *texts], pa.large_string())[1:],
    "arrow dictionary": lambda texts: pa.array(texts).dictionary_encode(),
    "arrow chunks": lambda texts: pa.chunked_array([texts[:1], texts[1:]]),
    "pandas": pd.Series,
    "pandas string": lambda texts: pd.array(texts, "string"),
    "pandas category": lambda texts: pd.Series(pa.array(texts).dictionary_encode().to_pandas()),
    "pandas index": pd.Index,
    "polars": pl.Series,
    "polars category": lambda texts: pl.Series(texts, dtype=pl.Categorical),
}


@pytest.mark.parametrize("make", TEXT_COLUMNS.values(), ids=TEXT_COLUMNS)
def test_text_columns_arrive_whole(module, make):
    texts = ["é\0\0", "", "a text that is too long to be stored inline"]
    assert module.as_strings(make(texts)) == module.result_as_strings(lambda: make(texts)) == texts
    assert module.as_nullable_strings(make([*texts, None])) == [*texts, None]
    with pytest.raises(TypeError, match=r"'x'\[3\] must be a str, got None"):
        module.as_strings(make([*texts, None]))


@pytest.mark.parametrize(
    "make", [lambda items: np.array(items, object), pa.array, pd.Series, pl.Series, tf.constant]
)
def test_columns_of_bytes_arrive_whole(module, make):
    items = [b"\xff\0\0", b""]
    assert module.as_byte_strings(make(items)) == items


def test_the_padding_of_fixed_width_text_is_dropped(module):
    assert module.as_strings(np.array(["a\0b", "c"])[::-1]) == ["c", "a\0b"]
    assert module.as_byte_strings(np.array([b"abc", b"d"])) == [b"abc", b"d"]


def test_an_array_of_text_is_a_value_that_comes_back_as_itself():
    texts = np.array(["a"])
    assert probe.echo(texts) is texts


def test_time_spans_arrive_exactly(module):
    spans = {
        timedelta.max: (86_400 * 10**9) * 10**9 - 1000,
        pd.Timedelta(days=400, nanoseconds=1): 400 * 86_400 * 10**9 + 1,
        np.timedelta64(10**6, "D"): 10**6 * 86_400 * 10**9,
        np.timedelta64(7, "ns"): 7,
        2: 2 * 10**9,
        np.float32(0.5): 5 * 10**8,
    }
    for span, nanoseconds in spans.items():
        assert module.nanoseconds_of([span]) == [nanoseconds]


def test_a_duration_returns_as_a_timedelta_or_as_seconds(through, module):
    assert through("duration", 1.5) == (timedelta(seconds=1.5) if module is probe else 1.5)
    assert probe.as_duration(timedelta.max) == timedelta.max
    assert probe.nanoseconds_of(np.array([7], "m8[ns]")) == [7]
    with pytest.raises(OverflowError):
        probe.as_duration(1e18)


@pytest.mark.parametrize(
    ("member", "name"),
    [(Method.FIRST, "euler"), (Method.RUNGE_KUTTA, "runge_kutta"), (Method.Euler, "euler")],
)
def test_an_enums_member_names_a_variant_by_value_or_else_by_name(through, member, name):
    assert through("options", {"rate": 1, "span": (0, 1), "method": member})["method"] == name


def test_an_extension_knows_the_name_of_a_member_that_is_an_int_or_a_str():
    assert probe.as_figure(enum.IntEnum("Kind", "NO_FIGURE").NO_FIGURE) == "no-figure"
    assert probe.as_figure(enum.Enum("Kind", {"POINT": "."}, type=str).POINT) == "point"


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("figure", "no-figure"),
        ("figure", {"line": (1, 2)}),
        ("figure", {"box": {"side-length": 2, "filled": True}}),
        ("figure", {"group": ["point", {"group": [{"circle": 1.5}]}]}),
        *(("size", x) for x in ["auto", 3, (3, 4), {"width": 3, "height": 4}]),
    ],
)
def test_enums_with_fields_come_back_as_they_went(through, name, x):
    assert through(name, x) == x


def test_a_variants_fields_are_read_as_a_structs_are(through):
    assert through("figure", {"box": {"side-length": 2}})["box"]["filled"] is False
    assert through("size", types.SimpleNamespace(width=1, height=2)) == {"width": 1, "height": 2}


DTYPES = [
    *[tf.float32, jnp.float32, mx.float32, array_api_strict.float32],
    *[pa.float32(), pl.Float32, pl.Float32(), pd.Float32Dtype()],
]


@pytest.mark.parametrize(
    ("x", "name"),
    [
        *((x, "float32") for x in DTYPES),
        *((x, "bool") for x in [tf.bool, jnp.bool_, mx.bool_, pa.bool_(), pl.Boolean]),
        *((x, "bfloat16") for x in [tf.bfloat16, jnp.bfloat16, mx.bfloat16]),
        (pa.float16(), "float16"),
        (pa.float64(), "float64"),
    ],
    ids=str,
)
def test_each_frameworks_dtype_is_a_dtype(through, x, name):
    assert str(through("dtype", x)) == name
    assert dlbridge.DataType(name) == x
    assert probe.echo(x) is x


@pytest.mark.parametrize("name", ["int8", "bool", "bfloat16", "complex64"])
def test_frameworks_take_our_dtype(name):
    dtype = dlbridge.DataType(name)
    assert np.zeros(1, dtype).dtype.name == jnp.zeros(1, dtype).dtype.name == name
    assert tf.as_dtype(dtype).name == name


def test_dtypes_that_only_one_side_has():
    with pytest.raises(TypeError):
        np.dtype(dlbridge.DataType("float32x4"))
    assert dlbridge.Spec(tf.string, [2]) == dlbridge.Spec(bytes, [2])


def holds_itself():
    items = collections.deque()
    items.extend([items, items])
    return items


@pytest.mark.parametrize(
    ("name", "x", "error", "message"),
    [
        ("strings", "ab", TypeError, " must be a list or tuple, got str"),
        ("strings", collections.UserString("ab"), TypeError, " must be a list or tuple"),
        ("strings", np.array("ab"), TypeError, " must be "),
        ("strings", pd.DataFrame({"a": ["b"]}), TypeError, " must be "),
        ("strings", pl.DataFrame({"a": ["b"]}), TypeError, " must be "),
        ("strings", collections.UserDict(a=1), TypeError, " must be a list or tuple"),
        ("strings", np.array([b"a"]), TypeError, "[0] must be a str, got bytes"),
        ("ints", {1}, TypeError, " must be a list or tuple"),
        ("ints", iter([1]), TypeError, " must be a list or tuple"),
        ("ints", np.ones(1), TypeError, "[0] must be an int, got float"),
        ("ints", np.ones((1, 1), int), TypeError, " must be a sequence, or a 1-d tensor of real"),
        ("ints", np.array(1), TypeError, " must be a sequence, or a 1-d tensor of real"),
        ("floats", np.ones(1, complex), TypeError, " must be a sequence, or a 1-d tensor of real"),
        ("floats", np.array([0, 1e39]), OverflowError, "[1] is out of the range of f32"),
        ("bools", np.ones(1, int), TypeError, "[0] must be a bool, got int"),
        ("triple", np.array([1, 2, 256]), OverflowError, "[2] is out of the range of u8"),
        ("triple", range(10**15), ValueError, " must be a tuple or list of length 3, got length 1"),
        ("tree", holds_itself(), ValueError, "[0]"),
        ("table", types.MappingProxyType({"a": "b"}), TypeError, "['a'] must be a list or tuple"),
        ("set", "12", TypeError, " must be a set or a sequence, got str"),
        ("set", {1: 2}, TypeError, " must be a set or a sequence"),
        ("set", {"a"}, TypeError, "[0] must be an int, got str"),
        ("char", "ab", ValueError, " must be a str of one character, got 'ab'"),
        ("char", "", ValueError, " must be a str of one character, got ''"),
        ("char", 97, TypeError, " must be a str of one character, got int"),
        ("duration", "1s", TypeError, " must be a timedelta or a number of seconds, got str"),
        ("duration", np.timedelta64("NaT", "s"), TypeError, " must be a timedelta or a number"),
        ("duration", timedelta(seconds=-0.5), ValueError, " must be a duration of zero or more"),
        ("duration", float("nan"), ValueError, " must be a duration of zero or more, got NaN"),
        ("duration", float("inf"), OverflowError, " is out of the range of Duration"),
        ("figure", Method.HEUN, ValueError, " must be one of 'point', 'no-figure' or a dict with"),
        ("figure", "circle", ValueError, " must be one of 'point', 'no-figure' or a dict with"),
        ("figure", {"circle": 1, "line": (1, 2)}, ValueError, " must be one of 'point', "),
        ("figure", {"square": {}}, ValueError, " must be one of 'point', "),
        ("figure", {"box": {"side": 1}}, TypeError, "['box'] has the unknown key 'side'"),
        ("figure", {"group": [{"line": (1, "")}]}, TypeError, "['group'][0]['line'][1] must be"),
        ("size", -1, TypeError, " fits no variant: it is none of 'auto'; as square, it is out of"),
        ("dtype", tf.string, TypeError, " must be a dtype"),
        ("dtype", pa.list_(pa.float32()), TypeError, " must be a dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_function_the_argument_and_the_path(through, name, x, error, message):
    with pytest.raises(error, match=re.escape(f"as_{name}(): argument 'x'{message}")):
        through(name, x)


def test_a_sequence_that_is_too_long_is_a_memory_error(through):
    for x in range(sys.maxsize), np.broadcast_to(1, [2**50]):
        with pytest.raises(MemoryError):
            through("ints", x)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), LookupError()])
def test_a_sequences_own_exception_passes_through_even_a_union(through, error):
    class Failing(Endless):
        def __len__(self):
            raise error

    for name in "ints", "size":
        with pytest.raises(type(error)) as caught:
            through(name, Failing())
        assert caught.value is error
