"""With `builtins=True`, a library gives Python's own lists, tuples and dicts."""

import asyncio
import shutil
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A copy, since the option would change the methods of the one that other tests load."""
    path = shutil.copy(probe.PLUGIN_PATH, tmp_path_factory.mktemp("builtins"))
    dlbridge.load_module(path)
    return dlbridge.load_module(path, builtins=True)


def test_results_are_builtins_only_where_that_was_asked_for(library):
    assert repr(library.as_table({"a": ()})) == "{'a': []}"
    assert library.as_path("a") == Path("a")
    assert type(dlbridge.load_module(library.__file__).as_ints([1])) is dlbridge.Array
    assert dlbridge.load_module(library.__file__, builtins=True) is library


def test_a_native_container_stays_one(library):
    assert type(library.echo([1])) is type(probe.echo([1])) is dlbridge.Array
    shared = dlbridge.List([1])
    assert library.echo([shared])[0] is shared


def test_tensors_inside_are_of_the_callers_kind(library):
    rows = library.rows_of(np.ones((2, 3), np.float32))
    assert (type(rows), type(rows[0])) == (list, np.ndarray)


def test_methods_and_properties(library):
    assert repr(library.Ledger().add(2).__getstate__()) == "([2],)"
    assert library.Account("me").__iadd__(1) is NotImplemented


def test_the_items_of_an_iterator_inside_a_tuple(library):
    result = library.numbered_zeros(np.ones(2))
    assert type(result) is tuple
    assert [(type(pair), type(pair[1])) for pair in result[0]] == [(tuple, np.ndarray)] * 2


def test_the_value_of_an_async_function(library):
    assert type(asyncio.run(library.zeros_async(np.ones(2)))) is tuple


def test_the_items_of_a_stream(library):
    async def read():
        stream, _ = await library.zeros_async(np.ones(2))
        return [type(item) async for item in stream]

    assert asyncio.run(read()) == [list, list]


def test_callbacks_get_what_an_extension_gives(library):
    seen = []
    for module in library, probe:
        module.give(lambda *arguments: seen.append(list(map(type, arguments))))
    assert seen == [[tuple, list, dict]] * 2


def test_a_cxx_function_returns_and_passes_builtins(theirs_path):
    theirs = dlbridge.load_module(theirs_path, builtins=True)
    assert repr(theirs.call(lambda: {"a": [1]})) == "{'a': [1]}"
    assert theirs.call_with(repr, [1, {"a": 2}]) == "[1, {'a': 2}]"
    assert theirs.call_with(lambda f: f is len, len)
    assert dlbridge.load_module(theirs_path).call_with(lambda it: type(it) is list, [1]) is False


def test_load_as_module_needs_a_module():
    with pytest.raises(ImportError, match="no module named 'nowhere' is being imported"):
        dlbridge.load_as_module("nowhere", probe.PLUGIN_PATH)
