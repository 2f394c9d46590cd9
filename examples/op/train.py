"""Trains one small model in torch and in JAX, with a Rust RMSNorm and with the framework's own."""

import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import dlbridge
import dlbridge_op as kernels
import jax
import numpy as np
import torch

# The outputs' shapes and dtypes, and the batch axes, follow from the Rust signatures.
rms_norm_backward = dlbridge.op(kernels.rms_norm_backward)
rms_norm = dlbridge.op(
    kernels.rms_norm,
    backward=lambda inputs, _, dy, **attributes: rms_norm_backward(*inputs, dy, **attributes),
    saves="inputs",
    autocast="float32",
)

STEPS, RATE, EPS = 200, 0.02, 1e-5
Norm = Callable[..., Any]


def torch_rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)


def jax_rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    return (
        jax.nn.standardize(x, mean=0.0, variance=(x * x).mean(-1, keepdims=True), epsilon=eps)
        * weight
    )


def problem() -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The first parameters, and samples of a function to learn."""
    random = np.random.default_rng(0)
    x = random.normal(size=(256, 8))
    target = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    parameters = random.normal(size=(8, 32)) / 3, np.ones(32), random.normal(size=(32, 1)) / 6
    return [np.float32(it) for it in parameters], [np.float32(x), np.float32(target)]


def loss_of(parameters: list[Any], x: Any, target: Any, norm: Norm, gelu: Norm) -> Any:
    first, weight, last = parameters
    return ((gelu(norm(x @ first, weight, eps=EPS)) @ last - target) ** 2).mean()


def train_in_torch(norm: Norm) -> list[float]:
    start, samples = problem()
    parameters = [torch.tensor(it, requires_grad=True) for it in start]
    x, target = map(torch.tensor, samples)
    losses = []
    for _ in range(STEPS):
        loss = loss_of(parameters, x, target, norm, torch.nn.functional.gelu)
        grads = torch.autograd.grad(loss, parameters)
        parameters = [
            (it - RATE * g).detach().requires_grad_()
            for it, g in zip(parameters, grads, strict=True)
        ]
        losses.append(loss.item())
    return losses


def train_in_jax(norm: Norm, sharding: jax.sharding.Sharding | None = None) -> list[float]:
    """All steps are one compiled loop, in which no Python runs. `sharding` splits the samples."""
    start, samples = problem()
    samples = jax.device_put(samples, sharding)

    def gelu(x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, approximate=False)

    def step(parameters: list[jax.Array], _: None) -> tuple[list[jax.Array], jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(parameters, *samples, norm, gelu)
        return jax.tree.map(lambda it, grad: it - RATE * grad, parameters, grads), loss

    return jax.lax.scan(step, start, length=STEPS)[1].tolist()


def curves() -> dict[str, list[float]]:
    return {
        "torch, Rust": train_in_torch(rms_norm),
        "torch, own": train_in_torch(torch_rms_norm),
        "JAX, Rust": train_in_jax(rms_norm),
        "JAX, own": train_in_jax(jax_rms_norm),
    }


def show(losses: dict[str, list[float]]) -> None:
    print("step" + "".join(f"{name:>14}" for name in losses))
    for step in [*range(0, STEPS, 25), STEPS - 1]:
        print(f"{step:4}" + "".join(f"{curve[step]:14.6f}" for curve in losses.values()))


if __name__ == "__main__":
    show(curves())
