"""Ops under `torch.compile`. Dynamo imports this when it first meets one."""

from __future__ import annotations

from typing import Any

import torch

from .arguments import Attributes
from .definition import Inputs, alive


def call(token: str, inputs: Inputs, attributes: Attributes) -> Any:
    """All that Dynamo reads of an op, since it can neither read native code nor register one."""
    if all(isinstance(x, torch.Tensor) for x in inputs):
        return call_in_graph(token, *inputs, **attributes)
    return _call_with_other_than_torch_tensors(token, inputs, attributes)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(token: str, /, *inputs: Any, **attributes: Any) -> Any:
    """The next stage runs this on fake tensors, and records the operator."""
    return alive[token](*inputs, **attributes)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_with_other_than_torch_tensors(token: str, inputs: Inputs, attributes: Attributes) -> Any:
    return alive[token](*inputs, **attributes)
