"""Values cross between dlbridge and libtvm_ffi's C++, both ways."""

import gc
import weakref
from collections.abc import Mapping, MutableMapping, MutableSequence

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import tvm_ffi
from interop.peer import HAS_BIG_INTS, address, theirs

echo, apply = theirs("testing.echo"), theirs("testing.apply")


@pytest.mark.parametrize("value", [None, True, -1, 1.5, "", "é", "beyond seven bytes", b"\0" * 9])
def test_leaves_return(value):
    assert echo(value) == value and type(echo(value)) is type(value)


def test_big_ints_cross_or_are_refused_by_a_release_without_them():
    if HAS_BIG_INTS:
        assert theirs("ffi.MapGetItem")({2**100: -(2**200)}, 2**100) == -(2**200)
    else:
        with pytest.raises(OverflowError, match="no integers beyond 64 bits"):
            echo([2**100])


def test_its_typed_parameters_take_our_containers():
    assert theirs("testing.schema_id_arr_int")([1, 2]) == [1, 2]
    assert theirs("testing.schema_id_map_str_int")({"a": 1, "a long key": 2})["a long key"] == 2
    assert theirs("testing.schema_id_list_int")(dlbridge.List([1])) == [1]
    assert theirs("testing.schema_id_dict_str_int")(dlbridge.Dict(a=1)) == {"a": 1}
    with pytest.raises(TypeError, match="Mismatched type"):
        theirs("testing.schema_id_map_str_int")({"a": "text"})


def test_nested_maps_are_translated():
    text = theirs("ffi.json.Stringify")([{"a": [{"b": 1}]}, {}], None)
    assert text == '[{"a":[{"b":1}]},{}]'


def test_a_moved_map_is_translated():
    assert probe.move_into(theirs("testing.schema_id_map_str_int"), {"a": 1}) == {"a": 1}
    assert probe.move_into(echo, [1]) == [1]


def test_repeated_parts_are_translated_once():
    value = [{"leaf": 1}]
    for _ in range(100):
        value = [value, value]
    assert theirs("ffi.ArraySize")(value) == 2


def test_a_container_of_ours_returns_as_itself():
    for ours in probe.echo({"a": 1}), probe.echo([{}]), dlbridge.Dict(a=1), dlbridge.List([{}]):
        assert echo(ours) is ours


@pytest.mark.parametrize("size", [0, 1, 3, 100])
def test_its_map_is_a_mapping(size):
    entries = {f"key {i}": i for i in range(size)}
    made = theirs("ffi.Map")(*(part for entry in entries.items() for part in entry))
    assert type(made) is dlbridge.Map and isinstance(made, Mapping)
    assert list(made.items()) == list(entries.items()) and len(made) == size
    assert "absent" not in made
    with pytest.raises(KeyError):
        made["absent"]


def test_its_containers_are_read_as_rust_types():
    table = theirs("ffi.json.Parse")('{"a": [1, 2], "b": []}')
    assert probe.as_table(table) == {"a": [1, 2], "b": []}
    assert probe.as_table(theirs("ffi.Dict")("a", theirs("ffi.List")(3))) == {"a": [3]}
    with pytest.raises(OverflowError, match=r"\['a'\]\[0\]"):
        probe.as_table(theirs("ffi.Map")("a", [256]))


def test_its_list_is_shared():
    made = theirs("ffi.List")(0)
    assert isinstance(made, MutableSequence)
    for i in range(1, 50):  # each side grows the other's storage
        (probe.list_push if i // 7 % 2 else theirs("ffi.ListAppend"))(made, i)
    assert made == list(range(50))
    del made[1:]
    made.append({"a": 1})
    assert theirs("ffi.json.Stringify")(made, None) == '[0,{"a":1}]'


def test_its_dict_is_shared():
    made = theirs("ffi.Dict")("a", 1)
    assert isinstance(made, MutableMapping)
    assert probe.dict_insert(made, "a", {"b": 2}) == 1
    theirs("ffi.DictSetItem")(made, "c", 3)
    assert made == {"a": {"b": 2}, "c": 3}
    assert made.pop("c") == 3
    assert theirs("ffi.json.Stringify")(theirs("ffi.DictGetItem")(made, "a"), None) == '{"b":2}'
    assert theirs("ffi.DictSize")(made) == 1
    with pytest.raises(ValueError, match="cannot hold itself"):
        made["self"] = [made]


def test_rust_threads_share_its_mutable_containers():
    elements, entries = theirs("ffi.List")(), theirs("ffi.Dict")()
    probe.fill_from_threads(elements, entries, 2000)
    assert sorted(elements) == sorted(entries) == list(range(8000))


@pytest.mark.parametrize("first", [0, {"needs": "a stand-in"}])
def test_its_writes_reach_our_list(first):
    ours = dlbridge.List([first])
    held = ours[0]
    theirs("ffi.ListAppend")(ours, "new")
    assert ours == [first, "new"] and ours[0] is held


def test_its_writes_reach_our_dict():
    ours = dlbridge.Dict({"stays": {}, "goes": 1, "changes": 2, (1, 2): 3})
    held = ours["stays"]
    theirs("ffi.DictErase")(ours, "goes")
    theirs("ffi.DictSetItem")(ours, "changes", 20)
    theirs("ffi.DictSetItem")(ours, "comes", 4)
    assert ours == {"stays": {}, "changes": 20, (1, 2): 3, "comes": 4} and ours["stays"] is held


def test_a_tensor_crosses_without_a_copy_and_is_released():
    array = np.arange(3.0)
    alive = weakref.ref(array)
    made = theirs("ffi.Dict")("x", {"y": array})
    assert address(np.from_dlpack(made["x"]["y"])) == address(array)
    del array, made
    gc.collect()
    assert alive() is None


def read_only(array):
    array.flags.writeable = False
    return array


def test_a_read_only_tensor_can_be_read():
    array = read_only(np.arange(6.0)[::2])
    assert echo(array) is array
    look = tvm_ffi.convert(lambda x: np.from_dlpack(x[0]).tolist())
    assert apply(look, [array]) == [0, 2, 4]


@pytest.mark.parametrize("size", [1, 2, 1001])
def test_a_write_to_a_read_only_tensor_is_an_error_and_does_not_land(size):
    fill = tvm_ffi.load_module(probe.PLUGIN_PATH).fill_f32
    array = np.zeros(size, np.float32)
    probe.apply(fill, array, 1.0)
    with pytest.raises(BufferError, match="wrote to a read-only tensor"):
        probe.apply(fill, read_only(array), 2.0)
    assert (array == 1).all()


def test_an_exception_passes_through_its_frames_as_itself():
    raised = FileNotFoundError("mine")

    def fail():
        raise raised

    with pytest.raises(FileNotFoundError) as caught:
        apply(fail)
    assert caught.value is raised


def test_its_python_objects_are_arguments():
    assert probe.as_ints(tvm_ffi.Array([1, 2])) == [1, 2]
    assert probe.as_table(tvm_ffi.Map({"a": [1]})) == {"a": [1]}
    assert probe.as_shape(tvm_ffi.Shape((2, 3))) == (2, 3)
    assert probe.sum_f32(tvm_ffi.from_dlpack(np.ones(3, np.float32))) == 3
    dtype, device = probe.echo([tvm_ffi.dtype("bfloat16"), tvm_ffi.device("cuda:1")])
    assert repr(dtype) == "dlbridge.DataType('bfloat16')"
    assert repr(device) == "dlbridge.Device('cuda:1')"
    add_one = tvm_ffi.get_global_func("testing.add_one")
    assert probe.echo(add_one) == theirs("testing.add_one")  # no Python in between
    assert probe.apply_on_thread(add_one, 1) == 2
    elements = tvm_ffi.List([1])
    probe.list_push(elements, 2)
    assert list(elements) == [1, 2]


def test_our_python_objects_are_its_arguments():
    their_echo = tvm_ffi.get_global_func("testing.echo")
    assert dict(their_echo(probe.echo([{"a": 1}]))[0]) == {"a": 1}
    assert dict(their_echo(dlbridge.Dict(a=1))) == {"a": 1}
    assert their_echo(dlbridge.DataType("int8")) == tvm_ffi.dtype("int8")
    assert their_echo(dlbridge.Device("cuda:1")) == tvm_ffi.device("cuda:1")
    assert tvm_ffi.get_global_func("testing.apply")(probe.make_adder(1), 2) == 3
    array = np.arange(3.0)
    assert address(np.from_dlpack(their_echo(dlbridge.from_dlpack(array)))) == address(array)
    elements = dlbridge.List()
    tvm_ffi.get_global_func("ffi.ListAppend")(elements, 1)
    assert elements == [1]
    assert not any(name.startswith("dlbridge.") for name in dlbridge.list_global_funcs())


@pytest.mark.skipif(not hasattr(tvm_ffi, "StructuralKey"), reason="no key has its own hash")
def test_a_key_with_its_own_hash_is_refused_by_their_dict():
    table = probe.echo(tvm_ffi.Dict({}))
    with pytest.raises(TypeError, match="has its own hash or equality"):
        table[tvm_ffi.StructuralKey(1)] = 1


@pytest.mark.skipif(not hasattr(tvm_ffi, "StructuralKey"), reason="no key has its own hash")
def test_a_lookup_that_fails_is_not_taken_for_a_missing_key():
    table, key = theirs("ffi.Dict")(), tvm_ffi.StructuralKey([1])
    for look_up in table.get, table.__contains__, lambda key: probe.dict_lookup(table, key):
        with pytest.raises(TypeError, match="has its own hash or equality"):
            look_up(key)
