"""Ops on DTensors. Each process calls the op, and later its `backward`, on its own examples."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for

from ..arguments import Attributes, type_name
from ..definition import Definition, Inputs, spec_of
from . import direct, mutation

_MODULE = "torch.distributed.tensor"  # slow to import, and missing from some builds


def is_distributed(inputs: Inputs) -> bool:
    """Dynamo reads this."""
    return any(base.__name__ == "DTensor" for x in inputs for base in type(x).__mro__)


class Shards:
    """How one call is split: batch axes stay sharded, and all else is replicated."""

    def __init__(self, op: Definition, inputs: Inputs, attributes: Attributes) -> None:
        self.op, self.api = op, sys.modules[_MODULE]
        self.mesh = next(x for x in inputs if isinstance(x, self.api.DTensor)).device_mesh
        self.replicated = (self.api.Replicate(),) * self.mesh.ndim
        self.inputs = [self._on_mesh(index, x) for index, x in enumerate(inputs)]
        mutation.check_no_leaf(op, inputs)
        specs = [spec_of(x) for x in inputs]
        op.output_specs(specs, attributes)  # so that a mistake fails in every process alike
        self.rank = op.batch_rank(specs, attributes)
        self.takes = op.batched_inputs(len(inputs)) or [False] * len(inputs)
        batches = [x for x, takes in zip(self.inputs, self.takes, strict=True) if takes]
        self.batch_shape = batches[0].shape[: self.rank] if batches else ()
        # A mutated input leads, since it would have to move twice.
        leaders = [self.inputs[index] for index in op.mutates] or batches
        self.placements = tuple(
            next(filter(self._splits_batch, candidates), self.api.Replicate())
            for candidates in zip(self.replicated, *(x.placements for x in leaders), strict=True)
        )

    def _splits_batch(self, placement: Any) -> bool:
        return type(placement) is self.api.Shard and placement.dim < self.rank

    def _on_mesh(self, index: int, x: Any) -> Any:
        subject, cls = f"{self.op.__name__}(): input {index}", self.api.DTensor
        if not isinstance(x, cls):
            # These are the plain tensors that torch's own ops take beside a DTensor.
            is_implied = getattr(cls._op_dispatcher, "_allow_implicit_replication", False)
            if not (x.numel() == 1 or is_implied):
                raise TypeError(f"{subject} must be a DTensor, as another is, got {type_name(x)}")
            return cls.from_local(x, self.mesh, self.replicated, run_check=False)
        if x.device_mesh != self.mesh:
            raise ValueError(f"{subject} must be on the mesh {self.mesh}, got {x.device_mesh}")
        return x

    def local(self) -> list[torch.Tensor]:
        """This process's part of each input."""
        # The gradient of an input that all examples share is the sum of each process's.
        summed = [self.api.Partial() if it.is_shard() else it for it in self.placements]
        return [
            _placed(x, self.placements).to_local()
            if takes
            else _placed(x, self.replicated).to_local(grad_placements=summed)
            for x, takes in zip(self.inputs, self.takes, strict=True)
        ]

    def whole(self, local: Inputs, result: Any) -> Any:
        """The op's result, given that for the `local` inputs."""
        for index in self.op.mutates:
            x = self.inputs[index]
            if tuple(x.placements) == self.placements:
                torch.autograd.graph.increment_version(x)
            else:
                x.copy_(self._joined(local[index]))
        outputs = [self._joined(output) for output in direct.outputs_of(result)]
        return direct.result_of(outputs, isinstance(result, torch.Tensor))

    def _joined(self, part: torch.Tensor) -> Any:
        shape = torch.Size((*self.batch_shape, *part.shape[self.rank :]))  # shards may be uneven
        stride = make_contiguous_strides_for(shape)
        return self.api.DTensor.from_local(
            part, self.mesh, self.placements, run_check=False, shape=shape, stride=stride
        )


def _placed(x: Any, placements: tuple[Any, ...]) -> Any:
    return x if tuple(x.placements) == placements else x.redistribute(placements=placements)
