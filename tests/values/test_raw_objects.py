"""Hand-built objects and rvalue references, with the counts on both sides."""

import ctypes
import struct
import sys
from collections.abc import Mapping

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from values import abi
from values.abi import DELETED, SHARED, UNTOUCHED, Foreign, Memory, Slot, raw

either_way = pytest.mark.parametrize("cross", [abi.as_argument, abi.as_result])

FOREIGN = [
    (lambda: Foreign(abi.OBJECT), dlbridge.Object),
    (lambda: Foreign(300), dlbridge.Object),
    (lambda: abi.foreign_function(lambda *_: 0), dlbridge.Function),
    (lambda: abi.foreign_array(raw(abi.INT)), dlbridge.Array),
]
foreign = pytest.mark.parametrize(("make", "cls"), FOREIGN)
held = pytest.mark.parametrize(("make", "cls"), [*FOREIGN, (Memory().tensor, dlbridge.Tensor)])
OURS = [
    probe.Counter,
    probe.new_tensor,
    probe.new_list,
    probe.new_dict,
    lambda: probe.echo([1]),
    lambda: probe.echo({1: 2}),
    lambda: probe.make_adder(1),
    lambda: dlbridge.convert_func(print, np.ndarray),
]
ours = pytest.mark.parametrize("make", OURS)


def fail(*args):
    del args
    raise ZeroDivisionError


@either_way
@held
def test_a_wrapper_holds_one_reference_until_it_dies(cross, make, cls):
    native = make()
    got, fresh = cross(native.value), object()
    assert (type(got), native.state) == (cls, SHARED)
    assert sys.getrefcount(got) == sys.getrefcount(fresh)
    abi.release(native.value)
    assert native.state == UNTOUCHED
    del got
    assert native.state == DELETED


@held
def test_a_callback_that_raises_lets_its_arguments_go(make, cls):
    native = make()
    with pytest.raises(ZeroDivisionError):
        abi.call(fail, native.value)
    assert native.state == UNTOUCHED


@held
def test_a_result_of_the_wrong_type_is_released(make, cls):
    native = make()
    with pytest.raises((TypeError, ValueError), match="result must be a tuple or list"):
        probe.result_as_batch(abi.returning(native.value))
    assert native.state == DELETED


@foreign
def test_a_foreign_object_is_wrapped_afresh_and_returns_as_itself(make, cls):
    native = make()
    in_front = ctypes.string_at(native.value.payload - 8, 8)
    a, b = abi.as_argument(native.value), abi.as_argument(native.value)
    assert a is not b
    assert (a, hash(a), native.state) == (b, hash(b), (3, 0))
    del a, b
    assert bytes(abi.call(lambda x: x, native.value)) == bytes(native.value)
    assert native.state == SHARED
    assert ctypes.string_at(native.value.payload - 8, 8) == in_front


@either_way
@ours
def test_an_object_of_ours_arrives_as_its_wrapper(cross, make):
    wrapper = make()
    value, before = abi.value_of(wrapper), sys.getrefcount(wrapper)
    assert cross(value) is wrapper
    assert (abi.count(value), sys.getrefcount(wrapper)) == (1, before)
    with pytest.raises(ValueError, match="42"):
        abi.call(print, value, raw(42))
    with pytest.raises(ZeroDivisionError):
        abi.call(fail, value)
    assert (abi.count(value), sys.getrefcount(wrapper)) == (1, before)


# A map leaves as itself only until libtvm_ffi is loaded.
@pytest.mark.parametrize("make", [it for it in OURS if not isinstance(it(), Mapping)])
def test_a_wrapper_as_a_result_is_a_new_reference_to_its_object(make):
    wrapper = make()
    result = abi.call(lambda: wrapper)
    assert (bytes(result), abi.count(result)) == (bytes(abi.value_of(wrapper)), 2)
    abi.release(result)


@ours
def test_an_object_that_outlives_its_wrapper_gets_a_new_one(make):
    wrapper = make()
    value, cls = abi.retain(abi.value_of(wrapper)), type(wrapper)
    del wrapper
    assert abi.count(value) == 1
    # One of these takes the old wrapper's memory.
    rivals = [make() for _ in range(200)]
    again = abi.as_argument(value)
    assert (type(again), abi.count(value)) == (cls, 2)
    assert abi.as_argument(value) is again
    assert id(again) not in map(id, rivals)
    abi.release(value)


@either_way
def test_an_opaque_value_is_that_very_object(cross):
    rider = {"any", "object"}
    native, before = Foreign(abi.OPAQUE_PY_OBJECT, abi.words([id(rider)])), sys.getrefcount(rider)
    got = cross(native.value)
    assert got is rider
    assert (sys.getrefcount(rider), native.state) == (before + 1, UNTOUCHED)


def test_an_opaque_result_owns_its_object():
    rider = object()
    before = sys.getrefcount(rider)
    result = abi.call(lambda: rider)
    assert (result.type_index, abi.count(result)) == (abi.OPAQUE_PY_OBJECT, 1)
    assert ctypes.c_void_p.from_address(result.payload + 24).value == id(rider)
    assert sys.getrefcount(rider) == before + 1
    assert abi.returning(result)() is rider
    assert sys.getrefcount(rider) == before


def test_a_callable_result_is_a_function_that_comes_back_as_itself():
    def f():
        pass

    before = sys.getrefcount(f)
    result = abi.call(lambda: f)
    assert (result.type_index, abi.count(result)) == (abi.FUNCTION, 1)
    assert abi.as_argument(result) is f
    assert abi.returning(result)() is f
    assert sys.getrefcount(f) == before


def test_a_foreign_function_gets_raw_arguments_and_no_keywords():
    seen = []
    f = abi.as_argument(
        abi.foreign_function(lambda args, _: seen.extend(map(bytes, args)) or 0).value
    )
    assert f(7, "ab") is None
    assert seen == [bytes(raw(abi.INT, "q", 7)), bytes(abi.small(abi.SMALL_STR, b"ab"))]
    with pytest.raises(TypeError, match="no keywords"):
        f(x=1)


@either_way
def test_an_error_object_is_an_exception(cross):
    texts = b"".join(map(abi.byte_array, [b"KeyError", b"lost", b""]))
    native = Foreign(abi.ERROR, texts + bytes(24))
    assert repr(cross(native.value)) == "KeyError('lost')"
    assert native.state == UNTOUCHED


@either_way
def test_an_element_is_converted_only_when_it_is_read(cross):
    element = Foreign(abi.OBJECT)
    native = abi.foreign_array(element.value, abi.small(abi.SMALL_STR, b"\xff"), raw(42))
    array = cross(native.value)
    assert (len(array), element.state) == (3, UNTOUCHED)
    first = array[0]
    assert element.state == SHARED
    with pytest.raises(UnicodeDecodeError):
        array[1]
    with pytest.raises(ValueError, match="42"):
        array[2]
    abi.release(native.value)
    del array
    assert (native.state, element.state) == (DELETED, UNTOUCHED)
    del first
    assert element.state == DELETED


def test_mutable_containers_convert_only_what_is_read():
    items, table = dlbridge.List([1]), dlbridge.Dict(good=1)
    bad = abi.small(abi.SMALL_STR, b"\xff")
    abi.call(probe.list_push, abi.value_of(items), bad)
    abi.call(probe.dict_insert, abi.value_of(table), abi.small(abi.SMALL_STR, b"bad"), bad)
    frozen = probe.freeze(items, table)[1]
    items.reverse()
    assert (items[1], list(table), "bad" in frozen, frozen["good"]) == (1, ["good", "bad"], True, 1)
    for container, key in (items, 0), (table, "bad"), (frozen, "bad"):
        with pytest.raises(UnicodeDecodeError):
            container[key]
    items.clear()
    table.clear()
    assert (items, table) == ([], {})


def test_a_list_result_has_the_layout_of_an_array():
    result = abi.call(lambda: [1, None])
    data, size = struct.unpack("Pq", ctypes.string_at(result.payload + 24, 16))
    assert (result.type_index, abi.count(result)) == (abi.ARRAY, 1)
    assert ctypes.string_at(data, 16 * size) == bytes(raw(abi.INT, "q", 1)) + bytes(16)
    abi.release(result)


def test_a_foreign_array_that_holds_itself_is_refused():
    native = abi.foreign_array(raw(abi.NONE))
    data = ctypes.c_void_p.from_address(native.value.payload + 24).value
    ctypes.memmove(data, bytes(native.value), 16)
    with pytest.raises(ValueError, match="holds itself"):
        abi.call(probe.as_tree, native.value)
    with pytest.raises(RecursionError):
        repr(abi.as_argument(native.value))


@held
def test_a_move_clears_the_slot_first_and_adds_no_count(make, cls):
    native, seen = make(), []
    slot = Slot(native.value)
    abi.call(lambda x: seen.append((type(x), slot.is_empty, native.state)), slot.value)
    assert seen == [(cls, True, UNTOUCHED)]
    assert native.state == DELETED


def test_rust_takes_a_moved_value_without_a_count():
    native = Foreign(abi.OBJECT)
    slot = Slot(native.value)
    assert bytes(abi.call(probe.echo, slot.value)) == bytes(native.value)
    assert (slot.is_empty, native.state) == (True, UNTOUCHED)


@pytest.mark.parametrize("callee", [lambda a, b: None, probe.freeze])
def test_a_second_move_is_a_value_error(callee):
    native = abi.foreign_array()
    slot = Slot(native.value)
    with pytest.raises(ValueError, match="already been moved"):
        abi.call(callee, slot.value, slot.value)
    assert native.state == DELETED


@pytest.mark.parametrize(
    ("callee", "error"),
    [(print, UnicodeError), (probe.as_i64, TypeError), (probe.is_sole_owner, TypeError)],
)
def test_a_moved_value_is_released_if_its_conversion_fails(callee, error):
    native = Foreign(abi.STR, abi.byte_array(b"\xff"))
    slot = Slot(native.value)
    with pytest.raises(error):
        abi.call(callee, slot.value)
    assert (slot.is_empty, native.state) == (True, DELETED)


def test_a_slot_that_was_not_reached_still_belongs_to_the_caller():
    native = Foreign(abi.OBJECT)
    slot = Slot(native.value)
    with pytest.raises(ValueError, match="42"):
        abi.call(print, raw(42), slot.value)
    assert (slot.is_empty, native.state) == (False, UNTOUCHED)


def test_python_moves_into_a_foreign_function_as_an_rvalue_reference():
    native, seen = Foreign(abi.OBJECT), []

    def look(args, _):
        content = ctypes.c_int64.from_address(args[0].payload).value
        seen.append((args[0].type_index, content, native.state))
        return 0

    abi.as_argument(abi.foreign_function(look).value)(dlbridge.move(abi.returning(native.value)()))
    assert seen == [(abi.RVALUE_REF, native.value.payload, UNTOUCHED)]
    assert native.state == DELETED
