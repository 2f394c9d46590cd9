#!/usr/bin/env python3
"""Times one identity py_func call on four floats, beside TensorFlow's and JAX's callbacks.

Every loop is native: Rust for dlbridge, and the framework's compiled graph for the others.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import dlbridge
import jax
import numpy as np
import results
import tensorflow as tf
import timing
import torch

TARGET = 50
Case = Callable[[int], object]


def identity(x: Any) -> Any:
    return x


def tensorflow_case(wrap: Callable[..., Any]) -> Case:
    @tf.function
    def loop(count: tf.Tensor) -> tf.Tensor:
        x = tf.ones(4)
        for _ in tf.range(count):
            x = tf.ensure_shape(wrap(identity, [x], tf.float32), [4])
        return x

    return lambda count: loop(tf.constant(count)).numpy()


def jax_case() -> Case:
    def step(_: int, x: jax.Array) -> jax.Array:
        return jax.pure_callback(identity, x, x)

    loop = jax.jit(lambda count: jax.lax.fori_loop(0, count, step, jax.numpy.ones(4)))
    return lambda count: loop(count).block_until_ready()


def main() -> int:
    sys.path.insert(0, str(results.default_out()))
    import pb_dlbridge

    tf.config.threading.set_inter_op_parallelism_threads(1)  # its faster setting here

    def ours(**options: Any) -> Case:
        operation = dlbridge.py_func(identity, [dlbridge.Spec("float32", (4,))], **options)
        return partial(pb_dlbridge.run_operation, operation)

    peers = {
        "tf.numpy_function": tensorflow_case(tf.numpy_function),
        "tf.py_function": tensorflow_case(tf.py_function),
        "jax.pure_callback": jax_case(),
    }
    cases = peers | {
        "py_func, numpy mode": ours(),
        "py_func, eager on NumPy": ours(mode="eager", tensor_cls=np.ndarray),
        "py_func, eager on torch": ours(mode="eager", tensor_cls=torch.Tensor),
    }
    samples = timing.measure({(name, "", ""): case for name, case in cases.items()}, 24, 100)
    times = {key[0]: results.quiet_median([pairs]) for key, pairs in samples.items()}
    best_peer = min(times[name] for name in peers)
    print("| callback | µs per call | speed over the best peer |\n| --- | --- | --- |")
    for name, time in times.items():
        print(f"| {name} | {time / 1000:.2f} | {best_peer / time:.1f}x |")
    return any(best_peer / times[name] < TARGET for name in cases.keys() - peers.keys())


if __name__ == "__main__":
    sys.exit(main())
