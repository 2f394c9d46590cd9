"""The options of an op, as far as no framework has a say in them."""

import pickle

import array_api_strict
import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from op import ops
from op.hosts import floats


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"saves": "input"}, ValueError, "'saves' must be one of .*'inputs'.* got 'input'"),
        ({"saves": None}, TypeError, "'saves' must be one of"),
        ({"batched": 1}, TypeError, "'batched' must be a bool, got int"),
        ({"mutates": 0}, TypeError, r"positions of inputs, such as \(0,\), got 0"),
        ({"mutates": ["x"]}, TypeError, "positions of inputs"),
        ({"mutates": [True]}, TypeError, "positions of inputs"),
        ({"mutates": [-1]}, ValueError, "must count inputs from 0, got -1"),
        ({"mutates": [1, 1]}, ValueError, "each input once"),
        ({"mutates": [0], "backward": print}, ValueError, "cannot have a `backward`"),
        ({"autocast": True}, TypeError, "'autocast' must be a floating dtype"),
        ({"autocast": "half precision"}, TypeError, "'autocast' must be a floating dtype"),
        ({"autocast": np.int32}, ValueError, "floating dtype.* got int32"),
    ],
)
def test_a_wrong_option_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        dlbridge.op(probe.scale_into, ops.same, **options)


def test_options_travel_in_a_pickle():
    options = {"saves": "none", "batched": True, "mutates": (0,), "autocast": "float32"}
    data = pickle.dumps(dlbridge.op(probe.step_in_place, **{**options, "autocast": np.float32}))
    restored = pickle.loads(data)
    assert restored.options.given() == options
    restored(weight := floats([3]), floats([1]))
    assert weight.tolist() == [2]


@pytest.mark.parametrize("part", [np.s_[1], np.s_[:, 1], np.s_[::-1, 0]])
def test_numpy_arrays_are_mutated_in_place(part):
    weights = np.ones((2, 2), np.float32)
    expected = weights.copy()
    expected[part] -= [4, 8]
    assert ops.step(weights[part], floats([1, 2]), rate=2) is None
    squares = ops.step_and_square(weights[part], floats([1, 2]), rate=2)
    assert (weights.tolist(), squares.tolist()) == (expected.tolist(), [9, 49])


def test_other_writable_arrays_are_mutated_in_place():
    weight, gradient = (array_api_strict.asarray(floats(it)) for it in ([3, 3], [1, 2]))
    assert ops.step(weight, gradient) is None
    assert np.from_dlpack(weight).tolist() == [2, 1]
    with pytest.raises(ValueError, match="input 0 must be aligned and in C order"):
        ops.step(dlbridge.from_dlpack(np.ones(4, "f")[::2]), dlbridge.from_dlpack(floats([1, 2])))


def test_a_python_function_may_write_only_to_mutated_inputs():
    def fn(x, total):
        assert not np.from_dlpack(x).flags.writeable
        np.asarray(total)[:] += np.from_dlpack(x)

    dlbridge.op(fn, mutates=[1])(floats([1, 2]), total := floats([10, 10]))
    assert total.tolist() == [11, 12]


def test_a_mutation_that_would_be_lost_or_unsound_is_refused():
    x = floats([1, 2])
    for fixed in np.broadcast_to(x, (2,)), np.float32(1):
        with pytest.raises(ValueError, match=r"step_in_place\(\): input 0 must be writable"):
            ops.step(fixed, x.copy())
    with pytest.raises(ValueError, match="shares memory with another input"):
        ops.step(x, x)
    with pytest.raises(ValueError, match="'weight' is written, but `mutates` does not name it"):
        dlbridge.op(probe.step_in_place, lambda *_: (), mutates=[1])(x, x.copy())
    with pytest.raises(TypeError, match="mutates input 2, but got 2 inputs"):
        dlbridge.op(probe.step_in_place, lambda *_: (), mutates=[2])(x, x.copy())
    assert x.tolist() == [1, 2]
