"""Ops on two real processes of torch.distributed, which talk over gloo on the loopback interface.

Usage: in_two_processes.py FOLDER
"""

import copy
import datetime
import multiprocessing
import sys

import dlbridge
import dlbridge_probe as probe
import pytest
import torch
import torch.distributed as dist
from op import ops
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close


def compiled(f):
    return torch.compile(lambda *inputs: f(*inputs), backend="aot_eager", fullgraph=True)


def check_batch_axes_stay_sharded(mesh):
    # Five rows make uneven shards, and one row an empty one.
    for f, rows, axis in (ops.weigh, 5, 0), (ops.weigh, 1, 0), (compiled(ops.weigh), 2, 1):
        whole = torch.rand(rows, 4, 3, requires_grad=True), torch.rand(3, requires_grad=True)
        x = distribute_tensor(whole[0], mesh, [Shard(axis)])
        weights = distribute_tensor(whole[1], mesh, [Replicate()])
        with CommDebugMode() as traffic:
            y = ops.weigh(x, weights)
            torch.autograd.grad(y, x, y)
        assert traffic.get_total_counts() == 0
        y = f(x, weights)
        grads = torch.autograd.grad(y, (x, weights), y)
        assert (y.placements, grads[0].placements) == ((Shard(axis),),) * 2
        expected = whole[0] * whole[1]
        assert_close(y.full_tensor(), expected)
        assert_close(
            [it.full_tensor() for it in grads], [*torch.autograd.grad(expected, whole, expected)]
        )


def check_other_axes_are_gathered(mesh):
    whole = torch.rand(4, 6)
    rows, columns = (distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1))
    partial = DTensor.from_local(whole / 2, mesh, [Partial()])
    batched = dlbridge.op(probe.square_into, ops.same, batched=True)
    for op, x, placement in [
        (batched, rows, Shard(0)),
        (batched, columns, Replicate()),
        (batched, partial, Replicate()),
        (ops.square, rows, Replicate()),
    ]:
        y = op(x)
        assert y.placements == (placement,)
        assert_close(y.full_tensor(), whole**2)
    assert_close(ops.row_sums(columns).full_tensor(), whole.sum(1))
    weights = distribute_tensor(whole[0], mesh, [Shard(0)])
    assert_close(ops.weigh(columns, weights).full_tensor(), whole * whole[0])
    with pytest.raises(TypeError, match=r"weigh_into\(\): input 1 must be a DTensor"):
        ops.weigh(rows, whole[0])


def check_mutation(mesh):
    whole, gradient = torch.rand(5, 2), torch.rand(5, 2)
    batched = dlbridge.op(probe.step_in_place, mutates=[0], batched=True)
    for f in batched, ops.step, compiled(batched):
        for placement in Shard(0), Shard(1):
            x = distribute_tensor(whole.clone(), mesh, [placement])
            version = x._version
            assert f(x, distribute_tensor(gradient, mesh, [Shard(0)])) is None
            assert x.placements == (placement,)
            assert x._version > version
            assert_close(x.full_tensor(), whole - gradient)


class Model(torch.nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.linear, self.weigh = torch.nn.Linear(4, 3), weigh
        self.weights = torch.nn.Parameter(torch.rand(3))

    def forward(self, x):
        return self.weigh(self.linear(x), self.weights).square().mean()


def check_data_parallel_training(mesh):
    step = dlbridge.op(probe.step_in_place, mutates=[0], batched=True)
    for wrap in torch.nn.parallel.DistributedDataParallel, lambda it: fully_shard(it, mesh=mesh):
        reference, x = Model(torch.mul), torch.rand(8, 4)
        model = copy.deepcopy(reference)
        model.weigh = ops.weigh
        model, optimiser = wrap(model), torch.optim.SGD(reference.parameters(), lr=0.1)
        for _ in range(3):
            reference(x).backward()
            optimiser.step()
            optimiser.zero_grad()
            model(x.chunk(2)[dist.get_rank()]).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    step(weight, weight.grad, rate=0.1)
            model.zero_grad()
        for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(got.full_tensor() if isinstance(got, DTensor) else got, expected)


def work(rank, folder):
    limit = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{folder}/store", limit, world_size=2, rank=rank)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    workers = [fork.Process(target=work, args=(rank, sys.argv[1])) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
