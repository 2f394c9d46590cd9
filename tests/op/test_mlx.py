"""Ops under MLX's transformations."""

import dlbridge
import dlbridge_probe as probe
import mlx.core as mx
import numpy as np
import pytest
from op import ops

pytestmark = pytest.mark.filterwarnings("error")

scale = dlbridge.op(probe.scale_into, lambda x: x, lambda inputs, y, grad, by: scale(grad, by=by))


def test_gradients_of_the_first_and_second_order():
    def f(x):
        return (x * scale(x, by=3.0)).sum()

    x = mx.array([1.0, 2.0])
    assert mx.grad(f)(x).tolist() == [6, 12]
    assert mx.grad(lambda x: mx.grad(f)(x).sum())(x).tolist() == [6, 6]


def test_several_inputs_and_outputs():
    def product_and_count(a, b, product, count):
        np.asarray(product)[...] = np.asarray(a) * np.asarray(b)
        np.asarray(count)[...] = 2

    op = dlbridge.op(
        product_and_count,
        lambda a, b: (a, dlbridge.Spec("int32", ())),
        lambda inputs, outputs, grads: (grads[0] * inputs[1], None),
    )
    gradient = mx.grad(lambda a, b: op(a, b)[0].sum(), argnums=(0, 1))
    assert [it.tolist() for it in gradient(mx.ones(2), mx.array([3.0, 4.0]))] == [[3, 4], [0, 0]]


def test_what_has_no_derivative_is_refused():
    x = mx.ones(2)
    with pytest.raises(NotImplementedError, match="no `backward`"):
        mx.grad(lambda x: dlbridge.op(probe.scale_into, lambda x: x)(x, by=3.0).sum())(x)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        mx.jvp(lambda x: scale(x, by=3.0), [x], [x])
    for transform in mx.vmap, mx.compile:
        with pytest.raises(NotImplementedError, match=r"scale_into\(\) .* mx.vmap or mx.compile"):
            transform(lambda x: scale(x, by=3.0))(x)


def test_vjp_checkpoint_and_an_input_that_needs_no_gradient():
    x, w = mx.array([[1.0, 2.0], [3.0, 4.0]]), mx.array([5.0, 6.0])
    assert mx.vjp(lambda w: ops.weigh(x, w), [w], [mx.ones((2, 2))])[1][0].tolist() == [4, 6]
    f = mx.checkpoint(lambda x: ops.twice(ops.square_by_output(x.T)).sum())
    assert mx.grad(f)(x).tolist() == [[4, 8], [12, 16]]
    assert mx.grad(lambda w: w[ops.argmax(w)])(w).tolist() == [0, 1]


def test_one_backward_serves_for_complex_numbers():
    assert mx.grad(lambda x: mx.real(ops.rotate(x * (1 + 3j))).sum())(mx.ones(1)).tolist() == [-3]


def test_a_mutated_input_comes_back_as_a_result():
    weight = mx.array([[1.0, 2.0], [3.0, 4.0]])
    assert ops.step(weight.T, weight).tolist() == [[0, 1], [-1, 0]]
    new, squares = ops.step_and_square(weight, weight, rate=3.0)
    assert (new[1].tolist(), squares[1].tolist()) == ([-6, -8], [36, 64])
    assert weight.tolist() == [[1, 2], [3, 4]]


def test_numpy_arrays_numbers_and_half_precision():
    assert ops.weigh(np.ones(2), mx.array([1.0, 2.0])).tolist() == [1, 2]
    assert [y.item() for y in ops.product_and_sum(mx.array(3.0), 2)] == [6, 5]
    op = dlbridge.op(probe.twice_into, backward=ops.twice.parts[2], autocast="float32")
    gradient = mx.grad(lambda x: op(x).sum())(mx.ones(1, mx.bfloat16))
    assert (gradient.dtype, gradient.item()) == (mx.bfloat16, 2)
