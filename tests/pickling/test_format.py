"""Pickles that earlier releases wrote still open; newer and corrupt ones are errors.

The files in stored/ are never changed. To add one, add a case and run this file as a script.
"""

import io
import operator
import os
import pickle
import pickletools
import random
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from dlbridge import _pickle

STORED = Path(__file__).parent / "stored"
MATRIX = np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3))
PLUGIN = dlbridge.load_module(probe.PLUGIN_PATH)


def panic_error():
    error = dlbridge.PanicError("why")
    error.shard = 3
    return error


def tagged_ledger():
    ledger = probe.TaggedLedger().add(2)
    ledger.tag = "t"
    return ledger


def of_ledger(ledger):
    return ledger.history().tolist()


def of_tensor(tensor):
    return repr(tensor), tensor.strides, np.asarray(tensor).tolist()


# A value, and what must be the same about the stored one.
CASES = {
    "array": (probe.echo([1, "two", [3.0]]), repr),
    "device": (dlbridge.Device("cuda:1"), repr),
    "dict": (dlbridge.Dict(a=1), repr),
    "dtype": (dlbridge.DataType("float4_e2m1fnx2"), repr),
    "export": (probe.echo, id),
    "function": (dlbridge.convert_func(type, np.ndarray), probe.lend),
    "instance": (probe.Tally(5), repr),
    "instance_with_state": (probe.Ledger().add(2).add(3), of_ledger),
    "library_instance_with_state": (PLUGIN.Ledger().add(2).add(3), of_ledger),
    "library_function": (PLUGIN.echo, id),
    "list": (dlbridge.List([1, None]), repr),
    "map": (probe.echo({"a": 1, 2: b"b"}), repr),
    "member": (probe.Tally.parse, id),
    "module": (PLUGIN, id),
    "op": (dlbridge.op(probe.copy_owned_into, probe.echo), lambda op: op(MATRIX).tolist()),
    "op_with_options": (
        dlbridge.op(probe.cdist_into, saves="none", autocast="float32"),
        lambda op: (op(np.eye(2), np.ones((1, 2))).tolist(), op.options),
    ),
    "panic_error": (panic_error(), lambda error: (repr(error), vars(error))),
    "py_func": (
        dlbridge.py_func(operator.neg, dlbridge.Spec("int16", (2, None))),
        lambda negate: (negate(MATRIX).tolist(), probe.status_of(lambda: negate(MATRIX.T))),
    ),
    "py_func_of_texts": (
        dlbridge.py_func(bytes.split, dlbridge.Spec(bytes, (2,))),
        lambda split: (split(b"a b"), probe.status_of(lambda: split(b"a"))),
    ),
    "spec": (dlbridge.Spec("float32", (None, 3)), repr),
    "spec_of_texts": (dlbridge.Spec(str, (None, 2)), repr),
    "subclass_instance": (tagged_ledger(), lambda ledger: (of_ledger(ledger), vars(ledger))),
    "tensor": (dlbridge.from_dlpack(MATRIX), of_tensor),
    "tensor_read_only": (probe.read_only_alias(dlbridge.from_dlpack(MATRIX.T)), of_tensor),
    "with_builtins": (dlbridge.convert_func(type, builtins=True), lambda f: f((1,))),
}


class Portable(pickle.Pickler):
    """Leaves out the one thing that differs between machines: the library's path."""

    def persistent_id(self, value):
        return "plugin" if isinstance(value, str) and value == PLUGIN.__file__ else None


class Opener(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names = set()

    def persistent_load(self, _):
        return probe.PLUGIN_PATH

    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def dump(value):
    data = io.BytesIO()
    Portable(data, 5).dump(value)
    return data.getvalue()


@pytest.mark.parametrize("name", CASES)
def test_a_stored_pickle_opens(name):
    value, essence = CASES[name]
    stored = Opener((STORED / f"{name}.pickle").read_bytes()).load()
    assert (type(stored), essence(stored)) == (type(value), essence(value))


def test_every_kind_is_stored():
    opcodes = (code for path in STORED.iterdir() for code in pickletools.genops(path.read_bytes()))
    assert set(_pickle._READERS) <= {word for _, word, _ in opcodes if isinstance(word, str)}


def test_pickles_refer_to_two_names_of_ours():
    opener = Opener(dump([value for value, _ in CASES.values()]))
    opener.load()
    ours = {name for name in opener.names if name.startswith("dlbridge.")}
    assert ours == {"dlbridge._pickle.restore", "dlbridge.PanicError"}


@pytest.mark.parametrize(("version", "kind"), [(_pickle.VERSION + 1, "dtype"), (1, "hologram")])
def test_a_newer_format_is_refused(version, kind):
    with pytest.raises(pickle.UnpicklingError, match=f"'{kind}' of format {version}, .* upgrade"):
        _pickle.restore(version, kind, 2, 32, 1)


@pytest.mark.parametrize(
    ("shape", "strides", "size", "fault"),
    [
        ((2, 3), None, 20, r"\(float32\[2, 3\]\) needs 24 bytes, got 20"),
        ((2, 3), None, 28, "needs 24 bytes, got 28"),
        ((2, 3), (1,), 24, "has not one stride for each axis"),
        ((2, 3), (4, 1), 24, "has strides that leave gaps or overlap"),
        ((2, 3), (-3, 1), 24, "has strides that leave gaps or overlap"),
        ((-2, -3), None, 24, "has the impossible shape"),
        ((2**62, 4), None, 0, "has the impossible shape"),
        ((1,) * 65, None, 4, "has rank 65"),
    ],
)
def test_a_corrupt_tensor_is_an_error(shape, strides, size, fault):
    with pytest.raises(ValueError, match=f"the pickled tensor .*{fault}"):
        _pickle.restore(1, "tensor", "float32", shape, strides, False, False, bytes(size))


NUMBERS = [0, 1, 2, 3, 4, 6, 8, -1, -3, 64, 255, 2**16, 2**31, 2**61, 2**63 - 1, -(2**63), 2**64]
JUNK = [None, True, 0.5, "", "int4", "float32x3", b"", bytes(12), bytearray(24), [], {}, MATRIX]


def corrupted(value, rng):
    if isinstance(value, (list, tuple)) and value and rng.random() < 0.9:
        items, index = list(value), rng.randrange(len(value))
        changed = [corrupted(items[index], rng) for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 2]))]
        items[index : index + 1] = changed
        return tuple(items)
    if isinstance(value, bytes) and rng.random() < 0.7:
        return bytes(rng.randrange(50))
    return rng.choice(NUMBERS if isinstance(value, int) and rng.random() < 0.8 else JUNK)


def test_corrupt_fields_give_an_error_or_a_sound_value():
    rng, tensors = random.Random(8), 0
    reduced = [value.__reduce_ex__(4) for value, _ in CASES.values() if value is not probe.echo]
    records = [arguments for call, arguments, *_ in reduced if call is _pickle.restore]
    records += [fields for fields in records if fields[1] == "tensor"] * 8
    for _ in range(max(30_000, int(os.environ.get("DLBRIDGE_FUZZ_CASES", 0)))):
        fields = rng.choice(records)
        for _ in range(rng.randint(1, 3)):
            fields = corrupted(fields, rng)
        try:
            value = _pickle.restore(*fields)
        except Exception as error:
            assert not isinstance(error, (dlbridge.PanicError, SystemError)), fields
            continue
        repr(value)
        if isinstance(value, dlbridge.Tensor) and 0 not in value.shape:
            steps = [
                (size - 1) * step for size, step in zip(value.shape, value.strides, strict=True)
            ]
            width = value.dtype.bits * value.dtype.lanes
            width += -width % 8 if fields[-2] else 0
            assert min(steps, default=0) >= 0, fields
            assert (sum(steps) + 1) * width <= 8 * memoryview(fields[-1]).nbytes, fields
            tensors += 1
    assert tensors > 100


if __name__ == "__main__":
    for name, (value, _) in CASES.items():
        if not (STORED / f"{name}.pickle").exists():
            (STORED / f"{name}.pickle").write_bytes(dump(value))
