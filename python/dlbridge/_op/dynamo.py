"""Ops under `torch.compile`. Dynamo imports this when it first meets one.

Dynamo can neither read native code nor register an operator, so the forward pass goes into its
graph unread, under a token that equal ops share. It does read `backward`, as it reads that of any
autograd Function, and so compiles again when a value changes that `backward` uses.
"""

from __future__ import annotations

from typing import Any

import torch

from .arguments import Attributes
from .definition import Definition, Inputs, alive
from .for_torch import autocast, direct, gradients, sharding


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    if not inputs or not all(isinstance(x, torch.Tensor) for x in inputs):
        return _call_with_other_than_torch_tensors(op, inputs, attributes)
    if op.backward is None:
        return call_in_graph(op.forward_token, *inputs, **attributes)
    if _is_exporting():  # which keeps the operator, and no Function
        return call_in_graph(op.token, *inputs, **attributes)
    inputs = autocast.cast(op, inputs)
    if torch._C._are_functorch_transforms_active():
        return _call_transformed(op, inputs, attributes)
    if not gradients.are_wanted(inputs):
        return call_in_graph(op.forward_token, *inputs, **attributes)
    if sharding.is_distributed(inputs):
        local = _local_in_graph(op.forward_token, *inputs, **attributes)
        result = _Compiled.apply((op, attributes), *_distinct(local))
        return _whole_in_graph(op.forward_token, result, *inputs, **attributes)
    return _Compiled.apply((op, attributes), *_distinct(inputs))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """If it may read this call, the Dynamo of torch 2.9 always finds it true."""
    return bool(torch.compiler.is_exporting())


def _distinct(inputs: Inputs) -> Inputs:
    """Dynamo refuses a Function that gets one tensor twice."""
    return [x.view_as(x) if any(x is y for y in inputs[:at]) else x for at, x in enumerate(inputs)]


class _Compiled(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, this: tuple[Definition, Attributes], *inputs: torch.Tensor) -> Any:
        op, attributes = this
        result = call_in_graph(op.forward_token, *inputs, **attributes)
        gradients.remember(context, op, inputs, attributes, result)
        return result

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        return gradients.backward(context, *_tracked_in_graph(*grads))


def _call_transformed(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    """A Function that Dynamo has read cannot be mapped, so the op differentiates itself here."""
    result = call_in_graph(op.token, *inputs, **attributes)
    if torch.is_grad_enabled():
        # Only so that Dynamo sees what `backward` reads. The next stage drops this unused code.
        grads = [it if gradients.exists_for(it.dtype) else None for it in direct.outputs_of(result)]
        if any(grad is not None for grad in grads):
            op.call_backward(
                tuple(inputs) if op.saves_inputs else None,
                result if op.saves_output else None,
                tuple(grads) if isinstance(result, tuple) else result,
                attributes,
            )
    return result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(token: str, /, *inputs: Any, **attributes: Any) -> Any:
    """The next stage runs this on fake tensors, and records the operator."""
    return alive[token](*inputs, **attributes)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _local_in_graph(token: str, /, *inputs: Any, **attributes: Any) -> Any:
    return sharding.Shards(alive[token], inputs, attributes).local()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _whole_in_graph(token: str, result: Any, /, *inputs: Any, **attributes: Any) -> Any:
    return sharding.Shards(alive[token], inputs, attributes).whole((), result)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _tracked_in_graph(*grads: torch.Tensor) -> Any:
    """Dynamo turns autograd off in a `backward`, and so would lose the second order silently.

    That matters only to a backend which runs the graph as it is. The others refuse that order.
    """
    if direct.is_plain(grads) and torch._C._autograd._get_current_graph_task_keep_graph():
        torch.set_grad_enabled(True)
    return grads


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_with_other_than_torch_tensors(op: Any, inputs: Inputs, attributes: Attributes) -> Any:
    return op(*inputs, **attributes)
