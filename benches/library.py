#!/usr/bin/env python3
"""Compares, in the last run of run.py, one Rust source as a plain library and as an extension.

Exits 1 unless, with the GIL released, the library takes at most 1.5 times as long on every row and
1.2 times on the mean.
"""

import sys
from statistics import geometric_mean

import results

MOST_ON_A_ROW, MOST_ON_THE_MEAN = 1.5, 1.2


def compare(times: dict[str, dict[str, float]], library: str, extension: str) -> bool:
    ratios = results.print_ratios(times, library, extension)
    return max(ratios) <= MOST_ON_A_ROW and geometric_mean(ratios) <= MOST_ON_THE_MEAN


if __name__ == "__main__":
    best = results.best_times(results.load(results.default_out()))
    is_met = compare(best, "library", "dlbridge")
    compare(best, "library-hold", "dlbridge-hold")
    sys.exit(0 if is_met else 1)
