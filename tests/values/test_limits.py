"""Input that is endless, deep or large, and random values."""

import ctypes
import fractions
import random
import weakref

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import pytest
from support import run_python
from values import abi

TOO_DEEP = "holds itself or nests deeper than 256"


def nested(levels, wrap):
    x = wrap(None)
    for _ in range(levels - 1):
        x = wrap(x)
    return x


def counting_number():
    """A number, and a list that grows each time it is converted."""
    reads = []

    class Number(fractions.Fraction):
        def __float__(self):
            reads.append(None)
            return 0.0

    return Number(), reads


@pytest.mark.parametrize("cross", [probe.echo, lambda x: probe.apply(lambda: x), dlbridge.move])
def test_a_container_that_holds_itself_is_refused_on_the_first_lap(cross):
    number, reads = counting_number()
    items, table = [number], {"a": number}
    items.append((items,))
    table["b"] = [table]
    for x in items, table:
        with pytest.raises(ValueError, match=TOO_DEEP):
            cross(x)
    assert len(reads) == 2


def test_a_recursive_rust_type_stops_too():
    items = []
    items.append(items)
    for x in items, nested(300, lambda x: [] if x is None else [x]):
        with pytest.raises(ValueError, match=TOO_DEEP):
            probe.as_tree(x)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}])
def test_256_levels_cross_and_257_do_not(wrap):
    deepest = x = probe.echo(nested(256, wrap))
    for _ in range(256):
        x = x[0]
    assert x is None
    for deeper in nested(257, wrap), wrap(deepest), nested(100_000, wrap):
        with pytest.raises(ValueError, match=TOO_DEEP):
            probe.echo(deeper)


def test_a_mutable_container_cannot_come_to_hold_itself():
    items, table = dlbridge.List([0]), dlbridge.Dict()
    table["items"] = items
    for attempt in [
        lambda: items.append(items),
        lambda: items.insert(0, [{"a": items}]),
        lambda: items.__setitem__(0, table),
        lambda: items.__setitem__(slice(None), [table]),
        lambda: table.update(me=table),
        lambda: probe.dict_insert(table, table, 1),
    ]:
        with pytest.raises(ValueError, match="cannot hold itself"):
            attempt()
    assert table == {"items": [0]}


def test_a_repeated_container_is_not_converted_over_and_over():
    number, reads = counting_number()
    probe.echo(nested(200, lambda x: [number] if x is None else [x, x]))
    assert 1 <= len(reads) <= 8
    reads.clear()
    assert len(probe.echo([[[number] * 100] * 100] * 100)) == 100
    assert len(reads) == 100


def test_a_long_chain_of_mutable_containers_neither_prints_nor_crashes():
    run_python(
        """
        import weakref
        from dlbridge import Dict, List
        import dlbridge_probe as probe

        def work():
            head = last = List()
            for _ in range(10_000):
                following = List()
                last.append(Dict(next=following))
                last = following
            last.append(end := set())
            end = weakref.ref(end)
            for use in repr, lambda x: x == x[0]["next"], lambda x: List([x]):
                try:
                    use(head)
                except (RecursionError, ValueError):
                    continue
                raise AssertionError(use)
            del head, last, following
            assert end() is None

        work()
        probe.apply_on_small_stack(work)
        """
    )


def test_a_small_stack_ends_a_deep_conversion_cleanly():
    done = run_python(
        """
        import dlbridge, dlbridge_probe as probe

        x = []
        for _ in range(250):
            x = [x]
        for convert, x in (probe.echo, x), (probe.as_tree, x), (probe.as_tree, probe.echo(x)):
            try:
                probe.apply_on_small_stack(lambda: len(convert(x)))
            except RecursionError:
                pass
            print("survived")
        """
    )
    assert done.stdout.split() == ["survived"] * 3


@pytest.mark.parametrize("limit", [1000, 10**6])
def test_endless_recursion_is_a_recursion_error_on_any_thread(limit):
    done = run_python(
        f"""
        import functools, sys
        import dlbridge, dlbridge_probe as probe

        sys.setrecursionlimit({limit})
        direct = lambda: probe.apply(direct)
        erased = dlbridge.convert_func(lambda: erased())
        dlbridge.register_global_func("loop", functools.partial(probe.call_global, "loop"))
        for start in probe.apply, probe.apply_on_thread, probe.apply_on_small_stack:
            for f in direct, erased, dlbridge.get_global_func("loop"):
                try:
                    start(f)
                except RecursionError:
                    print("stopped")
        """
    )
    assert done.stdout.split() == ["stopped"] * 9


def test_a_million_elements_take_one_block_of_16_bytes_each():
    items = list(range(10**6))
    twin.echo(items[:1])  # the first list has its class examined
    before = twin.allocations()[0]
    array = twin.echo(items)
    assert twin.allocations()[0] - before < 10
    size, capacity = (ctypes.c_int64 * 2).from_address(abi.value_of(array).payload + 32)
    assert size == 10**6 <= capacity < 2 * size
    assert (array[0], array[-1]) == (0, 10**6 - 1)
    assert probe.as_ints(array) == probe.as_ints(items) == items


def test_the_work_for_nested_elements_grows_linearly():
    def allocations(size):
        number, reads = counting_number()
        items = [[[[{"a long key": number}]]] for _ in range(size)]
        before = twin.allocations()[0]
        twin.echo(items)
        assert len(reads) == size
        return twin.allocations()[0] - before

    assert allocations(4000) <= 10 * allocations(400) + 10


class Rider:
    def method(self):
        pass


def random_value(rng, depth, made):
    """A nested value. `made` gets weak references to all that could leak."""

    def watch(x):
        made.append(weakref.ref(x))
        return x

    def key():
        text = "".join(rng.choices("aé\0\U0001f980", k=rng.randrange(12)))
        number = rng.getrandbits(rng.choice([3, 63, 64, 65, 300])) * rng.choice([1, -1])
        return rng.choice([None, True, text, text.encode(), number, rng.random(), (number, text)])

    if depth == 0 or rng.random() < 0.25:
        return rng.choice(
            [
                *[key] * 5,
                lambda: watch(Rider()),
                lambda: watch(Rider()).method,
                lambda: dlbridge.convert_func(watch(Rider()).method),
                lambda: probe.make_witness(watch(Rider()).method),
                lambda: watch(np.ones(rng.randrange(3))),
                lambda: twin.Token(1),
                lambda: dlbridge.DataType("int8"),
            ]
        )()
    items = [random_value(rng, depth - 1, made) for _ in range(rng.randrange(5))]
    if rng.random() < 0.4:
        return rng.choice([dict, dlbridge.Dict])({key(): item for item in items})
    return rng.choice([list, tuple, dlbridge.List])(items + items[:1])


def assert_same(got, sent):
    if isinstance(sent, dict | dlbridge.Map | dlbridge.Dict):
        assert type(got) is (dlbridge.Map if type(sent) is dict else type(sent))
        assert_same(probe.echo(list(got)), list(sent))
        for key in sent:
            assert_same(got[key], sent[key])
    elif isinstance(sent, list | tuple | dlbridge.Array | dlbridge.List):
        assert type(got) is (dlbridge.List if type(sent) is dlbridge.List else dlbridge.Array)
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, int | float | str | bytes | dlbridge.DataType):
        assert (type(got), got) == (type(sent), sent)
    else:
        assert got is sent


TRIPS = [
    twin.echo,
    lambda x: probe.apply_on_thread(lambda y: y, x),
    lambda x: dlbridge.convert_func(twin.echo)(dlbridge.move(x)),
    lambda x: probe.apply_with_keywords(lambda _, y: y, np.ones(1), keywords=[("y", x)]),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_values_round_trip_and_leave_nothing_alive(seed):
    def run():
        rng, made = random.Random(seed), []
        for _ in range(100):
            sent = random_value(rng, 4, made)
            assert_same(rng.choice(TRIPS)(sent), sent)
            with pytest.raises(UnicodeEncodeError):
                twin.echo([sent, "\ud800"])
        return made

    def blocks():
        allocated, freed = twin.allocations()
        return allocated - freed

    # The first run also fills the tables that are made on first use.
    run()
    before = blocks()
    made = run()
    assert len(made) > 100
    assert [alive() for alive in made if alive() is not None] == []
    assert blocks() == before
