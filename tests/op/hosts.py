"""The same few verbs for each framework that differentiates, eagerly and compiled."""

import numpy as np


def floats(values):
    return np.asarray(values, np.float32)


class Torch:
    name = "torch"

    def tensor(self, values):
        import torch

        return torch.tensor(values)

    def compiled(self, f):
        import torch

        torch.compiler.reset()
        return torch.compile(f, fullgraph=True, backend="aot_eager")

    def grad(self, f):
        """The gradient of the sum of `f` for its first argument, which can be differentiated."""
        import torch

        def gradient(x, *rest):
            x = x if x.requires_grad else x.detach().requires_grad_()
            total = f(x, *rest).sum()
            return torch.autograd.grad(total, x, create_graph=True, materialize_grads=True)[0]

        return gradient

    def array(self, tensor):
        return tensor.numpy(force=True)


class Jax:
    name = "jax"

    def tensor(self, values):
        import jax

        return jax.numpy.asarray(values)

    def compiled(self, f):
        import jax

        return jax.jit(f)

    def grad(self, f):
        import jax

        return jax.grad(lambda *arguments: f(*arguments).sum())

    def array(self, tensor):
        return np.asarray(tensor)


class TensorFlow:
    name = "tensorflow"

    def tensor(self, values):
        import tensorflow as tf

        return tf.constant(values)

    def compiled(self, f):
        import tensorflow as tf

        return tf.function(f, autograph=False)

    def grad(self, f):
        import tensorflow as tf

        def gradient(x, *rest):
            with tf.GradientTape() as tape:
                tape.watch(x)
                total = tf.reduce_sum(f(x, *rest))
            return tape.gradient(total, x, unconnected_gradients="zero")

        return gradient

    def array(self, tensor):
        return tensor.numpy()


HOSTS = [Torch(), Jax(), TensorFlow()]
