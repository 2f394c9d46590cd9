"""Ops in TensorFlow: a direct call eagerly, and a Python function in a graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from .. import _native
from .._py_func import Spec
from .arguments import Attributes
from .definition import Definition, Inputs, is_differentiable, spec_of


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    inputs = [tf.convert_to_tensor(x) for x in inputs]  # reads variables
    for index, x in enumerate(inputs):
        if not (x.dtype.is_numeric or x.dtype.is_bool) or x.dtype.is_quantized:
            raise TypeError(
                f"{op.__name__}(): input {index} must be a tensor of numbers, got {x.dtype.name}"
            )
    specs, single = _output_specs(op, [_describe(x) for x in inputs], attributes)
    dtypes = [_dtype(op, spec) for spec in specs]

    def run(*inputs: Any) -> list[Any]:
        arrays = [np.asarray(x) for x in inputs]
        specs, _ = op.output_specs([spec_of(x) for x in arrays], attributes)
        # Unlike NumPy's, these are aligned so that TensorFlow takes them over without a copy.
        outputs = [_native.op_output(spec.dtype, spec.shape) for spec in specs]
        op.kernel(*arrays, *outputs, len(arrays), **attributes)
        return [_native.op_result(output, inputs[0] if eager else arrays[0]) for output in outputs]

    def forward(*inputs: Any) -> list[Any]:
        with tf.device("CPU:0"):
            if eager:
                # Tapes keep watching inside `custom_gradient`, and dlbridge would warn of them.
                return run(*[tf.stop_gradient(x) for x in inputs])
            outputs = tf.numpy_function(run, inputs, dtypes, stateful=False, name="dlbridge_op")
        return [tf.ensure_shape(y, spec.shape) for y, spec in zip(outputs, specs, strict=True)]

    def backward(*grads: Any) -> list[Any]:
        # `outputs` are those that the caller got. Only they have gradients of their own.
        grads = tuple(
            tf.zeros_like(y) if grad is None else tf.convert_to_tensor(grad)
            for y, grad in zip(outputs, grads, strict=True)
        )
        gradients = op.gradients(inputs, outputs, grads, single, attributes, _describe)
        return [
            None if gradient is None else _fitted(op, gradient, x)
            for x, gradient in zip(inputs, gradients, strict=True)
        ]

    eager = tf.executing_eagerly()
    if any(map(is_differentiable, specs)):
        outputs = tf.custom_gradient(lambda *inputs: (forward(*inputs), backward))(*inputs)
    else:
        outputs = forward(*inputs)
    return outputs[0] if single else tuple(outputs)


def _describe(tensor: Any) -> Spec:
    shape = tensor.shape
    return Spec(tensor.dtype.base_dtype.name, None if shape.rank is None else shape.as_list())


def _output_specs(
    op: Definition, specs: list[Spec], attributes: Attributes
) -> tuple[list[Spec], bool]:
    """What is known of the outputs in advance. In a graph, sizes may be None until it runs."""
    if all(spec.shape is not None and None not in spec.shape for spec in specs):
        return op.output_specs(specs, attributes)
    try:
        return op.output_specs(specs, attributes, unknown_sizes=True)
    except Exception:
        if any(spec.shape is None for spec in specs):
            raise
    # `out` computes with a size. A stand-in still tells the dtypes and ranks.
    stand_ins = [Spec(it.dtype, [2 if n is None else n for n in it.shape or ()]) for it in specs]
    outputs, single = op.output_specs(stand_ins, attributes)
    return [Spec(it.dtype, [None] * len(it.shape or ())) for it in outputs], single


def _dtype(op: Definition, spec: Spec) -> Any:
    try:
        return tf.as_dtype(str(spec.dtype))
    except TypeError:
        raise TypeError(
            f"{op.__name__}(): `out` asks for {spec.dtype}, which TensorFlow lacks"
        ) from None


def _fitted(op: Definition, gradient: Any, x: Any) -> Any:
    """`gradient` in the dtype of `x`. Sizes that were unknown are compared when the graph runs."""
    checks = []
    if not (gradient.shape.is_fully_defined() and x.shape.is_fully_defined()):
        message = f"{op.__name__}(): a gradient must have the shape of its input"
        shapes = [tf.concat([[tf.rank(it)], tf.shape(it)], 0) for it in (gradient, x)]
        checks.append(tf.debugging.assert_equal(*shapes, message=message))
    with tf.control_dependencies(checks):
        return tf.identity(tf.cast(gradient, x.dtype))
