#!/usr/bin/env python3
"""Times one Rust kernel, which doubles four floats, as an op of JAX and of torch.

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
TARGETS = {"jax.pure_callback": 50, "jax-tvm-ffi": 1, "torch.library.custom_op": 1}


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


def torch_cases() -> dict[str, timing.Case]:
    kernel = dlbridge_probe.double_into

    @torch.library.custom_op("bench::double", mutates_args=())
    def custom_op(x: torch.Tensor) -> torch.Tensor:
        kernel(x, out := torch.empty_like(x))
        return out

    def case(f: Callable[..., Any]) -> timing.Case:
        x = torch.ones(4)
        assert f(x).tolist() == [2] * 4
        return timing.python_loop("f(x)", f=f, x=x)

    ours = dlbridge.op(kernel, out=lambda x: x, backward=lambda inputs, output, grad: (2 * grad,))
    return {OURS: case(ours), "torch.library.custom_op": case(custom_op)}


def main() -> int:
    jax.config.update(
        "jax_cpu_enable_async_dispatch", False
    )  # waking a thread is no part of a step
    rows = {"step of a compiled JAX loop": jax_cases(), "eager torch, no gradient": torch_cases()}
    cases = {(row, name, ""): case for row in rows for name, case in rows[row].items()}
    samples = timing.measure(cases, ROUNDS, SAMPLE_MS)
    times = {key[:2]: min(time for time, _ in pairs) for key, pairs in samples.items()}
    print(f"| case | way | µs | over {OURS} |\n| --- | --- | ---: | ---: |")
    missed = False
    for (row, name), time in times.items():
        ratio = time / times[row, OURS]
        print(f"| {row} | {name} | {time / 1000:.3f} | {ratio:.2f}x |")
        missed |= ratio < TARGETS.get(name, 1)
    return missed


if __name__ == "__main__":
    sys.exit(main())
