"""Seeded random input: what a library says of itself, and tensors that go to frameworks."""

import ast
import contextlib
import ctypes
import inspect
import json
import os
import random
import shutil

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from dlbridge._cli import main
from libraries.toolchain import c_library
from tensors.handmade import CPU, FLOAT32, READ_ONLY, Source
from tensors.kinds import KINDS

CASES = int(os.environ.get("DLBRIDGE_FUZZ_CASES", 300))
SEED = int(os.environ.get("DLBRIDGE_FUZZ_SEED", 0))

SAYER = """
    #include <stddef.h>
    struct { const char *data; size_t size; } text;
    long long type;
    static int say(long long *result) {
        result[0] = type;
        result[1] = type == 8 ? (long long)text.data : type == 9 ? (long long)&text : 0;
        return type < 0 ? -1 : 0;
    }
    int __tvm_ffi__doc_f(void *self, void *args, int n, long long *out) { return say(out); }
    int __tvm_ffi__metadata_f(void *self, void *args, int n, long long *out) { return say(out); }
    int __tvm_ffi_f(void) { return 0; }
"""
C_STRING, BYTES = 8, 9
PIECES = [
    *(b"\r", b"\0", b"\xff", b"\n", b"\n--\n\n", b"f(", b")", b"$self", b"*", b"=", b"'", b"\\"),
    *("é𝄞".encode(), b"{", b"}", b"[", b"]", b'"', b":", b",", b"null", b"1", b'"""'),
]


TYPES = [
    "None",
    "int",
    "Optional",
    "Tuple",
    "ffi.Array",
    "ffi.Map",
    "ffi.Tensor",
    "{}",
    3,
    [],
    None,
]


def random_schema(chance, depth=3):
    if chance.random() < 0.05:
        return chance.choice(TYPES)
    parts = [random_schema(chance, depth - 1) for _ in range(chance.randrange(4) if depth else 0)]
    return {"type": chance.choice(TYPES), "args": parts if chance.random() < 0.95 else "xy"}


def random_text(chance):
    if chance.random() < 0.5:
        return json.dumps({"type_schema": json.dumps(random_schema(chance))}).encode()
    return b"".join(chance.choices(PIECES, k=chance.randrange(9)))


def test_whatever_a_library_says_of_a_function_it_is_called_and_described(tmp_path, capsys):
    chance, original = random.Random(SEED), c_library(tmp_path / "sayer.so", SAYER)
    # Libraries are never unloaded, and a process can map only so many.
    for case in range(min(CASES, 3000)):
        path = shutil.copy(original, tmp_path / f"{case}.so")
        text = random_text(chance)
        kind = chance.choice([C_STRING] * 9 + [BYTES, -1, 0, 1, 3, 7, 11, 63, 65, 68, 9999])
        raw = ctypes.CDLL(str(path))
        ctypes.c_longlong.in_dll(raw, "type").value = kind
        address = ctypes.cast(text, ctypes.c_void_p).value
        (ctypes.c_size_t * 2).in_dll(raw, "text")[:] = address, len(text)

        function = dlbridge.load_module(path).f
        assert function() is None and str(inspect.signature(function)) == "(*args)", text
        if kind == C_STRING and b"\xff" not in text:
            assert (function.__doc__ or "") == text.partition(b"\0")[0].decode()
        assert main(["stubs", str(path), "-o", "-"]) == 0, text
        assert ast.parse(capsys.readouterr().out).body[-1].name == "f", text
        assert main(["inspect", str(path)]) == 0 and "f(" in capsys.readouterr().out, text


def random_source(chance):
    """A truthful description of some of 64 floats, and those floats."""
    while True:
        shape = chance.choices([0, 1, 1, 2, 2, 3, 4], k=chance.randrange(5))
        strides, first = [chance.randrange(-9, 10) for _ in shape], chance.choice([0, 1, 16, 63])
        indices = first + np.tensordot(strides, np.indices(shape), 1)
        if ((indices >= 0) & (indices < 64)).all():
            break
    # Producers put anything where it does not matter.
    wild = [0, -1, 1 << 40, 1 << 61, (1 << 63) - 1, -1 << 63]
    for axis, size in enumerate(shape):
        if (size == 1 or 0 in shape) and chance.random() < 0.5:
            strides[axis] = chance.choice(wild)
    data = None if 0 in shape and chance.random() < 0.5 else ...
    flags = chance.choice([0, READ_ONLY])
    source = Source(shape, strides=strides, byte_offset=4 * first, data=data, flags=flags)
    return source, np.asarray(indices, "f4"), f"{shape=} {strides=} {first=} {data=} {flags=}"


@pytest.mark.parametrize("name", KINDS)
def test_any_layout_reaches_a_framework_with_its_elements(name):
    chance, kind = random.Random(SEED), KINDS[name]
    like, arrived = kind.make(np.zeros(1, "f4")), 0
    for _ in range(CASES):
        source, expected, case = random_source(chance)
        try:
            result = probe.in_kind_of(like, source.capsule())
        except (BufferError, ValueError):
            assert name.startswith("arrow"), case
            continue
        arrived += 1
        assert probe.layout_of(result)[1] == list(expected.shape), case
        assert probe.elements_f32(result) == expected.ravel().tolist(), case
    assert arrived > CASES // 10


@pytest.mark.parametrize("name", KINDS)
def test_any_dtype_and_device_reach_a_framework_unchanged_or_not_at_all(name):
    chance, like = random.Random(SEED), KINDS[name].make(np.zeros(1, "f4"))
    for _ in range(CASES):
        bits, lanes = chance.choice([1, 4, 6, 8, 16, 32, 64, 128]), chance.choice([1, 1, 1, 2, 3])
        dtype, device = (chance.randrange(20), bits, lanes), (CPU, 0)
        if chance.random() < 0.2:
            dtype, device = FLOAT32, (chance.randrange(-1, 24), chance.choice([0, 0, 1]))
        source, result = Source((2,), dtype=dtype, device=device, flags=chance.choice([0, 4])), None
        with contextlib.suppress(Exception):
            result = probe.in_kind_of(like, source.capsule())
        if result is not None and device == (CPU, 0):
            assert probe.layout_of(result)[:2] == probe.layout_of(source.capsule())[:2], dtype
        del result
        assert source.deleted <= source.made
