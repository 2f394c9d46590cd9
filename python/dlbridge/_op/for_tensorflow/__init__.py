"""Ops in TensorFlow: a direct call eagerly, and a Python function in a graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ..._py_func import Spec
from .. import immutable
from ..arguments import Attributes
from ..definition import Definition, Inputs, is_differentiable
from . import kernel
from .gradients import describe, differentiated


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    tensors: Inputs = [tf.convert_to_tensor(x) for x in inputs]  # reads variables
    for index, x in enumerate(tensors):
        if not (x.dtype.is_numeric or x.dtype.is_bool) or x.dtype.is_quantized:
            raise TypeError(
                f"{op.__name__}(): input {index} must be a tensor of numbers, got {x.dtype.name}"
            )
    tensors = immutable.autocast(op, tensors, describe, tf.cast)
    given = [describe(x) for x in tensors]
    outputs, single = _output_specs(op, given, attributes)
    specs = immutable.result_specs(op, given, outputs)
    dtypes = [_dtype(op, spec) for spec in specs]

    def forward(*inputs: Any) -> list[Any]:
        with tf.device("CPU:0"):
            if tf.executing_eagerly():
                # Tapes keep watching inside `custom_gradient`, and dlbridge would warn of them.
                return kernel.run(op, [tf.stop_gradient(x) for x in inputs], attributes)
            results = kernel.add_to_graph(op, inputs, attributes, dtypes)
        return [tf.ensure_shape(y, spec.shape) for y, spec in zip(results, specs, strict=True)]

    if any(map(is_differentiable, specs)):
        results = differentiated(op, forward, tensors, single, attributes)
    else:
        results = forward(*tensors)
    for index, value in zip(op.mutates, results, strict=False):
        if hasattr(inputs[index], "assign"):  # a variable, perhaps of Keras
            inputs[index].assign(value)
    return immutable.returned(op, results, single)


def operand(value: Any, beside: Any) -> Any:
    """A NumPy array, a list or a number as TensorFlow's own ops would take it."""
    if not isinstance(value, int | float):
        value = np.asarray(value)
        if value.dtype.kind != "f":  # such as indices
            return tf.convert_to_tensor(value)
        if beside.dtype.is_floating:
            value = value.astype(beside.dtype.as_numpy_dtype, copy=False)
    return tf.convert_to_tensor(value, dtype_hint=None if type(value) is bool else beside.dtype)


def _output_specs(
    op: Definition, specs: list[Spec], attributes: Attributes
) -> tuple[list[Spec], bool]:
    """What is known of the outputs in advance. In a graph, sizes may be None until it runs."""
    if all(spec.shape is not None and None not in spec.shape for spec in specs):
        return op.output_specs(specs, attributes)
    try:
        return op.output_specs(specs, attributes, unknown_sizes=True)
    except Exception:
        if op.shapes or any(spec.shape is None for spec in specs):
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
