"""Ops in PyTorch: a direct call where nothing watches, and otherwise a `torch.library` operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function

from ..arguments import Attributes
from ..definition import Definition, Inputs
from . import autocast, direct, gradients, mapping, mutation, native, operators, sharding


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    if op.options.autocast:
        inputs = autocast.cast(op, inputs)
    is_plain, is_transformed = direct.is_plain(inputs), _is_transformed()
    if is_plain and not is_transformed:
        if not gradients.are_wanted(inputs):
            return direct.run(op, inputs, attributes)
        if op.mutates:
            return mutation.tracked(op, inputs, lambda: direct.run(op, inputs, attributes))
        return _apply_directly((op, attributes), *inputs)
    direct.check_dense(op, inputs)
    if sharding.is_distributed(inputs):
        shards = sharding.Shards(op, inputs, attributes)
        local = shards.local()
        return shards.whole(local, call(op, local, attributes))
    if op.mutates:
        if is_transformed:
            mutation.refuse_derivatives(op, inputs)
        if any(mutation.is_lazy(x) for at, x in enumerate(inputs) if at in op.mutates):
            return mutation.on_resolved(op, inputs, lambda it: call(op, it, attributes))
    elif is_transformed or gradients.are_wanted(inputs):
        return _Differentiated.apply(_Call(op, attributes), *inputs)
    return _forward(op, inputs, attributes)


def call_overridden(op: Any, inputs: Inputs, attributes: Attributes) -> Any:
    """Hands the call to an input that only stands for a tensor, as a proxy of `torch.fx` does."""
    if op.mutates:
        torch.fx.node.has_side_effect(op)
    stand_ins = [x for x in inputs if not isinstance(x, torch.Tensor)]
    return handle_torch_function(op, stand_ins, *inputs, **attributes)


def _is_transformed() -> bool:
    """Whether forward mode is on, or a `torch.func` transform that takes a Function."""
    innermost = _C._functorch.peek_interpreter_stack()
    if innermost is None:
        return bool(forward_ad._current_level >= 0)
    return bool(innermost.key() != _C._functorch.TransformType.Functionalize)


def _forward(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    return (direct.run if direct.is_plain(inputs) else operators.call)(op, inputs, attributes)


class DlbridgeOp(torch.autograd.Function):  # type: ignore[misc]
    """The autograd of a direct call. Users see its name in `grad_fn`."""

    @staticmethod
    def forward(context: Any, this: tuple[Definition, Attributes], *inputs: torch.Tensor) -> Any:
        op, attributes = this
        result = direct.run(op, inputs, attributes)
        gradients.remember(context, op, inputs, attributes, result)
        return result

    backward = staticmethod(gradients.backward)


# Both ways, torch's own entry only looks for features that this Function does without.
_apply_directly = super(torch.autograd.Function, DlbridgeOp).apply
DlbridgeOp._backward_cls.apply = gradients.backward
native.start(DlbridgeOp)


class _Call:
    """What a call has besides tensors. As no tuple, it is not searched for any."""

    def __init__(self, op: Definition, attributes: Attributes) -> None:
        self.op, self.attributes = op, attributes


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """An operator's own autograd fails under `torch.func`, and drops tangents silently."""

    @staticmethod
    def forward(this: _Call, *inputs: torch.Tensor) -> Any:
        return _forward(this.op, inputs, this.attributes)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        this = inputs[0]
        context.op = this.op
        gradients.remember(context, this.op, inputs[1:], this.attributes, output)

    backward = staticmethod(gradients.backward)

    @staticmethod
    def vmap(info: Any, axes: Inputs, this: _Call, *inputs: torch.Tensor) -> tuple[Any, int]:
        op, attributes = this.op, this.attributes
        return mapping.mapped(op, call, info.batch_size, axes[1:], inputs, attributes), 0

    @staticmethod
    def jvp(context: Any, *tangents: torch.Tensor) -> Any:
        raise context.op.no_forward_mode()
