"""Ops under `torch.vmap`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._py_func import Spec
from ..arguments import Attributes
from ..definition import Definition, Inputs
from . import direct


def mapped(
    op: Definition,
    call: Callable[[Definition, Inputs, Attributes], Any],
    size: int,
    axes: Inputs,
    inputs: Inputs,
    attributes: Attributes,
) -> Any:
    """The result for `size` examples, along the first axis. `axes` are where inputs have theirs."""
    axes = axes[: len(inputs)]
    for index in op.mutates:
        if axes[index] is None:
            raise ValueError(
                f"{op.__name__}() mutates input {index}, so vmap must map that input too"
            )
    batches = [
        x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(inputs, axes, strict=True)
    ]
    # One example must be right by itself, or the new axis could pass for one of its own.
    specs, single = op.output_specs([Spec(x.dtype, x.shape[1:]) for x in batches], attributes)
    takes = op.batched_inputs(len(inputs))
    if takes and all(it or axis is None for it, axis in zip(takes, axes, strict=True)):
        chosen = [batch if it else x for it, batch, x in zip(takes, batches, inputs, strict=True)]
        result = call(op, chosen, attributes)
        _check_batches(op, direct.outputs_of(result), size, specs)
        return result
    if size == 0:
        return direct.result_of([direct.empty(inputs[0], spec, 0) for spec in specs], single)
    examples = zip(*(x.unbind() for x in batches), strict=True)
    results = [direct.outputs_of(call(op, example, attributes)) for example in examples]
    return direct.result_of([torch.stack(column) for column in zip(*results, strict=True)], single)


def _check_batches(op: Definition, outputs: Inputs, size: int, examples: list[Spec]) -> None:
    for index, (output, example) in enumerate(zip(outputs, examples, strict=True)):
        wanted = size, *(example.shape or ())
        if output.shape != wanted:
            raise ValueError(
                f"{op.__name__}() is batched, so `out` must keep a leading axis: output {index} "
                f"must have the shape {wanted}, got {tuple(output.shape)}"
            )
