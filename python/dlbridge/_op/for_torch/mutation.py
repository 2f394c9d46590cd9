"""Keeps autograd right around an op that mutates, which has no derivative."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from ..definition import Definition, Inputs
from . import direct, gradients


def tracked(op: Definition, inputs: Inputs, run: Callable[[], Any]) -> Any:
    """Calls `run` while gradients are wanted. A backward pass through what it wrote will fail."""
    check_no_leaf(op, inputs)
    for index in op.mutates:
        _Written.apply(inputs[index], op, *inputs[:index], *inputs[index + 1 :])
    with torch.no_grad():
        result = run()
    for output in direct.outputs_of(result):
        _Written.apply(output, op, *inputs)
    return result


def is_lazy(x: torch.Tensor) -> bool:
    """Whether `x` is a conjugate or negative view, whose memory does not hold its values."""
    return bool(x.is_conj() or x.is_neg())


def on_resolved(op: Definition, inputs: Inputs, run: Callable[[Inputs], Any]) -> Any:
    """Mutates lazy inputs through copies. torch's own way needs an operator that returns them."""
    resolved = [x.resolve_conj().resolve_neg() for x in inputs]
    result = run(resolved)
    for index in op.mutates:
        if is_lazy(inputs[index]):
            inputs[index].copy_(resolved[index])
    return result


def check_no_leaf(op: Definition, inputs: Inputs) -> None:
    for index, x in enumerate(inputs):
        base = x if x._base is None else x._base
        if index in op.mutates and base.is_leaf and gradients.are_wanted([base]):
            raise RuntimeError(
                f"{op.__name__}() mutates input {index}, which is a leaf that requires a gradient; "
                "call it under torch.no_grad(), as an optimiser does"
            )


def refuse_derivatives(op: Definition, inputs: Inputs) -> None:
    """For forward mode and `torch.func`, under which the failure cannot be put off."""
    if gradients.are_wanted(inputs):
        raise _no_gradient(op)
    refuse_tangents(op, inputs)


def refuse_tangents(op: Definition, inputs: Inputs) -> None:
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in inputs
    ):
        raise op.no_forward_mode()


def _no_gradient(op: Definition) -> Exception:
    return NotImplementedError(
        f"{op.__name__}() cannot be differentiated, because it mutates an input; call it under "
        "torch.no_grad(), or on detached tensors"
    )


class _Written(torch.autograd.Function):  # type: ignore[misc]
    """Marks one tensor, since a Function with more results cannot change a view."""

    @staticmethod
    def forward(context: Any, written: torch.Tensor, op: Definition, *read: torch.Tensor) -> Any:
        context.op = op
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> Any:
        raise _no_gradient(context.op)
