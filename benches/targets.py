#!/usr/bin/env python3
"""Holds the last run of run.py against dlbridge's speed targets. Exits 1 if one is missed."""

import math
import sys
from statistics import geometric_mean, median

import results

# The most that dlbridge may take, as a share of the best tuned peer's time on that row.
LIMITS = {
    "nop": 0.8,
    "add": 0.8,
    "str_arg": 0.9,
    "int_list": 0.85,
    "error": 1.05,
    "in_numpy": 0.75,
    "in_torch": 0.7,
    "in_jax": 0.9,
    "in_own": 1.0,
    "new_numpy": 1.0,
    "new_torch": 1.0,
    "new_own": 0.85,
    "cb_nop": 1.1,
    "cb_ints": 1.05,
    "cb_numpy": 0.5,
    "cb_torch": 0.6,
    "cb_own": 0.7,
    "cb_ret_numpy": 1.1,
    "cb_ret_torch": 1.0,
    "cb_raise": 1.0,
    "cb_thread": 0.03,
}
# Both with the GIL released: the least mean speed-up over tvm-ffi, and the least on any row.
MEAN_OVER_TVM, WORST_OVER_TVM = 5.0, 1.0

# Rows that are left out of the mean. None may be behind tvm-ffi, and some have a limit.
FURTHER_ROWS = {
    "in_dict": 2.0,
    **dict.fromkeys(["in_numpy_1gib", "in_torch_1gib", "out_numpy", "cb_fresh"], math.inf),
}
# The most that 1 GiB may take, as a share of the time for 4 elements.
LARGE_OVER_SMALL = 1.1

Times = dict[str, dict[str, float]]  # {row: {column: ns}}


def meets_targets(times: Times, not_peers: list[str]) -> bool:
    missed, speedups = [], []
    for row, limit in (LIMITS | FURTHER_ROWS).items():
        cells = times.get(row, {})
        # The peers hold the GIL, except on cb_thread, which cannot run that way.
        ours = "dlbridge" if row == "cb_thread" else "dlbridge-hold"
        if not cells.keys() >= {ours, "dlbridge", "tvm"}:
            missed.append(f"{row} (absent)")
            continue
        ratio = cells[ours] / cells[results.best_peer(cells, not_peers)]
        speedup = cells["tvm"] / cells["dlbridge"]
        if row in LIMITS:
            speedups.append(speedup)
        print(f"{row:13} {ratio:5.2f} of the best peer (limit {limit}), {speedup:5.1f}x tvm-ffi")
        small = times.get(row.removesuffix("_1gib"), cells).get(ours, 0)
        if ratio > limit or speedup < WORST_OVER_TVM or cells[ours] > LARGE_OVER_SMALL * small:
            missed.append(row)
    mean, middle = (average(speedups or [math.nan]) for average in (geometric_mean, median))
    print(f"{mean:.2f}x tvm-ffi by geometric mean (least {MEAN_OVER_TVM}), {middle:.2f}x by median")
    print(f"rows missed: {', '.join(missed) or 'none'}")
    return not missed and mean >= MEAN_OVER_TVM


def main() -> int:
    try:
        runs = results.load(results.default_out())
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing; run run.py first, with the same PEERBENCH_OUT")
    return 0 if meets_targets(results.best_times(runs), runs[0]["not_peers"]) else 1


if __name__ == "__main__":
    sys.exit(main())
