"""The option `autocast`. Dynamo reads this code."""

from __future__ import annotations

import torch

from ..definition import Definition, Inputs

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
"""The dispatch key for each type of device."""


def is_on(x: torch.Tensor) -> bool:
    return x.device.type in KEYS and torch.is_autocast_enabled(x.device.type)


def cast(op: Definition, inputs: Inputs) -> Inputs:
    """The inputs as the op wants them under `torch.autocast`, by the rules of torch's own ops."""
    if op.options.autocast is None or not is_on(inputs[0]):
        return inputs
    dtype = getattr(torch, op.options.autocast)
    return [
        x.to(dtype)
        if x.is_floating_point() and x.dtype != torch.float64 and index not in op.mutates
        else x
        for index, x in enumerate(inputs)
    ]
