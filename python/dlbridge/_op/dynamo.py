"""Ops under `torch.compile`. Dynamo imports this when it first meets one."""

from __future__ import annotations

from typing import Any

import torch

from .definition import alive


def call_in_graph(token: str, /, *inputs: Any, **attributes: Any) -> Any:
    return alive[token](*inputs, **attributes)


# Dynamo cannot read native code or register an operator. So it leaves the call to the next stage,
# which runs it on fake tensors and records the operator.
torch.compiler.allow_in_graph(call_in_graph)  # type: ignore[no-untyped-call]
