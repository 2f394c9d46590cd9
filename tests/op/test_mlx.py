"""Ops under MLX's transformations."""

import dlbridge
import dlbridge_probe as probe
import mlx.core as mx
import numpy as np
import pytest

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
