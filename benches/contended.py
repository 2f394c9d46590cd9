#!/usr/bin/env python3
"""Calls per second on 400 elements, alone and beside one busy Python thread.

Exits 1 unless a function with `hold_gil_below` keeps NumPy's rate beside that thread.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from time import perf_counter

import numpy as np
import results
from run import print_table
from timing import Case, python_loop

ELEMENTS, BATCH = 400, 10
# A sample must span many of Python's switches between threads, which come every 5 ms.
ROUNDS, SAMPLE_SECONDS = 9, 0.2
OURS, PEER = "`hold_gil_below`", "`np.add`"


@contextmanager
def busy_thread() -> Iterator[None]:
    is_running = True

    def spin() -> None:
        while is_running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        is_running = False
        thread.join()


def rate(case: Case) -> float:
    calls, start = 0, perf_counter()
    while (elapsed := perf_counter() - start) < SAMPLE_SECONDS:
        case(BATCH)
        calls += BATCH
    return calls / elapsed


def main() -> int:
    sys.path.insert(0, str(results.default_out()))
    import pb_dlbridge

    x, y = np.ones(ELEMENTS, np.float32), np.zeros(ELEMENTS, np.float32)
    cases = {
        "the GIL released": python_loop("f(x, y)", f=pb_dlbridge.add_to, x=x, y=y),
        OURS: python_loop("f(x, y)", f=pb_dlbridge.add_to_small, x=x, y=y),
        PEER: python_loop("f(x, y, y)", f=np.add, x=x, y=y),
    }
    for case in cases.values():
        y.fill(0)
        case(BATCH)
        assert (y == BATCH).all()

    rates: dict[str, list[float]] = {name: [] for name in cases}
    for company in nullcontext, busy_thread:
        with company():
            rounds = [[rate(case) for case in cases.values()] for _ in range(ROUNDS)]
        for name, samples in zip(cases, zip(*rounds, strict=True), strict=True):
            rates[name].append(median(samples))
    lines = [[name, *(f"{it:,.0f}" for it in pair)] for name, pair in rates.items()]
    print_table("Calls per second", ["way", "alone", "beside a busy thread"], lines)
    return rates[OURS][1] < rates[PEER][1]


if __name__ == "__main__":
    sys.exit(main())
