"""Arrays, maps, lists and dicts, measured against the builtins."""

import collections.abc
import decimal
import random
import threading

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import pytest
import torch

sequences = pytest.mark.parametrize("make", [probe.echo, dlbridge.List])
mappings = pytest.mark.parametrize("make", [probe.echo, dlbridge.Dict])


def outcome(operation, *args):
    try:
        return operation(*args)
    except (LookupError, ValueError, TypeError) as error:
        return type(error)


def test_the_classes_and_their_abstract_bases():
    abc = collections.abc
    bases = abc.Sequence, abc.MutableSequence, abc.Mapping, abc.MutableMapping
    for x, cls, expected in [
        (probe.echo(()), dlbridge.Array, {abc.Sequence}),
        (probe.new_list(), dlbridge.List, {abc.Sequence, abc.MutableSequence}),
        (probe.echo({}), dlbridge.Map, {abc.Mapping}),
        (probe.new_dict(), dlbridge.Dict, {abc.Mapping, abc.MutableMapping}),
    ]:
        assert (type(x), {base for base in bases if isinstance(x, base)}) == (cls, expected)
        assert not x


@sequences
def test_a_sequence_reads_like_a_list(make):
    items = [1, "two", None, 1.0, [3, (4,)]]
    native = make(items)
    indices = [*range(-7, 7), 10**30, "1", None, np.int8(1), slice(None, None, -2), slice(1, 99)]
    for index in [*indices, slice(0, 1, 0)]:
        assert outcome(native.__getitem__, index) == outcome(items.__getitem__, index)
    for x in 1, None, "three", [3, (4,)]:
        assert (x in native, native.count(x)) == (x in items, items.count(x))
        assert outcome(native.index, x) == outcome(items.index, x)
    assert list(reversed(native)) == items[::-1]
    match native:
        case [first, *_]:
            assert first == 1
        case _:
            pytest.fail("not matched as a sequence")


@sequences
def test_a_sequence_equals_lists_and_tuples(make):
    native = make([1, [2]])
    for equal in [1, [2]], (1.0, (2,)), probe.echo([1, [2]]), dlbridge.List([1, [2]]):
        assert (native == equal, equal == native, native != equal) == (True, True, False)
    for other in [1], [1, [3]], {1: 2}, "12", None, dlbridge.Dict():
        assert (native == other, other == native, native != other) == (False, False, True)


def test_hashes_and_reprs():
    assert {(1, ("a",)): "found"}[probe.echo([1, ["a"]])] == "found"
    for unhashable in dlbridge.List(), dlbridge.Dict(), probe.echo({}):
        with pytest.raises(TypeError, match="unhashable"):
            hash(unhashable)
    assert repr(dlbridge.Dict(a=[1])) == "dlbridge.Dict({'a': dlbridge.Array([1])})"


@mappings
def test_a_mapping_reads_like_a_dict(make):
    keys = [1, "long enough key", b"b", None, 2.5, (1, ("a",)), 2**80, 2**80 + 1, -(2.0**63)]
    keys += [-(2**70), frozenset([1]), decimal.Decimal("0.1"), print, (object(), 1), 2**2000]
    entries = {key: index for index, key in enumerate(keys)}
    native = make(entries)
    equals = [True, 1.0, np.int8(1), 2.0**80, -(2.0**70), -(2**63), frozenset([1]), (1.0, ("a",))]
    for key in [*keys, *equals, 2, "b", (1,), float("inf"), [1], {}, dlbridge.List(), object()]:
        assert outcome(native.__getitem__, key) == outcome(entries.__getitem__, key), key
        assert outcome(native.__contains__, key) == outcome(entries.__contains__, key), key
    assert list(native.items()) == list(entries.items())
    assert (native == entries, entries == native, native != entries) == (True, True, False)
    assert native != {**entries, 1: "other"}
    assert (native.get(2, "none"), dict(**make({"a": 1}))) == ("none", {"a": 1})
    with pytest.raises(KeyError) as caught:
        native[1, 2]
    assert caught.value.args == ((1, 2),)


def test_keys_that_only_native_code_makes_can_be_read():
    native = probe.map_with_native_keys()
    assert (list(native.values()), native[2, 3]) == (["shape", "pointer"], "shape")


def test_immutable_containers_refuse_changes():
    for native in probe.echo([1]), probe.echo({0: 1}):
        with pytest.raises(TypeError):
            native[0] = 2


def list_step(rng):
    index, x = rng.randint(-6, 6), rng.randint(0, 3)
    part = slice(*(rng.choice([None, *range(-4, 5)]) for _ in range(3)))
    return rng.choice(
        [
            *[("append", x), ("insert", index, x), ("extend", [x, "x"]), ("__iadd__", (x,))],
            *[("pop",), ("pop", index), ("remove", x), ("reverse",), ("clear",)],
            *[("__setitem__", index, x), ("__setitem__", part, [x] * x)],
            *[("__delitem__", index), ("__delitem__", part)],
        ]
    )


def dict_step(rng):
    key, x = rng.choice([0, 1, 1.0, "a", (1, 2), frozenset("b"), print]), rng.random()
    return rng.choice(
        [
            *[("__setitem__", key, x), ("setdefault", key, x), ("update", {key: x, "c": x})] * 2,
            *[("__delitem__", key), ("pop", key), ("pop", key, x), ("popitem",), ("clear",)],
        ]
    )


@pytest.mark.parametrize(
    ("cls", "builtin", "step"), [(dlbridge.List, list, list_step), (dlbridge.Dict, dict, dict_step)]
)
def test_random_edits_match_the_builtin(cls, builtin, step):
    rng, native, model = random.Random(0), cls(), builtin()
    for _ in range(2000):
        name, *args = step(rng)
        results = [outcome(getattr(x, name), *args) for x in (native, model)]
        assert (results[0], native, list(native)) == (results[1], model, list(model)), (name, args)


def test_a_list_can_be_edited_with_itself():
    items = dlbridge.List([1, 2])
    items.extend(items)
    items[1:3] = items
    assert items == [1, 1, 2, 1, 2, 2]


def test_mutable_containers_are_shared_with_rust():
    items, table = dlbridge.List([1]), dlbridge.Dict(a=1)
    frozen = probe.freeze(items, table)
    probe.list_push(items, 2)
    table["b"] = 2
    assert (probe.dict_insert(table, "a", 3), probe.dict_lookup(table, "b")) == (1, 2)
    assert (items, table, frozen) == ([1, 2], {"a": 3, "b": 2}, ([1], {"a": 1}))


def test_another_extension_edits_them_too():
    items, table = twin.make_list(), twin.make_dict()
    probe.list_push(items, 2)
    probe.dict_insert(table, 1, 2)
    assert (items, table) == (["from the twin", 2], {"from": "the twin", 1: 2})


def test_a_builtin_is_refused_where_writes_would_be_lost():
    with pytest.raises(TypeError, match=r"must be a dlbridge\.List, got list"):
        probe.list_push([], 1)
    with pytest.raises(TypeError, match=r"must be a dlbridge\.Dict, got dict"):
        probe.dict_insert({}, 1, 1)


def test_threads_lose_no_element():
    items = dlbridge.List()
    threads = [
        threading.Thread(target=lambda t=t: [probe.list_push(items, t + i) for i in range(500)])
        for t in range(0, 2000, 500)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(items) == list(range(2000))


@pytest.mark.parametrize("cls", [np.ndarray, torch.Tensor, dlbridge.Tensor])
def test_tensors_at_any_depth_come_out_in_the_callbacks_class(cls):
    kept, x = [], np.ones(1)
    keep = dlbridge.convert_func(kept.append, cls)
    inner = dlbridge.Dict()
    shared = dlbridge.List([[inner]])
    inner["late"] = x
    probe.lend_nested(keep)
    probe.apply_on_thread(keep, {"a": [(x,)]})
    probe.apply(keep, shared)
    found = [kept[0][0]["deep"][0], kept[1]["a"][0][0], kept[2][0][0]["late"]]
    assert [type(tensor) for tensor in found] == [cls] * 3
    assert probe.address_of(found[2]) == x.ctypes.data
    assert shared[0][0]["late"] is x


@pytest.mark.parametrize("make", [dlbridge.List, probe.new_list])
def test_a_tensor_in_a_mutable_container_comes_out_as_it_went_in(make):
    items, tensors = make(), [np.ones(1), torch.ones(1), probe.new_tensor()]
    items.extend(tensors)
    assert all(a is b for a, b in zip(items, tensors, strict=True))


def test_only_a_container_with_tensors_sets_the_class_of_a_call():
    a, t = np.ones(1), torch.ones(1)
    without, within, mixed = probe.echo([a, [1]])[1], probe.echo([a]), dlbridge.List([[a]])[0]
    for container, cls in (without, torch.Tensor), (within, np.ndarray), (mixed, torch.Tensor):
        assert probe.apply(lambda _, x: type(x), container, t) is cls
