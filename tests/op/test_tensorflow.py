"""Ops in TensorFlow's graphs and tapes."""

import sys
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import tensorflow as tf
from dlbridge import Spec
from libraries.toolchain import run
from op import ops


@pytest.fixture(params=["eager", "graph"])
def staged(request):
    return tf.function if request.param == "graph" else lambda f: f


def listed(*tensors):
    return [tensor.numpy().tolist() for tensor in tensors]


def test_a_persistent_tape_gives_many_gradients(staged):
    x = tf.Variable([1.0, 2.0])

    def gradients(op):
        with tf.GradientTape(persistent=True) as tape:
            y = op(x)
            z = op(y)
        return tape.gradient(y, x), tape.gradient(z, x), tape.gradient(z, x)

    expected = [[2, 4], [4, 32], [4, 32]]
    assert listed(*staged(gradients)(ops.square)) == expected
    assert listed(*gradients(staged(lambda x: ops.square_by_output(x)))) == expected


def test_a_gradient_through_a_loop(staged):
    @staged
    def gradient(x, count):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in tf.range(count):
                y = ops.square_by_output(y)
        return y, tape.gradient(y, x)

    assert listed(*gradient(tf.constant([1.0, 2.0]), tf.constant(3))) == [[1, 256], [8, 1024]]


def test_second_order_in_a_graph():
    @tf.function
    def second(x):
        [first] = tf.gradients(ops.square_by_output(x), x)
        return tf.gradients(first, x)[0]

    assert listed(second(tf.constant([1.0, 2.0]))) == [[2, 2]]


def test_a_sparse_gradient_arrives_dense(staged):
    @staged
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.gather(ops.scale(x, by=3), [1, 1])
        return tape.gradient(y, x)

    assert listed(gradient(tf.ones(3))) == [[0, 6, 0]]


def test_sizes_that_are_unknown_until_the_graph_runs():
    flatten = dlbridge.op(probe.scale_into, lambda x: Spec(x.dtype, [x.shape[0] * x.shape[1]]))
    for op, shape, static, expected in [
        (ops.row_sums, [None, 2], [None], [2, 2, 2]),
        (ops.row_sums, [3, None], [3], [2, 2, 2]),
        (flatten, [None, 2], [None], [2] * 6),
        (ops.double, None, None, [[2, 2]] * 3),
    ]:
        f = tf.function(lambda x, op=op: op(x)).get_concrete_function(tf.TensorSpec(shape))
        assert (f.output_shapes, listed(f(tf.ones([3, 2])))) == (static, [expected])


def test_a_gradients_unknown_shape_is_checked_when_the_graph_runs():
    op = dlbridge.op(probe.scale_into, ops.same, lambda inputs, y, grad: (2 * grad[:2],))
    f = tf.function(lambda x: tf.gradients(op(x), x)[0], input_signature=[tf.TensorSpec([None])])
    assert listed(f(tf.ones(2))) == [[2, 2]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="must have the shape of its input"):
        f(tf.ones(3))


def test_a_dataset_maps_an_op():
    rows = tf.data.Dataset.from_tensor_slices(np.float32([1, 2, 3])).batch(2)
    assert listed(*rows.map(ops.double, num_parallel_calls=2)) == [[2, 4], [6]]


def test_bfloat16_and_text(staged):
    copied = staged(lambda x: ops.copy(x))(tf.constant([1.5], tf.bfloat16))
    assert (copied.dtype, float(copied[0])) == (tf.bfloat16, 1.5)
    with pytest.raises(TypeError, match="input 0 must be a tensor of numbers"):
        staged(lambda x: ops.copy(x))(tf.constant("text"))


def test_xla_cannot_compile_an_op():
    with pytest.raises(tf.errors.InvalidArgumentError, match="PyFuncStateless"):
        tf.function(lambda x: ops.double(x), jit_compile=True)(tf.ones(2))


def tangent(f, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = f(x)
    return accumulator.jvp(y)


def test_forward_mode_is_refused(staged):
    with pytest.raises(NotImplementedError, match=r"square_into\(\) has no forward-mode"):
        staged(lambda x: tangent(ops.square, x))(tf.ones(2))


def test_forward_mode_of_a_whole_function_comes_from_backward():
    f = tf.function(lambda x: ops.scale(ops.square_by_output(x), by=3))
    assert listed(tangent(f, tf.constant([1.0, 2.0]))) == [[6, 12]]


def test_mapping_gives_the_gradient_or_an_error():
    x = tf.Variable([[1.0], [2.0]])
    with tf.GradientTape(persistent=True) as tape:
        y = tf.function(lambda x: tf.map_fn(ops.square, x))(x)
        z = ops.scale(x[:, 0])
    assert listed(tape.gradient(y, x)) == [[[2], [4]]]
    assert listed(tape.jacobian(z, x)[..., 0]) == [[[2, 0], [0, 2]]]
    assert listed(tf.vectorized_map(ops.square, x)) == [[[1], [4]]]
    with pytest.raises(LookupError, match=r"square_into\(\) cannot be diff"), tf.GradientTape():
        tf.vectorized_map(ops.square, x)


def test_what_is_not_saved_is_freed_and_still_gets_a_gradient():
    x = tf.Variable([1.0, 2.0])
    with tf.GradientTape() as tape:
        between = ops.twice(x)
        y, reference = ops.twice(between), weakref.ref(between)
    del between
    assert (reference(), *listed(tape.gradient(y, x))) == (None, [4, 4])
    f = tf.function(lambda x: tf.gradients(ops.twice(x), x), input_signature=[tf.TensorSpec(None)])
    assert listed(*f(x)) == [[2, 2]]


def test_a_mutated_variable_is_assigned_and_a_tensor_is_not(staged):
    variable, tensor = tf.Variable([1.0, 2.0]), tf.constant([5.0, 5.0])

    @staged
    def steps():
        ops.step(variable, tensor)
        return *ops.tally(variable, tensor), ops.step(tensor, [1.0, 2.0])

    assert listed(*steps(), variable, tensor) == [[1, 2], [-4, -3], [4, 3], [1, 2], [5, 5]]


def test_autocast_applies_to_half_precision():
    op = dlbridge.op(probe.twice_into, backward=ops.twice.parts[2], autocast="float32")
    x = tf.Variable(tf.ones([2, 1], tf.float16))
    with tf.GradientTape() as tape:
        y = op(x)
    gradient = tape.gradient(y, x)
    assert (y.dtype, gradient.dtype, *listed(gradient)) == (tf.float32, tf.float16, [[2], [2]])


def test_a_saved_model_finds_its_own_op_or_none(tmp_path):
    model = tf.Module()
    model.f = tf.function(lambda x: ops.scale(x, by=3), input_signature=[tf.TensorSpec([None])])
    model.g = tf.function(lambda x: ops.no_backward(x), input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(model, str(tmp_path))
    code = f"""
import dlbridge, dlbridge_probe as probe, pytest, tensorflow as tf
x, model = tf.Variable([1.0]), tf.saved_model.load({str(tmp_path)!r})
with pytest.raises(tf.errors.OpError, match="define the model's ops"):
    model.f(x)
other = dlbridge.op(probe.scale_into, lambda x: dlbridge.Spec(x.dtype, [7]))
tf.function(lambda x: other(x), autograph=False)(x)
with pytest.raises(tf.errors.OpError, match=r"scale_into..: this graph calls an op"):
    model.f(x)
scale = dlbridge.op(probe.scale_into, lambda x: x)
with tf.GradientTape(persistent=True) as tape:
    y, z = model.f(x), model.g(x)
assert [float(it[0]) for it in (y, z, tape.gradient(y, x))] == [3, 2, 3]
with pytest.raises(tf.errors.OpError, match="cannot be differentiated"):
    tape.gradient(z, x)
"""
    run(sys.executable, "-c", code)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TensorFlow's text has no notes before")
def test_an_error_in_a_graph_names_the_op():
    with pytest.raises(tf.errors.OpError, match=r"(?s)the kernel.*In the op fail_into\(\)"):
        tf.function(lambda x: ops.fail(x, code=5))(tf.ones(1))
