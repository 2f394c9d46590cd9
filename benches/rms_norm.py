#!/usr/bin/env python3
"""Times the RMSNorm of `examples/op`, as an op, beside torch's own on one thread.

Both allocate their result. Each figure is the least CPU time of the calling thread over many
interleaved calls, so other work on the machine hardly counts.
"""

import sys
import time
from collections.abc import Callable

import dlbridge
import dlbridge_op
import torch

ROWS, WIDTH, EPS, ROUNDS = 4096, 1024, 1e-6, 60


def cpu_ms(call: Callable[[], object]) -> float:
    start = time.thread_time_ns()
    call()
    return (time.thread_time_ns() - start) / 1e6


def compare(dtype: torch.dtype) -> tuple[float, float]:
    op = dlbridge.op(dlbridge_op.rms_norm, out=lambda x, weight: x)
    x, weight = torch.randn(ROWS, WIDTH, dtype=dtype), torch.randn(WIDTH, dtype=dtype)

    def ours() -> torch.Tensor:
        return op(x, weight, eps=EPS)

    def theirs() -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)

    torch.testing.assert_close(ours(), theirs())
    samples = [(cpu_ms(ours), cpu_ms(theirs)) for _ in range(ROUNDS)]
    return min(it[0] for it in samples), min(it[1] for it in samples)


def main() -> int:
    torch.set_num_threads(1)
    print(f"| {ROWS} rows of {WIDTH} | dlbridge.op, ms | torch, ms | speed-up |")
    print("| --- | ---: | ---: | ---: |")
    missed = False
    for dtype in torch.float32, torch.float64:
        ours, theirs = compare(dtype)
        print(f"| {dtype} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}x |")
        missed |= ours > theirs
    return missed


if __name__ == "__main__":
    sys.exit(main())
