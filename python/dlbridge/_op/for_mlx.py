"""Ops in MLX: a direct call inside a custom function, which gives it its gradient."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from .._py_func import Spec
from . import for_arrays, immutable
from .arguments import Attributes
from .definition import Definition, Inputs, is_differentiable


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    inputs = immutable.autocast(op, inputs, _describe, lambda x, to: x.astype(getattr(mx, to)))
    given = [_describe(x) for x in inputs]
    outputs, single = op.output_specs(given, attributes)

    def forward(*inputs: Any) -> tuple[Any, ...]:
        # Transformations keep watching inside a custom function, and dlbridge would warn of them.
        # These are new arrays too, so the caller's own are not mutated.
        arrays = [mx.stop_gradient(mx.contiguous(x)) for x in inputs]
        _evaluate(op, arrays)
        outputs, _ = for_arrays.outputs_of(op, arrays, attributes)
        return *(arrays[index] for index in op.mutates), *outputs

    def backward(inputs: Any, grads: Any, outputs: Any) -> tuple[Any, ...]:
        inputs, outputs, grads = map(_unpacked, (inputs, outputs, grads))
        gradients = op.gradients(inputs, outputs, grads, single, attributes, _describe)
        return tuple(
            mx.zeros_like(x) if gradient is None else gradient.astype(x.dtype)
            for x, gradient in zip(inputs, gradients, strict=True)
        )

    def refuse_forward_mode(*_: Any) -> None:
        raise op.no_forward_mode()

    if not any(map(is_differentiable, immutable.result_specs(op, given, outputs))):
        return immutable.returned(op, forward(*inputs), single)
    function = mx.custom_function(forward)
    function.vjp(backward)
    function.jvp(refuse_forward_mode)
    return immutable.returned(op, _unpacked(function(*inputs)), single)


def operand(value: Any, beside: Any) -> Any:
    """A NumPy array or a number as MLX's own ops would take it."""
    if type(value) in (int, float, complex):
        return mx.array(value, (mx.zeros((), beside.dtype) + value).dtype)
    return mx.array(value)


def _evaluate(op: Definition, arrays: Inputs) -> None:
    try:
        mx.eval(arrays)
    except ValueError as error:  # how MLX says that an array only stands for values
        raise NotImplementedError(
            f"{op.__name__}() needs the values of its inputs, so it cannot run under mx.vmap or "
            "mx.compile; call it outside them, on the whole batch"
        ) from error


def _describe(array: Any) -> Spec:
    return Spec(str(array.dtype).removeprefix("mlx.core."), array.shape)


def _unpacked(arrays: Any) -> tuple[Any, ...]:
    """MLX passes a single array as itself."""
    return (arrays,) if isinstance(arrays, mx.array) else tuple(arrays)
