"""Inputs that are not a framework's tensors, but that its own ops take."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from .arguments import Attributes, framework_of

_NUMBERS = bool, int, float, complex
# What each framework takes beside a tensor of its own. torch's ops take no NumPy arrays.
_OPERANDS = {"jax": _NUMBERS, "mlx": _NUMBERS, "tensorflow": (*_NUMBERS, list, tuple)}


def among(inputs: Sequence[object]) -> bool:
    return any(_is_wrapper(x) for x in inputs) or _host(inputs) is not None


def call(op: Any, inputs: Sequence[Any], attributes: Attributes) -> Any:
    """Calls `op` with the tensors that `inputs` stand for."""
    if any(_is_keras(x, "KerasTensor") for x in inputs):
        return _symbolic_call(op, inputs, attributes)
    tensors = [_unwrapped(x) for x in inputs]
    if host := _host(tensors):
        beside = next(x for x in tensors if framework_of(x) == host)
        operand = import_module(f".for_{host}", __package__).operand
        tensors = [operand(x, beside) if _is_operand(x, host) else x for x in tensors]
    results = op(*tensors, **attributes)
    # Where an op returns the new values, a variable of Keras has yet to get its own.
    values = results if isinstance(results, tuple) else (results,)
    for index, value in zip(op.mutates, values, strict=False):
        if _is_keras(inputs[index], "Variable") and framework_of(value) in _OPERANDS:
            inputs[index].assign(value)
    return results


def _host(inputs: Sequence[object]) -> str | None:
    """The framework that has a tensor among `inputs` and would convert another of them."""
    host = next((it for it in map(framework_of, inputs) if it in _OPERANDS), None)
    return host if host and any(_is_operand(x, host) for x in inputs) else None


def _is_operand(value: object, host: str) -> bool:
    # A masked array would lose its mask.
    is_plain_numpy = framework_of(value) == "numpy" and not hasattr(value, "mask")
    return is_plain_numpy or type(value) in _OPERANDS[host]


def _is_keras(value: object, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("keras"), name, ()))


def _is_wrapper(value: object) -> bool:
    return framework_of(value) is None and (
        _is_keras(value, "Variable")
        or _is_keras(value, "KerasTensor")
        or any(getattr(type(value), name, None) for name in ("__jax_array__", "__tf_tensor__"))
    )


def _unwrapped(value: Any) -> Any:
    if not _is_wrapper(value):
        return value
    if _is_keras(value, "Variable"):
        return value.value  # which follows Keras's stateless and autocast scopes
    if getattr(type(value), "__jax_array__", None):
        return import_module("jax.numpy").asarray(value.__jax_array__())
    return import_module("tensorflow").convert_to_tensor(value)


def _symbolic_call(op: Callable[..., Any], inputs: Sequence[Any], attributes: Attributes) -> Any:
    """A node of a functional model. Keras learns the outputs by tracing the op on its backend."""

    class Op(sys.modules["keras"].Operation):  # type: ignore[misc]
        def call(self, *inputs: Any) -> Any:
            return op(*inputs, **attributes)

    return Op()(*inputs)
