"""Ops without `out`, whose shapes and dtypes follow from the Rust signature."""

import pickle

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from dlbridge import Spec
from op import ops
from op.hosts import HOSTS, floats

library = dlbridge.load_module(probe.PLUGIN_PATH)
A, B = floats([[0, 0], [3, 0]]), floats([[0, 0], [0, 4], [3, 4]])
DISTANCES = [[0, 4, 5], [3, 5, 4]]


@pytest.mark.parametrize(
    "fn", [probe.cdist_into, library.cdist_into, dlbridge.convert_func(probe.cdist_into)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shapes_and_dtypes_follow_from_the_inputs(fn, dtype):
    distances = dlbridge.op(fn)(A.astype(dtype), B.astype(dtype))
    assert (distances.dtype, distances.tolist()) == (dtype, DISTANCES)


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.name)
def test_every_framework_follows_the_signature(host):
    def f(a, b):
        return ops.peak(ops.cdist(a, b))

    for staged in f, host.compiled(f):
        at, extremes = map(host.array, staged(host.tensor(A), host.tensor(B)))
        assert (at.dtype, at.tolist(), extremes.tolist()) == (np.int32, [2, 1], [[0, 5], [3, 5]])


def test_a_method_is_an_op_too():
    triple = dlbridge.op(probe.Scaler(np.array([3.0])).scale_into)
    assert triple(A).tolist() == (3 * A).tolist()


def test_a_converted_input_may_have_any_dtype():
    at, extremes = ops.peak(np.array([1, 3, 2]))
    assert (at.shape, at, extremes.dtype, extremes.tolist()) == ((), 1, np.float32, [1, 3])


def test_a_mutated_tensor_is_an_input():
    before = ops.tally(total := floats([1, 2]), floats([10, 20]))
    assert (before.tolist(), total.tolist()) == ([1, 2], [11, 22])


def test_a_pickle_has_no_out_either():
    assert pickle.loads(pickle.dumps(dlbridge.op(probe.cdist_into)))(A, B).tolist() == DISTANCES


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (probe.double_into, r"double_into\(\) .* the output 'out' has no `#\[shape"),
        (probe.cdist, "it takes no `TensorMut` to fill"),
        (probe.scale_into, "it takes no `TensorMut` to fill"),
        (probe.resize_into, "no input has the axis k of the output '_out'"),
        (library.narrow_into, "no input decides the dtype of the output '_out'"),
        (probe.swapped_into, "it writes '_out', which comes before the input '_x'"),
        (probe.tally_into, "it writes 'total', .* not in `mutates`"),
        (probe.axpy, "'a' is not one tensor, and comes before the tensor 'x'"),
        (probe.fill_f32, "its parameters do not start with an input tensor"),
        (lambda x, out: None, r"<lambda>\(\) has no Rust signature .* pass `out`"),
    ],
)
def test_a_signature_that_leaves_the_outputs_open_is_refused_at_once(fn, reason):
    with pytest.raises(TypeError, match=reason):
        dlbridge.op(fn)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (probe.cdist_into, [(2, 3), (2, 4), (2, 2)]),
        (probe.weigh_into, [(5, 2, 3), (4,), (5, 2, 3)]),
        (probe.weigh_into, [(), (4,), ()]),
        (probe.weigh_into, [(4,), (1, 4), (4,)]),
    ],
)
def test_mismatched_inputs_are_refused_in_the_words_of_a_direct_call(fn, shapes):
    *inputs, out = map(np.ones, shapes)
    with pytest.raises((TypeError, ValueError)) as direct:
        fn(*inputs, out)
    with pytest.raises(direct.type) as as_op:
        dlbridge.op(fn)(*inputs)
    assert str(as_op.value) == str(direct.value)


def test_other_mismatches_name_the_op_and_the_argument():
    with pytest.raises(ValueError, match=r"peak_into\(\): axis 1 of 'x' is 2, but must be 3"):
        ops.peak(A)
    with pytest.raises(
        TypeError, match="'b' must be a tensor of float32, to match 'a', got float6"
    ):
        ops.cdist(A, B.astype(float))
    with pytest.raises(TypeError, match="'a' must be a tensor of float32 or float64, got int64"):
        ops.cdist(A.astype(np.int64), B)
    with pytest.raises(TypeError, match=r"cdist_into\(\) as an op takes 2 inputs \(a, b\) .* 3"):
        ops.cdist(A, B, B)


def test_a_named_run_of_leading_axes_is_a_batch():
    def batch_of(op, *shapes):
        specs = [Spec("float32", shape) for shape in shapes]
        return op.batched_inputs(len(specs)), op.batch_rank(specs, {})

    assert batch_of(ops.twice, (2, 3)) == ([True], 2)
    assert batch_of(ops.peak, (3,)) == ([True], 0)
    assert batch_of(ops.weigh, (4, 5, 3), (3,)) == ([True, False], 2)
    assert batch_of(ops.cdist, (2, 3), (2, 3)) == (None, 0)
    assert batch_of(dlbridge.op(probe.twice_into, ops.same), (2, 3)) == (None, 0)


def test_torch_keeps_sizes_dynamic():
    import torch

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return ops.cdist(a, b)

    m, n = torch.export.dims("m", "n")
    inputs = torch.ones(4, 2), torch.ones(5, 2)
    program = torch.export.export(Model(), inputs, dynamic_shapes=({0: m}, {0: n}))
    assert program.module()(torch.tensor(A), torch.tensor(B)).tolist() == DISTANCES


def test_jax_keeps_sizes_symbolic():
    import jax

    m, n = jax.export.symbolic_shape("m, n")
    inputs = [jax.ShapeDtypeStruct((size, 2), np.float32) for size in (2 * m, n)]
    assert jax.eval_shape(ops.cdist, *inputs).shape == (2 * m, n)


def test_tensorflow_learns_what_any_input_knows():
    import tensorflow as tf

    def traced(op, *shapes):
        return tf.function(lambda *it: op(*it)).get_concrete_function(*map(tf.TensorSpec, shapes))

    assert traced(ops.weigh, [None, None], [3]).output_shapes.as_list() == [None, 3]
    assert traced(ops.weigh, None, [3]).output_shapes.rank is None
    cdist = traced(ops.cdist, None, [3, None])
    assert cdist.output_shapes.as_list() == [None, 3]
    assert cdist(tf.constant(A), tf.constant(B)).numpy().tolist() == DISTANCES
