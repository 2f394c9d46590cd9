"""Trains the model of train.py on halves of its samples, with a Rust RMSNorm and without.

In torch, two processes train it with DDP, under autocast and `torch.compile`. In JAX, a mesh of two
CPU devices does.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import jax
import torch
import torch.distributed as dist
from train import (
    RATE,
    STEPS,
    Norm,
    jax_rms_norm,
    loss_of,
    problem,
    rms_norm,
    show,
    torch_rms_norm,
    train_in_jax,
)

PARTS = 2


class Model(torch.nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.weights, self.norm = torch.nn.ParameterList(map(torch.tensor, problem()[0])), norm

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return loss_of(list(self.weights), x, target, self.norm, torch.nn.functional.gelu)


def train_with_ddp(norm: Norm) -> list[float]:
    x, target = (torch.tensor(it).chunk(PARTS)[dist.get_rank()] for it in problem()[1])
    compiled = torch.compile(Model(norm), fullgraph=True)
    model = torch.nn.parallel.DistributedDataParallel(compiled)
    optimiser = torch.optim.SGD(model.parameters(), lr=RATE)
    losses = torch.zeros(STEPS)
    for step in range(STEPS):
        loss = model(x, target)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses[step] = loss.detach() / PARTS
    dist.all_reduce(losses)
    return losses.tolist()


def work(rank: int, folder: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=PARTS, rank=rank)
    losses = {
        "DDP, Rust": train_with_ddp(rms_norm),
        "DDP, own": train_with_ddp(torch_rms_norm),
    }
    if rank == 0:
        (folder / "losses.json").write_text(json.dumps(losses))
    dist.destroy_process_group()


def curves() -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(work, (Path(name),), PARTS)
        losses = json.loads(Path(name, "losses.json").read_text())
    jax.config.update("jax_num_cpu_devices", PARTS)
    mesh = jax.make_mesh((PARTS,), ("samples",))
    with jax.set_mesh(mesh):
        halves = jax.NamedSharding(mesh, jax.P("samples"))
        losses["mesh, Rust"] = train_in_jax(rms_norm, halves)
        losses["mesh, own"] = train_in_jax(jax_rms_norm, halves)
    return losses


if __name__ == "__main__":
    show(curves())
