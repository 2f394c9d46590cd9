"""An op's `backward` as a `tf.custom_gradient`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.saved_model.save_context import in_save_context

from ..._py_func import Spec
from ..arguments import Attributes
from ..definition import Definition, Inputs


def describe(tensor: Any) -> Spec:
    shape = tensor.shape
    return Spec(tensor.dtype.base_dtype.name, None if shape.rank is None else shape.as_list())


class _Outline(NamedTuple):
    """What a gradient needs of a tensor that is not saved."""

    spec: Spec
    dtype: Any
    shape: Any
    """A tensor if a size is unknown until the graph runs."""

    @classmethod
    def of(cls, x: Any) -> _Outline:
        return cls(describe(x), x.dtype, x.shape if x.shape.is_fully_defined() else tf.shape(x))

    def zeros(self) -> Any:
        return tf.zeros(self.shape, self.dtype)


def differentiated(
    op: Definition,
    forward: Callable[..., Any],
    inputs: Inputs,
    single: bool,
    attributes: Attributes,
) -> Any:
    """What `forward` gives for `inputs`, with the op's gradient."""
    of_inputs: list[_Outline] = [_Outline.of(x) for x in inputs]
    of_outputs: list[_Outline] = []
    saved: list[Inputs] = []

    def recorded(*inputs: Any) -> Any:
        outputs = forward(*inputs)
        of_outputs.extend(map(_Outline.of, outputs))
        return outputs if tf.executing_eagerly() else _guarded(op, outputs), backward

    def backward(*grads: Any) -> list[Any]:
        if not saved:  # only a `ForwardAccumulator` asks before the call has returned
            raise op.no_forward_mode()
        if op.backward is None and in_save_context():
            return _refusal_when_run(op, of_inputs)
        dense = [
            y.zeros() if grad is None else tf.convert_to_tensor(grad)
            for y, grad in zip(of_outputs, grads, strict=True)
        ]
        gradients = op.gradients(saved[0], saved[1], dense, single, attributes, describe)
        return [
            None if gradient is None else _fitted(op, gradient, x)
            for x, gradient in zip(of_inputs, gradients, strict=True)
        ]

    # Only the outputs that the caller gets have gradients of their own, for higher orders.
    outputs = tf.custom_gradient(recorded)(*inputs)
    saved.append(inputs if op.saves_inputs else [it.spec for it in of_inputs])
    saved.append(outputs if op.saves_output else [it.spec for it in of_outputs])
    return outputs


def _guarded(op: Definition, outputs: Inputs) -> list[Any]:
    """Where a graph loses the custom gradient, it would otherwise give zeros."""
    message = (
        f"{op.__name__}() cannot be differentiated here, because TensorFlow has dropped its "
        "`backward`, as `tf.vectorized_map` does; use `tf.map_fn`, or pass the whole batch"
    )
    with stop_recording():
        return [tf.raw_ops.PreventGradient(input=y, message=message) for y in outputs]


def _refusal_when_run(op: Definition, inputs: list[_Outline]) -> list[Any]:
    """A SavedModel traces every gradient, though its user may never ask for one."""
    message = f"{op.__name__}() cannot be differentiated, because its dlbridge.op has no `backward`"
    with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
        return [tf.identity(x.zeros()) for x in inputs]


def _fitted(op: Definition, gradient: Any, x: _Outline) -> Any:
    """`gradient` in the dtype of `x`. Sizes that were unknown are compared when the graph runs."""
    checks = []
    if tf.is_tensor(x.shape) or not gradient.shape.is_fully_defined():
        message = f"{op.__name__}(): a gradient must have the shape of its input"
        shapes = tf.shape(gradient), tf.convert_to_tensor(x.shape, tf.int32)
        with_ranks = [tf.concat([tf.shape(shape), shape], 0) for shape in shapes]
        checks.append(tf.debugging.assert_equal(*with_ranks, message=message))
    with tf.control_dependencies(checks):
        return tf.identity(tf.cast(gradient, x.dtype))
