"""An argument that is too large for the memory that is left is a MemoryError, and not an abort."""

import sys
import sysconfig

import pytest
from support import run_python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc"),
    pytest.mark.skipif(
        bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        reason="its allocator reserves addresses ahead, which escape RLIMIT_AS",
    ),
]

SCRIPT = """
import collections, pathlib, pickle, resource
import dlbridge, dlbridge_probe as p
from dlbridge import Dict, List

MB, N = 1 << 20, 1 << 20
text = "x" * (32 * MB)
f, *args = {call},
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
_, hard = resource.getrlimit(resource.RLIMIT_AS)
for spare in {spares}:
    resource.setrlimit(resource.RLIMIT_AS, (size + spare * MB, hard))
    try:
        f(*args)
        outcome = "fits"
    except Exception as error:
        outcome = type(error).__name__
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    print(outcome)
"""


def outcomes(call, spares):
    # With one arena and a fixed threshold, what the set-up has freed does not count as spare.
    env = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    return run_python(SCRIPT.format(call=call, spares=spares), env=env).stdout.split()


@pytest.mark.parametrize(
    "call",
    [
        "p.echo, text",
        "p.echo, text.encode()",
        "p.echo, bytearray(32 * MB)",
        "p.echo, 1 << (256 * MB)",
        "p.as_str, text",
        "p.as_bytes, text.encode()",
        "p.as_pair, (text, 1.0)",
        "p.as_path, text",
        "p.as_sorted, {0: text.encode()}",
        "p.as_ints, [1] * (4 * N)",
        "p.as_shape, [1] * (4 * N)",
        "p.as_tree, [[[]]] * N",
        "p.echo, ['a longer string'] * N",
        "p.echo, [object()] * N",
        "p.echo, [len] * N",
        "p.echo, [[[[[] for _ in range(N // 2)]]]]",
        "p.echo, dict.fromkeys(range(N // 2))",
        "p.echo, collections.OrderedDict.fromkeys(range(N // 2))",
        "p.as_table, {str(i): () for i in range(N // 2)}",
        "p.as_sorted, dict.fromkeys(range(N // 2), b'1')",
        "p.as_sorted, Dict(dict.fromkeys(range(N // 2), b'1'))",
        "p.apply, max, *[1] * (2 * N)",
        "dlbridge.convert_func(max), *[1] * (2 * N)",
        "lambda: dlbridge.convert_func(dict)(**{text: 1})",
        "p.freeze, List([1] * (2 * N)), {}",
        "List([1] * (2 * N)).reverse",
        "List([1] * (2 * N)).append, 1",
        "List([text]).__repr__",
        "Dict(key=text).__repr__",
        "pickle.dumps, Dict(key=text)",
        "Dict().update, zip(range(N), range(N))",
        "p.fail, 'KeyError', text",
        "dlbridge.register_global_func, text, len",
        "dlbridge.get_global_func, text",
        "p.call_by_token, text",
        "dlbridge.py_func(lambda x=[[1.0] * N]: x, [dlbridge.Spec('float64')], 'eager')",
        "dlbridge.py_func(lambda: text, [dlbridge.Spec(str)], 'eager')",
    ],
)
def test_a_large_argument(call):
    assert outcomes(call, [2, 13]) == ["MemoryError"] * 2


@pytest.mark.parametrize("call", ["p.as_pair, (text, 1.0)", "p.apply, str, text"])
def test_every_copy_on_the_way_there_and_back_may_be_the_one_that_fails(call):
    seen = outcomes(call, range(8, 200, 16))
    assert set(seen) == {"MemoryError", "fits"} and seen[-1] == "fits"


@pytest.mark.parametrize(
    "call, error",
    [
        ("p.zeros_of, 'int8', [1] * N", "ValueError"),
        (
            "dlbridge._native.tensor_of_parts, 'int8', [1] * (4 * N), None, True, False, b'1'",
            "ValueError",
        ),
        ("dlbridge.get_class, text", "RuntimeError"),
        ("dlbridge.load_module, text", "OSError"),
        ("p.as_dtype, text", "ValueError"),
        ("p.as_device, text", "ValueError"),
        ("p.as_options, {text: 1}", "TypeError"),
        ("lambda: p.echo(**{text: 1})", "TypeError"),
    ],
)
def test_a_message_quotes_only_the_start_of_an_argument(call, error):
    assert set(outcomes(call, [13, 45, 77])) <= {error, "MemoryError"}
