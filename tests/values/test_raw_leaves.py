"""Hand-built scalars, text and shapes, as arguments and as results."""

import ctypes
import struct
import sys

import dlbridge
import dlbridge_probe as probe
import pytest
from values import abi
from values.abi import DELETED, SHARED, UNTOUCHED, Any, Foreign, raw, small

either_way = pytest.mark.parametrize("cross", [abi.as_argument, abi.as_result])
UNKNOWN = raw(42)

PLAIN = [
    (raw(abi.NONE), None),
    (raw(abi.BOOL, "q", 1), True),
    (raw(abi.BOOL, "q", 0), False),
    (raw(abi.INT, "q", -(2**63)), -(2**63)),
    (raw(abi.INT, "q", 2**63 - 1), 2**63 - 1),
    (raw(abi.FLOAT, "d", -0.0), -0.0),
    (raw(abi.FLOAT, "d", float("nan")), float("nan")),
    (small(abi.SMALL_STR, b""), ""),
    (small(abi.SMALL_STR, "é\0".encode() + b"four"), "é\0four"),
    (small(abi.SMALL_BYTES, b"\xff\0seven"), b"\xff\0seven"),
    (raw(abi.OPAQUE_PTR, "Q", 2**64 - 8), ctypes.c_void_p(2**64 - 8)),
    (raw(abi.OPAQUE_PTR), ctypes.c_void_p()),
    (raw(abi.DATA_TYPE, "BBH", 4, 16, 1), dlbridge.DataType("bfloat16")),
    (raw(abi.DEVICE, "ii", 2, 1), dlbridge.Device("cuda:1")),
]


def big_int(*numbers):
    return abi.words([len(numbers), *numbers])


COUNTED = [
    (abi.STR, abi.byte_array("long\0 tëxt".encode()), "long\0 tëxt"),
    (abi.STR, bytes(16), ""),
    (abi.BYTES, abi.byte_array(b"\xff" * 100), b"\xff" * 100),
    (abi.BYTES, bytes(16), b""),
    (abi.BIG_INT, big_int(-(2**63), 0), 2**63),
    (abi.BIG_INT, big_int(5, 0, -1), 5 - 2**128),
    (abi.SHAPE, struct.pack("PN", abi.place(abi.words([2, -1, 2**40])), 3), (2, -1, 2**40)),
    (abi.SHAPE, bytes(16), ()),
]
counted = pytest.mark.parametrize(
    ("index", "cell", "expected"), COUNTED, ids=[repr(row[2])[:12] for row in COUNTED]
)


def same(a, b):
    return (type(a), repr(a)) == (type(b), repr(b))


@either_way
@pytest.mark.parametrize(("value", "expected"), PLAIN)
def test_plain_values_reach_python(cross, value, expected):
    assert same(cross(value), expected)


@pytest.mark.parametrize(("expected", "result"), PLAIN)
def test_plain_results_are_exact_to_the_byte(expected, result):
    assert bytes(abi.call(lambda: result)) == bytes(expected)


@either_way
@counted
def test_counted_leaves_are_copied_and_let_go(cross, index, cell, expected):
    native = Foreign(index, cell)
    assert same(cross(native.value), expected)
    assert native.state == UNTOUCHED


@counted
def test_a_counted_result_is_deleted_once(index, cell, expected):
    native = Foreign(index, cell)
    assert abi.returning(native.value)() == expected
    assert native.state == DELETED


@counted
def test_a_failed_call_leaves_counted_arguments_alone(index, cell, expected):
    native = Foreign(index, cell)
    with pytest.raises(ValueError, match="42"):
        abi.call(print, native.value, UNKNOWN)
    with pytest.raises(ZeroDivisionError):
        abi.call(lambda x: 1 / (x != expected), native.value)
    assert native.state == UNTOUCHED


@either_way
@pytest.mark.parametrize(
    "value",
    [
        raw(abi.INT, "q", 10**12),
        raw(abi.FLOAT, "d", 0.5),
        small(abi.SMALL_STR, b"a b"),
        small(abi.SMALL_BYTES, b"a b"),
        raw(abi.OPAQUE_PTR, "q", 8),
        raw(abi.DATA_TYPE, "BBH", 2, 32, 1),
        raw(abi.DEVICE, "ii", 1, 0),
        raw(abi.RAW_STR, "q", abi.place(b"a b\0")),
        raw(abi.BYTE_ARRAY_PTR, "q", abi.place(abi.byte_array(b"a b"))),
        *(Foreign(index, cell).value for index, cell, expected in COUNTED if expected),
    ],
)
def test_python_holds_the_only_reference_to_a_new_object(cross, value):
    got, fresh = cross(value), object()
    assert sys.getrefcount(got) == sys.getrefcount(fresh)


@pytest.mark.parametrize(
    ("result", "index", "content"),
    [("eight ch", abi.STR, b"eight ch"), (b"\0" * 8, abi.BYTES, b"\0" * 8)],
)
def test_long_results_are_owned_objects_with_a_terminator(result, index, content):
    before = sys.getrefcount(result)
    value = abi.call(lambda: result)
    data, size = struct.unpack("PN", ctypes.string_at(value.payload + 24, 16))
    assert (value.type_index, abi.count(value)) == (index, 1)
    assert ctypes.string_at(data, size + 1) == content + b"\0"
    assert sys.getrefcount(result) == before
    abi.release(value)


@pytest.mark.parametrize(
    ("result", "numbers"),
    [(2**63, (-(2**63), 0)), (-(2**63) - 1, (2**63 - 1, -1)), (-(2**127), (0, -(2**63)))],
)
def test_a_big_result_has_no_more_words_than_it_needs(result, numbers):
    value = abi.call(lambda: result)
    assert (value.type_index, abi.count(value)) == (abi.BIG_INT, 1)
    assert ctypes.string_at(value.payload + 24, 24) == big_int(*numbers)
    abi.release(value)


@either_way
def test_borrowed_text_and_bytes_are_copied_at_once(cross):
    address = abi.place(b"borrowed text\0")
    text = cross(Any(abi.RAW_STR, 0, address))
    data = cross(Any(abi.BYTE_ARRAY_PTR, 0, abi.place(struct.pack("PN", address, 14))))
    ctypes.memset(address, ord("x"), 13)
    assert (text, data) == ("borrowed text", b"borrowed text\0")


def test_borrowed_text_that_rust_keeps_is_a_copy():
    address = abi.place(b"borrowed text\0")
    kept = abi.call(probe.echo, Any(abi.RAW_STR, 0, address))
    ctypes.memset(address, ord("x"), 13)
    assert abi.returning(kept)() == "borrowed text"


@either_way
def test_invalid_utf8_is_an_error_in_every_form(cross):
    heap = Foreign(abi.STR, abi.byte_array(b"not text \xff"))
    for value in (
        small(abi.SMALL_STR, b"\xff"),
        raw(abi.RAW_STR, "q", abi.place(b"\xc3\0")),
        heap.value,
    ):
        with pytest.raises(UnicodeDecodeError):
            cross(value)
        with pytest.raises(UnicodeError, match="argument 'x' is not text"):
            abi.call(probe.as_str, value)
    assert heap.state == UNTOUCHED


@either_way
@pytest.mark.parametrize("index", [*range(7, 11), *range(64, 79)])
def test_a_null_pointer_is_none(cross, index):
    assert cross(raw(index)) is None


@either_way
@pytest.mark.parametrize("index", [-1, 13, 42, 63, 79, 127, 5000])
def test_an_unknown_type_index_is_named(cross, index):
    with pytest.raises(ValueError, match=f"unknown type index {index}$"):
        cross(raw(index))


def test_an_unknown_object_is_released():
    native = Foreign(100)
    with pytest.raises(ValueError, match="unknown type index 100"):
        abi.returning(native.value)()
    assert native.state == DELETED


def test_an_unknown_type_index_releases_earlier_arguments_and_calls_nothing():
    rider, calls = object(), []
    natives = [Foreign(abi.OBJECT), abi.Memory().tensor(), abi.foreign_array()]
    opaque = Foreign(abi.OPAQUE_PY_OBJECT, abi.words([id(rider)]))
    before = sys.getrefcount(rider)
    with pytest.raises(ValueError, match="42"):
        abi.call(lambda *args: calls.append(args), *(x.value for x in [*natives, opaque]), UNKNOWN)
    assert [x.state for x in [*natives, opaque]] == [UNTOUCHED] * 4
    assert (calls, sys.getrefcount(rider)) == ([], before)


def test_raw_numbers_that_do_not_fit_overflow():
    big = Foreign(abi.BIG_INT, big_int(0, 1))
    for function, value in (probe.as_u8, raw(abi.INT, "q", 256)), (probe.as_u64, big.value):
        with pytest.raises(OverflowError, match="argument 'x' is out of the range of u"):
            abi.call(function, value)
    assert big.state == UNTOUCHED


def test_rust_shares_a_counted_leaf_that_it_passes_on():
    native = Foreign(abi.STR, abi.byte_array(b"shared, not copied"))
    assert bytes(abi.call(probe.echo, native.value)) == bytes(native.value)
    assert native.state == SHARED
