"""Containers under eviction, threads and forks."""

import itertools
import os
import signal
import sys
import threading
import warnings

import dlbridge_probe as probe
import dlbridge_twin as twin
import pytest
from dlbridge import Dict, List


def test_the_first_and_last_keys_are_found_without_touching_the_others():
    # An iterator that had taken a key would hold a reference to it.
    keys = [type("Key", (), {})() for _ in range(1000)]
    table = Dict(dict.fromkeys(keys))
    before, iterator, after = sys.getrefcount(keys[500]), iter(table), sys.getrefcount(keys[500])
    assert next(iterator) is keys[0] and before == after
    assert table.popitem() == (keys[-1], None)


@pytest.mark.parametrize("size", [0, 1, 15, 16, 17, 48, 49, 1000])
def test_iteration_visits_every_key_once_while_they_are_replaced(size):
    entries = {index: -index for index in range(size)}
    table, seen = Dict(entries), []
    assert list(probe.echo(entries)) == list(twin.echo(entries)) == list(entries)
    for key in table:
        seen.append(key)
        table[key + size] = table.pop(key)
    assert seen == list(entries) and list(table) == list(range(size, 2 * size))


def test_an_lru_cache_evicts_as_a_dict_does():
    def run(cache):
        for key in (n * n % 101 for n in range(2000)):
            cache[key] = cache.pop(key, 0) + 1
            if len(cache) > 40:
                del cache[next(iter(cache))]
        return [cache.popitem() for _ in range(len(cache))]

    assert run(Dict()) == run({})


def test_a_new_key_that_equals_only_itself_is_not_compared_with_the_others():
    hashed = []

    class Key:
        def __hash__(self):
            hashed.append(None)
            return id(self)

    table = Dict()
    for _ in range(100):
        table[Key()] = None
    assert len(hashed) == len(table) == 100


def test_every_slice_is_edited_as_in_a_list():
    def edited(items, index, new):
        try:
            items.__delitem__(index) if new is None else items.__setitem__(index, new)
        except ValueError:
            return None
        return list(items)

    ends, start = [None, -7, -2, 0, 1, 3, 7], list("abcde")
    for *parts, new in itertools.product(ends, ends, [None, 2, -1, -2], [None, "", "x", "xyz"]):
        assert edited(List(start), slice(*parts), new) == edited(start[:], slice(*parts), new)


@pytest.mark.parametrize(
    "make, link",
    [(List, probe.list_push), (Dict, lambda outer, inner: probe.dict_insert(outer, 0, inner))],
    ids=["list", "dict"],
)
def test_two_threads_cannot_each_add_half_of_a_cycle(make, link):
    # The ballast keeps a thread searching for long after it has looked into the other container.
    ballast, barrier = List([[List()] for _ in range(3000)]), threading.Barrier(2)

    def attempt(outer, inner, linked):
        barrier.wait()
        try:
            link(outer, [inner, ballast])
            linked.append(True)
        except ValueError:
            pass

    for _ in range(30):
        a, b, linked = make(), make(), []
        other = threading.Thread(target=attempt, args=(b, a, linked))
        other.start()
        attempt(a, b, linked)
        other.join()
        assert len(linked) == 1


def test_a_forked_child_can_use_containers_that_another_thread_was_using():
    items, table, stop = List(range(50_000)), Dict(dict.fromkeys(range(50_000))), threading.Event()

    def keep_busy():
        while not stop.is_set():
            probe.apply(probe.freeze, items, table)

    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        for _ in range(60):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                child = os.fork()
            if child == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                items.append(table)
                os._exit(len(items) - len(table) - 1)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
