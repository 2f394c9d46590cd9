"""Python functions as operations: tokens, arguments and checked results."""

import copy
import ctypes
import decimal
import gc
import pickle
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from dlbridge import Spec, py_func
from tensors.handmade import CUDA, Producer, Source
from tensors.kinds import OLD_NUMPY

MODES = pytest.mark.parametrize("mode", ["numpy", "eager"])
F32 = Spec("float32")
TEXTS = Spec(str, (None,))


def result_of(value, out, mode="numpy"):
    return probe.apply(py_func(lambda: value, out, mode))


def test_tokens_are_strings_that_are_never_reused():
    tokens = [py_func(print).token for _ in range(100)]
    assert len(set(tokens)) == 100 and all(isinstance(token, str) for token in tokens)
    assert isinstance(py_func(print), dlbridge.Function)
    assert dlbridge.convert_func(print).token is None


@MODES
@pytest.mark.parametrize("call", [probe.call_by_token, probe.call_by_token_on_thread])
def test_an_engine_calls_by_token(mode, call):
    op = py_func(lambda x, k: x * k, [F32], mode)
    assert call(op.token, np.ones(2, np.float32), 3).tolist() == [3, 3]


def test_the_table_holds_functions_weakly():
    def f():
        pass

    op, alive = py_func(f), weakref.ref(f)
    token = op.token
    probe.store(op)
    del op, f
    assert probe.call_by_token(token) is None  # Rust's handle is enough
    probe.store(None)
    assert alive() is None
    with pytest.raises(ValueError, match=f"the token '{token}' is unknown"):
        probe.call_by_token(token)
    assert probe.status_of(lambda: probe.call_by_token("other")) == "INVALID_ARGUMENT"


def test_a_cycle_through_an_operation_is_collected():
    class Layer:
        def __init__(self):
            self.op = py_func(self.run)

        def run(self):
            pass

    alive = weakref.ref(Layer())
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("x", [np.ones(2, np.float32), torch.ones(2)], ids=type)
def test_numpy_mode_gives_read_only_arrays_on_the_same_memory(x):
    seen = []
    probe.apply(py_func(lambda a, nested: seen.extend([a, nested["k"][0]])), x, {"k": [x]})
    for array in seen:
        assert type(array) is np.ndarray and array.ctypes.data == probe.address_of(x)
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2
        with pytest.raises(ValueError):
            array.flags.writeable = True
    assert len(seen) == 2


def test_eager_mode_gives_the_frameworks_own_tensors():
    seen, x = [], torch.ones(2)
    op = py_func(seen.append, mode="eager")
    probe.apply_on_thread(op, x)
    op(x)
    probe.call_by_token(op.token, x)
    assert [item is x for item in seen] == [True] * 3

    seen.clear()
    probe.lend(op)
    probe.apply(op, np.ones(1))
    probe.apply(py_func(seen.append, mode="eager", tensor_cls=torch.Tensor), np.ones(1))
    assert [type(item) for item in seen] == [dlbridge.Tensor, np.ndarray, torch.Tensor]


def test_eager_mode_leaves_a_tensor_on_its_device():
    seen = []
    op = py_func(lambda x: seen.append(x.device) or x, [F32], "eager", tensor_cls=dlbridge.Tensor)
    assert (
        op(dlbridge.from_dlpack(Producer(Source(device=(CUDA, 1))))).device == "cuda:1" == seen[0]
    )


@MODES
def test_none_one_and_many_results(mode):
    a = np.ones(2, np.float32)
    assert result_of(None, [], mode) is result_of((), [], mode) is None
    for one in a, [a], (a,):
        assert result_of(one, [F32], mode).data_ptr() == a.ctypes.data
    many = result_of((a, 2), [F32, Spec("int8", ())], mode)
    assert [np.asarray(output).tolist() for output in many] == [[1, 1], 2]


def test_results_come_out_in_the_callers_kind():
    op = py_func(lambda x: (x + 1, 2), [F32, F32])
    assert [type(output) for output in op(torch.ones(1))] == [torch.Tensor] * 2


def test_one_operation_can_return_anothers_outputs():
    inner = py_func(lambda: (1, 2), [F32, F32])
    assert [np.asarray(x) for x in py_func(lambda: inner(), [F32, F32])()] == [1, 2]


@MODES
@pytest.mark.parametrize(
    ("value", "spec", "expected"),
    [
        (1, F32, np.float32(1)),
        (0.1, F32, np.float32(0.1)),
        (2.0, Spec("int32"), np.int32(2)),
        (True, Spec("bool"), np.True_),
        (2**64 - 1, Spec("uint64"), np.uint64(2**64 - 1)),
        (1 + 2j, Spec("complex64"), np.complex64(1 + 2j)),
        (np.float32(3), Spec(np.float32, ()), np.float32(3)),
        ([[[1, 2], (3, 4)]], Spec(np.int16, (None, 2)), np.int16([[1, 2], [3, 4]])),
        ([[]], Spec("float64", (None,)), np.float64([])),
    ],
)
def test_scalars_and_lists_take_the_declared_dtype(mode, value, spec, expected):
    np.testing.assert_array_equal(np.asarray(result_of(value, spec, mode)), expected, strict=True)


def holds_itself():
    items = []
    items.append(items)
    return [items]


@MODES
@pytest.mark.parametrize(
    ("value", "out", "message"),
    [
        (None, [F32], "declared 1 output but got 0; output 0 is missing"),
        ([1.0, 2.0], [F32], "declared 1 output but got 2; output 1 is not declared"),
        (1.0, [], "declared 0 outputs but got 1"),
        ((1, np.ones(2)), [F32, F32], r"output 1 must be a tensor of float32, got .* float64\[2\]"),
        (np.ones(2, np.int8), [F32], "output 0 .* never cast"),
        (np.ones(2, ">f4"), [F32], "output 0 .* byte order"),
        (
            torch.ones(2, 3),
            [Spec("float32", (None, 4))],
            r"must be float32\[None, 4\], got .*\[2, 3\]",
        ),
        (torch.ones(2), [Spec("float32", ())], r"output 0 must be float32\[\]"),
        (1.5, [Spec("int32")], "output 0 .* 1.5, which int32 cannot hold"),
        (300, [Spec("uint8")], "output 0 .* 300, which uint8 cannot hold"),
        (2**24 + 1, [F32], "output 0 .* cannot hold"),
        (2**200, [F32], "output 0 "),
        (1e300, [F32], "output 0 .* cannot hold"),
        (1j, [F32], "output 0 .* cannot hold"),
        (2, [Spec("bool")], "output 0 .* cannot hold"),
        ([[[1], [2, 3]]], [F32], "output 0 .* uneven"),
        ([[1, [2]]], [F32], "output 0 .* uneven"),
        (holds_itself(), [F32], "output 0 .* deeper"),
        ([None], [F32], "output 0 must be a tensor of float32, got None"),
        ({"a": 1}, [F32], "output 0 must be a tensor of float32, got dict"),
        ("1", [F32], "output 0 must be a tensor of float32, got str"),
        (decimal.Decimal("1.5"), [F32], "output 0 must be .* float32, got decimal.Decimal"),
        ("ab", [Spec(str, (2,))], r"output 0 must be str\[2\], got str"),
        (["a"], [Spec(str, (2,))], r"output 0 must be str\[2\] of length 2, got length 1"),
        (["a", None], [TEXTS], r"output 0\[1\] must be a str, got None"),
        ([b"a", "b"], [Spec(bytes, (2,))], r"output 0\[1\] must be bytes, got str"),
        (np.ones(1), [TEXTS], r"output 0\[0\] must be a str, got float"),
        (np.array([["a"]]), [TEXTS], r"output 0\[0\] must be a str, got list"),
        (np.array(["a"]), [Spec(str)], "output 0 must be a str, got numpy.ndarray"),
        ([["a"], []], [Spec(str, (2, None))], r"0\[1\] must be .* of length 1, got length 0"),
        (b"a", [Spec(str)], "output 0 must be a str, got bytes"),
        ("\ud800", [Spec(str)], "output 0 "),
        (torch.ones(1, requires_grad=True), [F32], "output 0 requires grad"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_mismatch_is_invalid_argument_and_names_the_output(mode, value, out, message):
    op = py_func(lambda: value, out, mode)
    assert probe.status_of(op) == "INVALID_ARGUMENT"
    with pytest.raises((TypeError, ValueError), match=f"^{op.token}: .*{message}"):
        op()


@MODES
def test_strings_and_bytes_cross_whole(mode):
    op = py_func(lambda text, data: (text + "\0", data + b"\0"), [Spec(str), Spec("bytes")], mode)
    assert probe.apply_on_thread(op, "é", b"\xff") == ["é\0", b"\xff\0"]


@MODES
@pytest.mark.parametrize(
    ("value", "spec", "expected"),
    [
        (["é\0", ""], TEXTS, ["é\0", ""]),
        (["a"], TEXTS, ["a"]),
        ([["a"]], TEXTS, ["a"]),
        ([], TEXTS, []),
        (np.array([b"a\0\0", b"\0"], object), Spec(bytes, (2,)), [b"a\0\0", b"\0"]),
        (np.array(["a\0"], object if OLD_NUMPY else "T"), TEXTS, ["a\0"]),
        (np.array([["a", "bcd"]]), Spec(np.str_, (None, 2)), [["a", "bcd"]]),
        ([["a", "b"]], Spec(str, (1, 2)), [["a", "b"]]),
        ([np.array(["a"]), ("b",)], Spec(str, (None, None)), [["a"], ["b"]]),
        (np.array("a"), Spec(str, ()), "a"),
    ],
)
def test_text_of_any_shape_is_an_output(mode, value, spec, expected):
    op = py_func(lambda: value, spec, mode)
    assert op() == probe.apply_on_thread(op) == expected


def test_a_text_column_is_an_argument_and_one_of_several_outputs():
    op = py_func(lambda x: (np.char.upper(x), len(x)), [TEXTS, Spec("int64", ())])
    assert op(np.array(["a", "b"]))[0] == ["A", "B"]
    assert probe.result_as_strings(py_func(lambda: ["a\0"], TEXTS)) == ["a\0"]


@pytest.mark.parametrize("spec", [Spec(bytes), Spec(str, (None, 1)), F32])
def test_an_operations_outputs_survive_pickling(spec):
    value = {bytes: b"a", str: [["a"]]}.get(spec.dtype, 1.0)
    op = pickle.loads(pickle.dumps(py_func(copy.copy, spec)))
    assert np.asarray(op(value)).tolist() == value


def test_only_a_complex_output_asks_for_a_complex_number():
    assert np.asarray(py_func(lambda: decimal.Decimal("1.5"), Spec("complex64"))()) == 1.5
    assert np.asarray(py_func(lambda: np.complex64(1j), Spec("complex128"))()) == 1j


def test_a_failure_without_an_exception_is_internal_and_names_the_token():
    class Definition(ctypes.Structure):
        _fields_ = (
            ("name", ctypes.c_char_p),
            ("function", ctypes.c_void_p),
            ("flags", ctypes.c_int),
            ("doc", ctypes.c_char_p),
        )

    returns_null = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    for flags in 0x1, 0x80:  # through a tuple, and through a vectorcall
        definition = Definition(b"broken", ctypes.cast(returns_null, ctypes.c_void_p), flags, None)
        op = py_func(make(ctypes.addressof(definition), None, None))
        assert probe.status_of(op) == "INTERNAL"
        assert probe.describe_error(op)[1] == f"{op.token} failed without raising an exception"
        del op
        gc.collect()


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: py_func(3), TypeError),
        (lambda: py_func(print, ["float32"]), TypeError),
        (lambda: py_func(print, mode="lazy"), ValueError),
        (lambda: py_func(print, tensor_cls=torch.Tensor), ValueError),
        (lambda: py_func(print, mode="eager", tensor_cls=int), TypeError),
        (lambda: Spec("float33x"), ValueError),
        (lambda: Spec(3), TypeError),
        (lambda: Spec("float32", (-1,)), ValueError),
        (lambda: Spec("float32", (1.5,)), TypeError),
    ],
)
def test_a_bad_declaration_is_refused_at_once(make, error):
    with pytest.raises(error):
        make()


def test_a_near_miss_is_told_what_to_write():
    with pytest.raises(TypeError, match=r"such as \(3,\), got int"):
        Spec("float32", 3)
    for dtype in np.float32, "float32":
        with pytest.raises(TypeError, match=r"must be a Spec or several, got .*float32"):
            py_func(print, dtype)


def test_specs_are_values():
    spec = Spec(np.float32, [2, None])
    assert spec == Spec(torch.float32, (2, None)) != Spec("float32")
    assert hash(spec) == hash(Spec("float32", (2, None)))
    assert repr(spec) == "dlbridge.Spec('float32', (2, None))"


@pytest.mark.parametrize("mode", ["numpy", "eager"])
def test_containers_arrive_as_builtins_and_outputs_leave_as_a_tuple(mode):
    seen, given = [], ((1, 2), [3, (4,)], {(5, 6): [7]})
    op = py_func(lambda *args: seen.append(args) or (1, 2), [F32, F32], mode)
    assert type(op(*given)) is tuple and probe.apply(op, *given)
    assert repr(seen) == repr([given, given])


def test_a_container_that_occurs_often_is_converted_once():
    nested, seen = [], []
    for _ in range(60):
        nested = [nested, nested]
    py_func(seen.append, mode="eager")(nested)
    assert type(seen[0][0][0][0][0]) is list
