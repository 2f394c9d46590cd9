#!/usr/bin/env python3
"""Holds the last run of run.py against dlbridge's speed targets. Exits 1 if one is missed."""

import argparse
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

# For --minimum: the rows that need not beat tvm-ffi, and cb_thread's least speed-up over any peer.
REPORTED_ONLY = {"in_jax"}
THREAD_OVER_PEERS = 30

Times = dict[str, dict[str, float]]  # {row: {column: ns}}


def meets_targets(times: Times, not_peers: list[str]) -> bool:
    missed, speedups = [], []
    for row, limit in LIMITS.items():
        cells = times.get(row, {})
        # The peers hold the GIL, except on cb_thread, which cannot run that way.
        ours = "dlbridge" if row == "cb_thread" else "dlbridge-hold"
        if not cells.keys() >= {ours, "dlbridge", "tvm"}:
            missed.append(f"{row} (absent)")
            continue
        ratio = cells[ours] / cells[results.best_peer(cells, not_peers)]
        speedup = cells["tvm"] / cells["dlbridge"]
        speedups.append(speedup)
        print(f"{row:13} {ratio:5.2f} of the best peer (limit {limit}), {speedup:5.1f}x tvm-ffi")
        if ratio > limit or speedup < WORST_OVER_TVM:
            missed.append(row)
    mean = geometric_mean(speedups) if speedups else 0
    print(f"{mean:.1f}x tvm-ffi (least {MEAN_OVER_TVM}); missed: {', '.join(missed) or 'none'}")
    return not missed and mean >= MEAN_OVER_TVM


def meets_minimum(times: Times, not_peers: list[str]) -> bool:
    missed = []
    for row in LIMITS:
        cells = times.get(row, {})
        if not cells.keys() >= {"dlbridge", "tvm"}:
            if row in REPORTED_ONLY:
                print(f"{row:13} absent (reported only)")
            else:
                missed.append(f"{row} (absent)")
            continue
        speedup = cells["tvm"] / cells["dlbridge"]
        met, note = speedup > 1, ""
        if row in REPORTED_ONLY:
            met, note = True, " (reported only)"
        elif row == "cb_thread":
            over_peers = cells[results.best_peer(cells, not_peers)] / cells["dlbridge"]
            met = over_peers >= THREAD_OVER_PEERS
            note = f", {over_peers:.1f}x the best peer (least {THREAD_OVER_PEERS})"
        print(f"{row:13} {speedup:6.2f}x tvm-ffi{note}")
        if not met:
            missed.append(row)
    print(f"missed: {', '.join(missed) or 'none'}")
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--minimum",
        action="store_true",
        help="check only that dlbridge, with the GIL released, beats tvm-ffi on every row but "
        f"in_jax, and every peer {THREAD_OVER_PEERS} times over on cb_thread",
    )
    args = parser.parse_args()
    try:
        runs = results.load(results.default_out())
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing; run run.py first, with the same PEERBENCH_OUT")
    check = meets_minimum if args.minimum else meets_targets
    return 0 if check(results.best_times(runs), runs[0]["not_peers"]) else 1


if __name__ == "__main__":
    sys.exit(main())
