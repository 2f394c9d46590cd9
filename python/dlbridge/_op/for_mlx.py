"""Ops in MLX: a direct call inside a custom function, which gives it its gradient."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from .._py_func import Spec
from . import for_arrays
from .arguments import Attributes
from .definition import Definition, Inputs


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    def forward(*inputs: Any) -> Any:
        # Transformations keep watching inside a custom function, and dlbridge would warn of them.
        return for_arrays.call(op, [mx.stop_gradient(x) for x in inputs], attributes)

    def backward(inputs: Any, grads: Any, outputs: Any) -> tuple[Any, ...]:
        single = isinstance(outputs, mx.array)
        inputs, outputs, grads = map(_unpacked, (inputs, outputs, grads))
        gradients = op.gradients(inputs, outputs, grads, single, attributes, _describe)
        return tuple(
            mx.zeros_like(x) if gradient is None else gradient.astype(x.dtype)
            for x, gradient in zip(inputs, gradients, strict=True)
        )

    def refuse_forward_mode(*_: Any) -> None:
        raise NotImplementedError(
            f"{op.__name__}() has no forward-mode derivative, since a dlbridge.op has only a "
            "`backward`"
        )

    function = mx.custom_function(forward)
    function.vjp(backward)
    function.jvp(refuse_forward_mode)
    return function(*inputs)


def _describe(array: Any) -> Spec:
    return Spec(str(array.dtype).removeprefix("mlx.core."), array.shape)


def _unpacked(arrays: Any) -> tuple[Any, ...]:
    """MLX passes a single array as itself."""
    return (arrays,) if isinstance(arrays, mx.array) else tuple(arrays)
