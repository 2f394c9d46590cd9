#!/usr/bin/env python3
"""Prints the manual's table of the last run of run.py, and draws docs/performance.svg."""

from pathlib import Path

import matplotlib
import results
from matplotlib.axes import Axes
from matplotlib.figure import Figure

CHART = Path(__file__).parents[1] / "docs/performance.svg"
HEADINGS = {
    "dlbridge": "dlbridge",
    "library": "library",
    "loaded": "loaded",
    "tvm": "tvm-ffi",
    "dlbridge-hold": "`hold_gil`",
    "nanobind": "nanobind",
    "pybind11": "pybind11",
    "pyo3": "PyO3",
    "floor": "C API",
}
AHEAD, BEHIND = "#2a7ab9", "#d9772b"


def print_table(times: dict[str, dict[str, float]]) -> None:
    print("\n| row |", " | ".join(HEADINGS.values()), "|")
    print("| --- |", " | ".join("---:" for _ in HEADINGS), "|")
    for row, cells in times.items():
        figures = (f"{cells[column]:,.0f}" if column in cells else "" for column in HEADINGS)
        print(f"| `{row}` |", " | ".join(figures), "|")


def draw_panel(axes: Axes, title: str, speedups: dict[str, float]) -> None:
    for place, speedup in enumerate(speedups.values()):
        if speedup:
            axes.barh(place, speedup - 1, left=1, color=AHEAD if speedup >= 1 else BEHIND)
            label = f" {speedup:.0f}" if speedup >= 10 else f" {speedup:.2f}"
            axes.text(max(speedup, 1), place, label, va="center", fontsize=8)
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.set(xscale="log", title=title, ylim=(len(speedups) - 0.4, -0.6))
    low, high = 0.9 * min(1, *filter(None, speedups.values())), 1.8 * max(speedups.values())
    axes.set_xlim(low, high)
    ticks = [tick for tick in (0.25, 0.5, 1, 2, 5, 10, 20, 50, 100) if low < tick < high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(times: dict[str, dict[str, float]], not_peers: list[str]) -> None:
    def speedup(cells: dict[str, float], ours: str, theirs: str | None) -> float:
        return cells[theirs] / cells[ours] if ours in cells and theirs in cells else 0

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    released, held = figure.subplots(1, 2, sharey=True)
    draw_panel(
        released,
        "Speed over apache-tvm-ffi, GIL released",
        {row: speedup(cells, "dlbridge", "tvm") for row, cells in times.items()},
    )
    draw_panel(
        held,
        "Speed over the best tuned peer, GIL held",
        {
            row: speedup(cells, "dlbridge-hold", results.best_peer(cells, not_peers))
            for row, cells in times.items()
        },
    )
    figure.savefig(CHART, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    runs = results.load(results.default_out())
    best = results.best_times(runs)
    ours = {row: best[row] for row in runs[0]["rows"] if "dlbridge" in best.get(row, {})}
    print_table(ours)
    draw(ours, runs[0]["not_peers"])
