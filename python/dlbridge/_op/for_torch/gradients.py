"""What every autograd Function of an op saves, and its backward pass. Dynamo reads this code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._py_func import Spec
from ..arguments import Attributes
from ..definition import Definition, Inputs
from . import autocast

Kinds = Sequence[tuple[torch.dtype, Any]]
"""The dtype and shape of each input."""


def are_wanted(inputs: Inputs) -> bool:
    if torch.is_grad_enabled():
        for x in inputs:
            if x.requires_grad:
                return True
    return False


def remember(
    context: Any, op: Definition, inputs: Inputs, attributes: Attributes, result: Any
) -> None:
    single = not isinstance(result, tuple)
    context.call = op, attributes, single, [(x.dtype, x.shape) for x in inputs]
    saved = inputs if op.saves_inputs else ()
    if op.saves_output:
        saved = (*saved, result) if single else (*saved, *result)
    if saved:
        context.save_for_backward(*saved)


def backward(context: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
    """The `backward` of a Function whose first argument is no tensor."""
    op, attributes, single, kinds = context.call
    inputs = output = None
    if op.saves_inputs or op.saves_output:
        try:
            saved = context.saved_tensors
        except Exception as error:
            op.sign_saved(error)
            raise
        if op.saves_inputs:
            inputs = saved[: len(kinds)]
        if op.saves_output:
            output = saved[-1] if single else saved[-len(grads) :]
    grad = grads[0] if single else tuple(it if exists_for(it.dtype) else None for it in grads)
    if op.options.autocast and autocast.is_on(grads[0]):
        with torch.autocast(grads[0].device.type, enabled=False):
            result = op.call_backward(inputs, output, grad, attributes)
    else:
        result = op.call_backward(inputs, output, grad, attributes)
    return None, *checked(op, result, kinds)


def exists_for(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def checked(op: Definition, result: Any, kinds: Kinds) -> Sequence[Any]:
    """Does for right gradients what `op.checked_gradients` does, in a tenth of the time."""
    found = (result,) if isinstance(result, torch.Tensor) else result
    if not isinstance(found, (tuple, list)) or len(found) != len(kinds):
        return _checked_slowly(op, result, kinds)
    right: list[Any] = []
    for gradient, (dtype, shape) in zip(found, kinds):  # noqa: B905
        if gradient is None or not exists_for(dtype):
            right.append(None)
        elif (
            isinstance(gradient, torch.Tensor)
            and gradient.shape == shape
            and (gradient.dtype == dtype or _is_same_kind(gradient.dtype, dtype))
        ):
            right.append(gradient)
        else:
            return _checked_slowly(op, result, kinds)
    return right


def _is_same_kind(a: torch.dtype, b: torch.dtype) -> bool:
    return bool(a.is_floating_point == b.is_floating_point and a.is_complex == b.is_complex)


def _checked_slowly(op: Definition, result: Any, kinds: Kinds) -> Sequence[Any]:
    if torch.compiler.is_dynamo_compiling():
        # Dynamo then leaves the call to eager mode, which tells more.
        raise ValueError(
            f"{op.__name__}(): `backward` must return a tuple of one gradient or None per input, "
            "each with the shape of that input"
        )
    return op.checked_gradients(result, [Spec(*kind) for kind in kinds], "torch")
