"""Interleaved timing."""

import gc
import random
import re
from collections.abc import Callable
from itertools import repeat
from time import perf_counter_ns

from results import Key, Sample

Case = Callable[[int], object]  # does that many operations

UNROLL = 10
PROBE_CALLS = 2000
# Starting a thread or a jit call is a fixed cost per sample, so those get longer samples.
SLOW_START_ROWS, SLOW_START_FACTOR = re.compile("thread|jit"), 8


def python_loop(statement: str, **names: object) -> Case:
    """A case for `statement`, compiled afresh so that no call site is shared."""
    body = "".join(f"        {line}\n" for line in statement.splitlines()) * UNROLL
    source = (
        f"def case(n, {', '.join(f'{name}={name}' for name in names)}):\n"
        f"    for _ in repeat(None, n // {UNROLL}):\n{body}"
    )
    scope = {"repeat": repeat, **names}
    exec(source, scope)
    return scope["case"]


def _elapsed(case: Case, n: int) -> int:
    start = perf_counter_ns()
    case(n)
    return perf_counter_ns() - start


def _calibrate(case: Case, target_ns: float) -> int:
    """How many operations take about `target_ns`, as a multiple of UNROLL."""
    n = UNROLL
    while (elapsed := min(_elapsed(case, n) for _ in range(3))) < target_ns / 2:
        n *= 2
    return max(1, round(n * target_ns / elapsed / UNROLL)) * UNROLL


def measure(cases: dict[Key, Case], rounds: int, sample_ms: float) -> dict[Key, list[Sample]]:
    """One sample of each case per round.

    A shared machine flips between a fast and a much slower state. So a fixed probe is timed
    just before and after each sample, and the slower of the two is kept beside it.
    """
    probe = python_loop("f(1, 2, 3)", f=lambda a, b, c: None)
    gc.collect()
    gc.freeze()  # the collector stays on, but skips torch's and JAX's import-time objects
    counts = {}
    for key, case in cases.items():
        factor = SLOW_START_FACTOR if SLOW_START_ROWS.search(key[0]) else 1
        counts[key] = _calibrate(case, sample_ms * 1e6 * factor)
    samples: dict[Key, list[Sample]] = {key: [] for key in cases}
    order = list(cases)
    for _ in range(rounds):
        random.shuffle(order)
        for key in order:
            cases[key](UNROLL)  # warms the caches
            probe(PROBE_CALLS // 10)
            before = _elapsed(probe, PROBE_CALLS)
            time = _elapsed(cases[key], counts[key]) / counts[key]
            samples[key].append((time, max(before, _elapsed(probe, PROBE_CALLS))))
    gc.unfreeze()
    return samples
