"""A callback's NumPy arrays serve again for the next, and nobody can tell."""

import gc
import os
import pickle
import sysconfig
import warnings
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest

REUSES = os.environ.get("DLBRIDGE_PORTABLE", "") in ("", "0") and not sysconfig.get_config_var(
    "Py_GIL_DISABLED"
)
MORE_THAN_ARE_KEPT = 20


def native(array):
    """A tensor on the array's memory that does not know the array, and so needs a new one."""
    return dlbridge.from_dlpack(memoryview(array))


def as_arrays(f):
    return dlbridge.convert_func(f, tensor_cls=np.ndarray)


def state(array):
    facts = array.shape, array.strides, array.flags.num, array.ctypes.data, array.tolist()
    base = array.base
    return (
        *facts,
        array.dtype.str,
        array.dtype.metadata,
        (type(base), base.shape, base.dtype, base.data_ptr(), base.read_only),
        weakref.getweakrefcount(array) + weakref.getweakrefcount(base),
    )


def state_when_new(tensor):
    kept = []
    for _ in range(MORE_THAN_ARE_KEPT):
        as_arrays(kept.append)(tensor)
    return state(kept[-1])


def setting(name, value):
    def meddle(array):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            setattr(array, name, value)

    return meddle


MEDDLING = {
    "nothing": lambda a: None,
    "same rank": setting("shape", (3, 2)),
    "lower rank": setting("shape", (6,)),
    "higher rank": setting("shape", (1, 2, 3)),
    "strides": setting("strides", (4, 8)),
    "dtype": setting("dtype", np.int32),
    "narrower dtype": setting("dtype", np.uint8),
    "byte order": setting("dtype", np.dtype(">f4")),
    "metadata": setting("dtype", np.dtype("f4", metadata={"unit": "m"})),
    "fields": setting("dtype", np.dtype([("x", "f4")])),
    "read-only": lambda a: a.setflags(write=False),
    "unaligned": lambda a: a.setflags(align=False),
    "resized": lambda a: a.resize((3, 2), refcheck=False),
    "unpickled": lambda a: a.__setstate__(np.ones((4, 4)).__reduce__()[2]),
    "buffer": lambda a: memoryview(a).release(),
    "pickled": lambda a: pickle.dumps(a, 5),
    "base passed on": lambda a: probe.echo(a.base),
}


def read_only(array):
    array.setflags(write=False)
    return array


LATER = {
    "alike": np.arange(6, dtype="f4").reshape(2, 3),
    "column": np.arange(5, dtype="i2").reshape(5, 1),
    "read-only": read_only(np.ones((3, 2), "f8")),
    "vector": np.arange(7, dtype="u1"),
    "cube": np.ones((2, 1, 2), "f4"),
    "transposed": np.arange(6, dtype="f4").reshape(3, 2).T,
    "unaligned": np.zeros(17, "u1")[1:].view("f4").reshape(2, 2),
}


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
@pytest.mark.parametrize("later", LATER.values(), ids=LATER)
def test_an_array_is_as_new_whatever_the_last_callback_did(meddle, later):
    tensor, seen = native(later), []
    expected = state_when_new(tensor)
    as_arrays(lambda a: meddle(a) and None)(native(np.zeros((2, 3), "f4")))
    as_arrays(lambda a: seen.append((state(a), memoryview(a).tolist() if a.flags.aligned else 0)))(
        tensor
    )
    assert seen == [(expected, later.tolist() if later.flags.aligned else 0)]


KEEPING = {
    "array": lambda a: a,
    "view": lambda a: a[:],
    "base": lambda a: a.base,
    "buffer": memoryview,
    "capsule": lambda a: np.from_dlpack(a),
    "iterator": lambda a: a.flat,
    "native tensor": dlbridge.from_dlpack,
}


@pytest.mark.parametrize("keep", KEEPING.values(), ids=KEEPING)
def test_what_a_callback_keeps_stays_its_own(keep):
    kept = []
    for value in range(4):
        as_arrays(lambda a: kept.append(keep(a)))(native(np.full(2, value, "f4")))
    assert [np.asarray(it).tolist() for it in kept] == [[value] * 2 for value in range(4)]


@pytest.mark.parametrize("part", [lambda a: a, lambda a: a.base], ids=["array", "base"])
def test_a_weak_reference_dies_with_the_callback(part):
    references = []
    as_arrays(lambda a: references.append(weakref.ref(part(a))))(native(np.ones(2)))
    assert references[0]() is None


def test_an_array_in_a_traceback_keeps_its_values():
    def fail(array):
        raise ValueError

    with pytest.raises(ValueError) as caught:
        as_arrays(fail)(native(np.ones(2)))
    as_arrays(len)(native(np.zeros(2)))
    assert caught.traceback[-1].frame.f_locals["array"].tolist() == [1, 1]


def test_a_spare_array_does_not_keep_the_memory():
    memory = np.ones(2)
    is_alive = weakref.ref(memory)
    as_arrays(len)(native(memory))
    del memory
    assert is_alive() is None


def test_nested_callbacks_get_arrays_of_their_own():
    def descend(array):
        depth = int(array[0])
        if depth:
            as_arrays(descend)(native(np.full(2, depth - 1.0)))
        assert array.tolist() == [depth] * 2

    for _ in range(2):
        as_arrays(descend)(native(np.full(2, float(MORE_THAN_ARE_KEPT))))


def test_the_collector_cannot_reach_a_spare():
    address = as_arrays(lambda a: id(a.base))(native(np.ones(2)))
    assert all(id(it) != address for it in gc.get_objects())


def test_arrays_are_reused_only_on_the_tuned_route():
    tensor, addresses, others = native(np.ones(2)), set(), []
    for _ in range(MORE_THAN_ARE_KEPT):
        addresses.add(as_arrays(id)(tensor))
        others.extend(np.ones(2) for _ in range(100))  # these would take the place of a freed one
    assert (len(addresses) == 1) == REUSES
