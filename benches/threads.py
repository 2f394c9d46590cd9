#!/usr/bin/env python3
"""One thread and two calling at once, on free-threaded CPython, which this sets up.

Exits 1 unless two threads give 1.7 times the throughput of one on every row that has a target.
"""

import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from time import perf_counter_ns

import results
from timing import Case, python_loop

LEAST_SPEEDUP = 1.7
# It shows what the machine and the interpreter allow.
REPORTED_ONLY = {"Python alone"}
# Shared cores are seldom both undisturbed, so each figure is the least of many short samples.
ROUNDS, SAMPLE_NS = 400, 5e6


def rows() -> dict[str, Callable[[], Case]]:
    """Each makes a case. A thread makes its own, so that it shares no Python object of the test."""
    import numpy as np
    import pb_dlbridge as ours

    def arrays() -> dict[str, object]:
        return {name: np.ones(4, np.float32) for name in "abc"}

    return {
        "Python alone": lambda: python_loop("f(1, 2)", f=eval("lambda a, b: None")),
        "add": lambda: python_loop("f(1, 2)", f=ours.add),
        "in_numpy": lambda: python_loop("f(a, b, c)", f=ours.in_numpy, **arrays()),
        "out_numpy": lambda: python_loop("f(a, b)", f=ours.out_numpy, **arrays()),
        "cb_ints": lambda: partial(ours.cb_ints, eval("lambda a, b, c: None")),
    }


def elapsed(make: Callable[[], Case], threads: int, count: int) -> int:
    """The nanoseconds until each of `threads` threads has done `count` operations."""
    barrier, spans = threading.Barrier(threads), []

    def work() -> None:
        case = make()
        case(count // 10)
        barrier.wait()
        start = perf_counter_ns()
        case(count)
        spans.append((start, perf_counter_ns()))

    workers = [threading.Thread(target=work) for _ in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(spans) == threads
    return max(end for _, end in spans) - min(start for start, _ in spans)


def measure() -> int:
    makers = rows()
    assert not sys._is_gil_enabled()
    counts = {
        name: 10 * round(SAMPLE_NS * 1000 / elapsed(make, 1, 10_000))
        for name, make in makers.items()
    }
    least = dict.fromkeys(product(makers, (1, 2)), math.inf)
    for _, (name, threads) in product(range(ROUNDS), least):
        sample = elapsed(makers[name], threads, counts[name]) / counts[name]
        least[name, threads] = min(least[name, threads], sample)

    print("| row | 1 thread, ns | 2 threads, ns | throughput |\n| --- | ---: | ---: | ---: |")
    missed = False
    for name in makers:
        one, two = least[name, 1], least[name, 2]
        print(f"| {name} | {one:.0f} | {two:.0f} | {2 * one / two:.2f}x |")
        missed |= name not in REPORTED_ONLY and 2 * one / two < LEAST_SPEEDUP
    return missed


def set_up_and_measure() -> int:
    here = Path(__file__).parent
    sys.path.insert(0, str(here.parent / "scripts"))
    from matrix import UV, interpreter, run

    out = results.default_out() / "free-threaded"
    python = out / "venv/bin/python"
    if not python.exists():
        run(UV, "venv", "--quiet", "--python", interpreter("3.14t"), out / "venv")
    run(UV, "pip", "install", "--quiet", "--python", python, f"numpy=={version('numpy')}")
    run(here / "build.sh", "dlbridge", PYTHON=python, PEERBENCH_OUT=out)
    env = os.environ | {"PYTHONPATH": str(out)}
    return subprocess.run([python, __file__, "--worker"], env=env).returncode


if __name__ == "__main__":
    sys.exit(measure() if "--worker" in sys.argv else set_up_and_measure())
