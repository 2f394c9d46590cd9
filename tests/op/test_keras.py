"""Ops on Keras's variables and symbolic tensors. A process has one backend."""

import pytest
from support import run_python

CODE = """
import dlbridge, dlbridge_probe as probe, keras, numpy as np

def backward(inputs, y, grad):
    return weigh(grad, inputs[1]), keras.ops.sum(grad * inputs[0], 0)

weigh = dlbridge.op(probe.weigh_into, backward=backward)
twice = dlbridge.op(probe.twice_into, backward=lambda inputs, y, grad: 2 * grad)

class Weigh(keras.Layer):
    def build(self, shape):
        self.weight = self.add_weight(shape[1:], "ones")

    def call(self, x):
        return weigh(x, self.weight)

layer, start = Weigh(), keras.Input([2])
model = keras.Model(start, twice(layer(start)))
model.compile(keras.optimizers.SGD(0.25), "mse", jit_compile=keras.backend.backend() == "jax")
assert model.train_on_batch(np.float32([[1, 2]]), np.float32([[0, 0]])) == 10
assert layer.weight.numpy().tolist() == [0, -3]

cache = keras.Variable([5.0, 5.0], trainable=False)
dlbridge.op(probe.step_in_place, mutates=[0])(cache, keras.ops.ones(2))
assert cache.numpy().tolist() == [4, 4]
"""


def test_on_the_default_backend():
    exec(CODE, {})


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_on_another_backend(backend):
    # Keras imports TensorFlow if it can, which takes longer than all the rest.
    start = "import sys; sys.modules['tensorflow'] = None"
    run_python(start + CODE, timeout=300, env={"KERAS_BACKEND": backend})
