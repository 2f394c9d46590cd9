#!/usr/bin/env python3
"""Times one Rust kernel, which doubles four floats, as an op of JAX, torch and NumPy.

The machine's noise only adds time, so each figure is the least of many short, interleaved samples.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import dlbridge
import dlbridge_probe
import jax
import jax_tvm_ffi
import numpy as np
import timing
import torch
import tvm_ffi

ROUNDS, SAMPLE_MS = 400, 1
OURS = "dlbridge.op"
WITH_OUT = "dlbridge.op with a Python `out`"
TARGETS = {
    "jax.pure_callback": 50,
    "jax-tvm-ffi": 1,
    "torch.add": 1 / 1.5,
    "torch.library.custom_op": 4,
    "autograd.Function": 1,
    "np.empty and a direct call": 1 / 2,
}
"""The least that each other way may take, as a multiple of our time."""

kernel = dlbridge_probe.twice_into


def jax_loop(step: Callable[[jax.Array], jax.Array]) -> timing.Case:
    loop = jax.jit(lambda count, x: jax.lax.fori_loop(0, count, lambda _, x: step(x), x))
    assert loop(3, jax.numpy.ones(4)).tolist() == [8] * 4
    zeros = jax.numpy.zeros(4)
    return lambda count: loop(count, zeros).block_until_ready()


def jax_cases() -> dict[str, timing.Case]:
    """All three call the same machine code, that of the plain library."""
    kernel = dlbridge.load_module(dlbridge_probe.PLUGIN_PATH).double_into
    jax_tvm_ffi.register_ffi_target(
        "double", tvm_ffi.load_module(dlbridge_probe.PLUGIN_PATH).double_into
    )

    def on_numpy(x: Any) -> np.ndarray:
        kernel(x, out := np.empty(x.shape, x.dtype))
        return out

    return {
        OURS: jax_loop(dlbridge.op(kernel, out=lambda x: x)),
        "jax-tvm-ffi": jax_loop(lambda x: jax.ffi.ffi_call("double", x)(x)),
        "jax.pure_callback": jax_loop(lambda x: jax.pure_callback(on_numpy, x, x)),
    }


def ours(**options: Any) -> Callable[..., Any]:
    return dlbridge.op(kernel, backward=lambda inputs, output, grad: (2 * grad,), **options)


def eager_case(call: str, x: Any, **names: object) -> timing.Case:
    assert eval(call, {"x": x, **names}).tolist() == [2] * 4
    return timing.python_loop(call, x=x, **names)


def torch_cases() -> dict[str, timing.Case]:
    @torch.library.custom_op("bench::double", mutates_args=())
    def custom_op(x: torch.Tensor) -> torch.Tensor:
        kernel(x, out := torch.empty_like(x))
        return out

    x = torch.ones(4)
    return {
        OURS: eager_case("f(x)", x, f=ours()),
        WITH_OUT: eager_case("f(x)", x, f=ours(out=lambda x: x)),
        "torch.add": eager_case("f(x, x)", x, f=torch.add),
        "torch.library.custom_op": eager_case("f(x)", x, f=custom_op),
    }


def gradient_cases(saves: str) -> dict[str, timing.Case]:
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            kernel(x, out := torch.empty_like(x))
            return out

        @staticmethod
        def backward(context: Any, grad: torch.Tensor) -> torch.Tensor:
            return 2 * grad

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            kernel(x, out := torch.empty_like(x))
            context.save_for_backward(x, out)
            return out

        @staticmethod
        def backward(context: Any, grad: torch.Tensor) -> torch.Tensor:
            _x, _out = context.saved_tensors
            return 2 * grad

    def case(f: Callable[..., Any]) -> timing.Case:
        x, ones = torch.ones(4, requires_grad=True), torch.ones(4)
        return eager_case("grad(f(x), x, ones)[0]", x, f=f, ones=ones, grad=torch.autograd.grad)

    by_hand = Double if saves == "none" else Saving
    return {OURS: case(ours(saves=saves)), "autograd.Function": case(by_hand.apply)}


def numpy_cases() -> dict[str, timing.Case]:
    x, direct = np.ones(4, np.float32), "f(x, out := empty(4, dtype)) or out"
    return {
        OURS: eager_case("f(x)", x, f=ours()),
        WITH_OUT: eager_case("f(x)", x, f=ours(out=lambda x: x)),
        "np.empty and a direct call": eager_case(
            direct, x, f=kernel, empty=np.empty, dtype=x.dtype
        ),
    }


def main() -> int:
    jax.config.update(
        "jax_cpu_enable_async_dispatch", False
    )  # waking a thread is no part of a step
    rows = {
        "step of a compiled JAX loop": jax_cases(),
        "eager torch, no gradient": torch_cases(),
        "torch forward and backward, saving nothing": gradient_cases("none"),
        "torch forward and backward, saving both": gradient_cases("both"),
        "NumPy": numpy_cases(),
    }
    cases = {(row, name, ""): case for row in rows for name, case in rows[row].items()}
    samples = timing.measure(cases, ROUNDS, SAMPLE_MS)
    times = {key[:2]: min(time for time, _ in pairs) for key, pairs in samples.items()}
    print(f"| case | way | µs | over {OURS} |\n| --- | --- | ---: | ---: |")
    missed = False
    for (row, name), time in times.items():
        ratio = time / times[row, OURS]
        print(f"| {row} | {name} | {time / 1000:.3f} | {ratio:.2f}x |")
        missed |= ratio < TARGETS.get(name, 0)
    return missed


if __name__ == "__main__":
    sys.exit(main())
