"""Typed parameters and results, on the direct path and on the type-erased one."""

import collections
import ctypes
import dataclasses
import enum
import fractions
import operator
import pathlib
import re
import types

import dlbridge
import dlbridge_probe as probe
import ml_dtypes
import numpy as np
import pytest
import torch


@pytest.fixture(params=["direct", "erased"])
def through(request):
    """Calls the probe's `as_<name>`."""
    prepare = dlbridge.convert_func if request.param == "erased" else lambda f: f
    return lambda name, x: prepare(getattr(probe, f"as_{name}"))(x)


class Index:
    def __index__(self):
        return 7


class Level(enum.IntEnum):
    HIGH = 7


@dataclasses.dataclass
class Options:
    rate: object = 0.5
    method: object = "runge_kutta"
    span: object = (0, 9)
    limit: object = None


OPTIONS = dataclasses.asdict(Options())


@pytest.mark.parametrize("name", ["i8", "u8", "i32", "i64", "u64", "i128", "u128"])
def test_integers_cross_up_to_their_bounds_and_overflow_beyond(through, name):
    size = 2 ** int(name[1:])
    low = -size // 2 if name[0] == "i" else 0
    high = low + size - 1
    assert [through(name, x) for x in (low, 0, high)] == [low, 0, high]
    for x in low - 1, high + 1, 10**100, -(10**100):
        with pytest.raises(OverflowError, match=rf"'x' is out of the range of {name} \({low} to"):
            through(name, x)


def test_floats_round_as_python_does_and_overflow(through):
    for x in 3, True, 2**64 + 2**11 + 1, -(2**200) - 2**147 - 1, 2**200 + 2**147, 2**1023:
        assert repr(through("f64", x)) == repr(float(x))
    assert through("f32", float("inf")) == float("inf")
    for name, x in ("f64", 2**1024 - 1), ("f64", -(10**4000)), ("f32", 1e39):
        with pytest.raises(OverflowError):
            through(name, x)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        *(("i32", x, 7) for x in [np.int8(7), np.uint64(7), np.array(7), torch.tensor(7)]),
        *(("i32", x, 7) for x in [Index(), Level.HIGH]),
        ("u64", np.uint64(2**64 - 1), 2**64 - 1),
        *(("f64", t(0.5), 0.5) for t in [np.float16, np.float64, ml_dtypes.bfloat16, torch.tensor]),
        ("f64", fractions.Fraction(1, 2), 0.5),
        *(("bool", x, True) for x in [np.True_, torch.tensor(True)]),
        ("str", "é\0" * 9, "é\0" * 9),
        ("str", np.str_("a"), "a"),
        ("bytes", bytearray(b"\xff" * 9), b"\xff" * 9),
        ("shape", torch.Size([2, 3]), (2, 3)),
        ("shape", [np.int64(2)], (2,)),
        ("option", None, None),
        ("option", 3, 3),
    ],
)
def test_other_libraries_values_count_as_the_builtin(through, name, x, expected):
    got = through(name, x)
    assert (type(got), got) == (type(expected), expected)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("ints", (1, 2), [1, 2]),
        ("ints", dlbridge.List([1, 2]), [1, 2]),
        ("ints", probe.echo([1, 2]), [1, 2]),
        ("triple", [1, 2, 3], [1, 2, 3]),
        ("pair", ["a", 1], ("a", 1.0)),
        ("table", {"a": [1], "b": ()}, {"a": [1], "b": []}),
        ("table", dlbridge.Dict(a=[1]), {"a": [1]}),
        ("sorted", collections.OrderedDict({2: b"b", 1: b"a"}), {1: b"a", 2: b"b"}),
        ("options", OPTIONS, OPTIONS),
        ("options", Options(limit=3), {**OPTIONS, "limit": 3}),
        ("options", {"span": [0, 9], "method": "runge_kutta", "rate": 0.5}, OPTIONS),
        ("tree", [[], [[]]], [[], [[]]]),
    ],
)
def test_collections_and_derived_types(through, name, x, expected):
    assert through(name, x) == expected


def test_the_direct_path_returns_builtins():
    assert repr(probe.as_options(Options())) == repr(OPTIONS)
    assert repr(probe.as_sorted({2: b"b", 1: b"a"})) == "{1: b'a', 2: b'b'}"
    assert repr(probe.as_ints((1,))) == "[1]"
    assert probe.as_path("a/\udcff") == pathlib.Path("a/\udcff")


@pytest.mark.parametrize("x", ["a/b", b"a/b", pathlib.Path("a/b")])
def test_paths(through, x):
    assert str(through("path", x)) == "a/b"


def test_pointers(through):
    assert through("pointer", ctypes.c_void_p(8)).value == 8


@pytest.mark.parametrize(
    ("x", "name"),
    [
        *((x, "float32") for x in ["float32", np.dtype("f4"), np.float32, torch.float32]),
        *((x, "bfloat16") for x in [torch.bfloat16, ml_dtypes.bfloat16]),
        *((x, "bool") for x in [np.dtype(bool), torch.bool, dlbridge.DataType("bool")]),
    ],
)
def test_dtypes(through, x, name):
    got = through("dtype", x)
    assert (type(got), str(got), hash(got)) == (dlbridge.DataType, name, hash(name))
    assert got == x
    assert got != "int8"


@pytest.mark.parametrize("x", ["cuda:1", torch.device("cuda", 1), dlbridge.Device("cuda:1")])
def test_devices(through, x):
    got = through("device", x)
    assert (repr(got), got.type, got.index) == ("dlbridge.Device('cuda:1')", "cuda", 1)
    assert got == x
    assert got != "cuda:0"


@pytest.mark.parametrize(
    ("name", "x", "error", "message"),
    [
        ("i32", 1.0, TypeError, " must be an int, got float"),
        ("i32", "1", TypeError, " must be an int, got str"),
        ("i32", np.ones(1, int), TypeError, " must be an int"),
        ("f64", np.complex64(1), TypeError, " must be a float"),
        ("f64", None, TypeError, " must be a float, got None"),
        ("bool", 1, TypeError, " must be a bool, got int"),
        ("str", b"a", TypeError, " must be a str, got bytes"),
        ("bytes", "a", TypeError, " must be bytes, got str"),
        ("path", 3, TypeError, " must be a path, got int"),
        ("pointer", 8, TypeError, " must be a ctypes.c_void_p, got int"),
        ("dtype", "float33x", ValueError, " must be a dtype, got 'float33x'"),
        ("dtype", np.dtype(">f4"), TypeError, " must be a dtype"),
        ("dtype", print, TypeError, " must be a dtype"),
        ("device", "cuda:one", ValueError, " must be a device, got 'cuda:one'"),
        ("ints", "12", TypeError, " must be a list or tuple, got str"),
        ("ints", [1, None], TypeError, "[1] must be an int, got None"),
        ("triple", [1], ValueError, " must be a tuple or list of length 3, got length 1"),
        ("table", [], TypeError, " must be a dict"),
        ("table", {1: []}, TypeError, " has a key that must be a str, got int"),
        ("table", {"a": [1, 256]}, OverflowError, "['a'][1] is out of the range of u8"),
        ("options", {**OPTIONS, "limt": 1}, TypeError, " has the unknown key 'limt'"),
        ("options", {"rate": 1}, TypeError, " lacks the key 'method'"),
        ("options", {**OPTIONS, "span": (0, "")}, TypeError, "['span'][1] must be an int"),
        ("options", Options(method="rk"), ValueError, ".method must be one of 'euler', 'runge_"),
        ("options", 3, TypeError, " must be a dict or an object with the fields 'rate', "),
    ],
)
def test_errors_name_the_function_the_argument_and_the_path(through, name, x, error, message):
    with pytest.raises(error, match=re.escape(f"as_{name}(): argument 'x'{message}")):
        through(name, x)


def test_an_error_names_the_attribute_that_an_object_lacks(through):
    with pytest.raises(TypeError, match=r"fields .* got .*, which lacks 'method'$"):
        through("options", types.SimpleNamespace(rate=1))


def test_a_users_exception_passes_through_a_conversion(through):
    class Interrupting:
        def __index__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        through("ints", [Interrupting()])


@pytest.mark.parametrize("length", [127, 128, 129, 256, 1000])
@pytest.mark.parametrize("odd_one", [5, 2**40, True, Index(), np.int16(3)])
def test_a_long_list_of_ints_arrives_whole(through, length, odd_one):
    for place in 0, 126, length - 1:
        items = [*range(place), odd_one, *range(-1, place - length, -1)]
        assert list(through("ints", items)) == [operator.index(item) for item in items]


def test_an_int_that_does_not_fit_is_named_wherever_it_is():
    for place in 0, 127, 128, 299:
        sizes = [256 if index == place else 255 for index in range(300)]
        with pytest.raises(OverflowError, match=rf"'sizes'\[{place}\] is out of the range of u8"):
            probe.nested_options(1, sizes=sizes, flag=True)


def test_a_list_that_shrinks_while_it_is_read_is_an_error():
    class Shrinking:
        def __index__(self):
            items.clear()
            return 0

    items = [Shrinking(), 1]
    with pytest.raises(ValueError, match="shrank"):
        probe.as_ints(items)


def test_a_lone_surrogate_is_an_error(through):
    with pytest.raises(UnicodeEncodeError):
        through("str", "\ud800")


def test_a_callbacks_result_is_read_as_the_rust_type():
    loss, batch = probe.result_as_batch(lambda: (1, {"mask": np.ones(2), "dtype": np.int8}))
    assert (repr(loss), batch["mask"].shape, batch["dtype"]) == ("1.0", (2,), "int8")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((1.0, {"mask": "all"}), "result[1]['mask'] must be a tensor, got str"),
        ((1.0, {}), "result[1] lacks the key 'mask'"),
        (("", {}), "result[0] must be a float, got str"),
        (None, "result must be a tuple or list of length 2, got None"),
        ((1.0, {"mask": np.ma.ones(1)}), "result[1]['mask'] is a masked array"),
    ],
)
def test_a_callbacks_wrong_result_is_reported_with_its_path(result, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        probe.result_as_batch(lambda: result)


def test_keywords_reach_callbacks():
    class Callable:
        def __call__(self, a, *, b, c):
            return a, b, c

    for f in Callable(), Callable().__call__:
        assert probe.apply_with_keywords(f, 1, keywords=[("c", 3), ("b", 2)]) == (1, 2, 3)
        assert dlbridge.convert_func(f)(1, c=3, b=2) == (1, 2, 3)
        with pytest.raises(TypeError, match="'b' is given twice"):
            probe.apply_with_keywords(f, 1, keywords=[("b", 3), ("b", 2)])
        with pytest.raises(TypeError, match="unexpected keyword argument 'd'"):
            probe.apply_with_keywords(f, 1, keywords=[("d", 3)])
    assert probe.apply_with_keywords(probe.greet, "x", keywords=[("greeting", "hi")]) == "hi, x"
