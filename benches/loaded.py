#!/usr/bin/env python3
"""Compares, in the last run of run.py, one C++ library called through dlbridge and tvm_ffi.

Exits 1 unless, with the GIL released, dlbridge is faster on every row and 2 times on the mean.
"""

import sys
from statistics import geometric_mean

import results

LEAST_MEAN = 2


def compare(times: dict[str, dict[str, float]], ours: str, theirs: str) -> bool:
    rows = {row: cells for row, cells in times.items() if theirs in cells}
    if not rows or not all(ours in cells for cells in rows.values()):
        sys.exit(f"the last run lacks the column {ours} or {theirs}")
    print(f"\n| row | {ours}, ns | {theirs}, ns | speed-up |\n| --- | --- | --- | --- |")
    speedups = []
    for row, cells in rows.items():
        speedups.append(cells[theirs] / cells[ours])
        print(f"| {row} | {cells[ours]:,.0f} | {cells[theirs]:,.0f} | {speedups[-1]:.2f} |")
    print(f"| geometric mean | | | {geometric_mean(speedups):.2f} |")
    return min(speedups) > 1 and geometric_mean(speedups) >= LEAST_MEAN


if __name__ == "__main__":
    best = results.best_times(results.load(results.default_out()))
    is_met = compare(best, "loaded", "tvm")
    compare(best, "loaded-hold", "tvm-keepgil")
    sys.exit(0 if is_met else 1)
