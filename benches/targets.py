#!/usr/bin/env python3
"""Holds the last run of run.py against dlbridge's speed targets. Exits 1 if one is missed."""

import math
import sys
from statistics import geometric_mean

import results

# The most that dlbridge may take, as a share of the best tuned peer's time on that row.
LIMITS = {
    "nop": 1.0,
    "add": 1.0,
    "str_arg": 1.0,
    "int_list": 1.0,
    "error": 1.15,
    "in_numpy": 1.0,
    "in_torch": 1.0,
    "in_jax": 1.05,
    "in_own": 1.0,
    "new_numpy": 1.05,
    "new_torch": 1.1,
    "new_own": 1.0,
    "cb_nop": 1.25,
    "cb_ints": 1.15,
    "cb_numpy": 0.6,
    "cb_torch": 1.15,
    "cb_own": 0.8,
    "cb_ret_numpy": 1.4,
    "cb_ret_torch": 1.8,
    "cb_raise": 1.25,
    "cb_thread": 0.03,
}
# Both with the GIL released: the least mean speed-up over tvm-ffi, and the least on any row.
MEAN_OVER_TVM, WORST_OVER_TVM = 4.0, 0.95

# Rows without a limit beside the best peer, which still must not be behind tvm-ffi.
FURTHER_ROWS = ["in_numpy_1gib", "in_torch_1gib", "in_dict", "out_numpy", "cb_fresh"]
# The most that 1 GiB may take, as a share of the time for 4 elements.
LARGE_OVER_SMALL = 1.1

Times = dict[str, dict[str, float]]  # {row: {column: ns}}


def meets_targets(times: Times, not_peers: list[str]) -> bool:
    missed, speedups = [], []
    for row, limit in (LIMITS | dict.fromkeys(FURTHER_ROWS, math.inf)).items():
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
    mean = geometric_mean(speedups) if speedups else 0
    print(f"{mean:.1f}x tvm-ffi (least {MEAN_OVER_TVM}); missed: {', '.join(missed) or 'none'}")
    return not missed and mean >= MEAN_OVER_TVM


def main() -> int:
    try:
        runs = results.load(results.default_out())
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing; run run.py first, with the same PEERBENCH_OUT")
    return 0 if meets_targets(results.best_times(runs), runs[0]["not_peers"]) else 1


if __name__ == "__main__":
    sys.exit(main())
