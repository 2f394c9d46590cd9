#!/usr/bin/env python3
"""Compares, in the last run of run.py, one C++ library called through dlbridge and tvm_ffi.

Exits 1 unless, with the GIL released, dlbridge is faster on every row and 2 times on the mean.
"""

import sys
from statistics import geometric_mean

import results

LEAST_MEAN = 2


def compare(times: dict[str, dict[str, float]], ours: str, theirs: str) -> bool:
    speedups = results.print_ratios(times, theirs, ours)
    return min(speedups) > 1 and geometric_mean(speedups) >= LEAST_MEAN


if __name__ == "__main__":
    best = results.best_times(results.load(results.default_out()))
    is_met = compare(best, "loaded", "tvm")
    compare(best, "loaded-hold", "tvm-keepgil")
    sys.exit(0 if is_met else 1)
