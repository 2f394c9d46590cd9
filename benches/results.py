"""Where a run's samples are kept, and how they are pooled. Imports no tensor library."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import TypedDict

Key = tuple[str, str, str]  # row, column, variant
Sample = tuple[float, int]  # ns per operation, ns that the probe took around it

SAMPLES_FILE = "samples.json"
PRIMITIVE_COLUMN = "trick"  # the column of tricks.py's cases, which belong to no row


class Run(TypedDict):
    """What one process measured. samples.json is a list of these."""

    not_peers: list[str]
    rows: list[str]
    samples: list[tuple[Key, list[Sample]]]


def default_out() -> Path:
    """The folder that build.sh fills."""
    temp = os.environ.get("TMPDIR") or "/tmp"
    return Path(os.environ.get("PEERBENCH_OUT") or f"{temp}/peerbench")


def save(out: Path, runs: list[Run]) -> None:
    (out / SAMPLES_FILE).write_text(json.dumps(runs))


def load(out: Path) -> list[Run]:
    return json.loads((out / SAMPLES_FILE).read_text())


def by_case(runs: list[Run]) -> dict[Key, list[list[Sample]]]:
    """Each case's samples, one list per process."""
    cases = defaultdict(list)
    for run in runs:
        for key, samples in run["samples"]:
            cases[tuple(key)].append(samples)  # JSON made the key a list
    return dict(cases)


def quiet_times(samples: list[Sample]) -> list[float]:
    """The quarter of the samples whose probe ran fastest; their own times play no part."""
    quietest_first = sorted(samples, key=lambda sample: sample[1])
    return [time for time, _ in quietest_first[: max(1, len(samples) // 4)]]


def quiet_median(processes: list[list[Sample]]) -> float:
    return median(time for samples in processes for time in quiet_times(samples))


def cells(runs: list[Run]) -> dict[str, dict[str, dict[str, float]]]:
    """{row: {column: {variant: its quiet median}}}"""
    medians: dict[str, dict[str, dict[str, float]]] = {}
    for (row, column, variant), processes in by_case(runs).items():
        medians.setdefault(row, {}).setdefault(column, {})[variant] = quiet_median(processes)
    return medians


def best_times(runs: list[Run]) -> dict[str, dict[str, float]]:
    """{row: {column: the quiet median of its best variant}}"""
    return {
        row: {column: min(variants.values()) for column, variants in columns.items()}
        for row, columns in cells(runs).items()
    }


def best_peer(times: dict[str, float], not_peers: list[str]) -> str | None:
    """The fastest peer among one row's {column: time}."""
    return min(times.keys() - not_peers, key=times.__getitem__, default=None)


def print_ratios(times: dict[str, dict[str, float]], column: str, base: str) -> list[float]:
    """Prints and returns the time of `column` over that of `base`, for each row that they have."""
    rows = {row: cells for row, cells in times.items() if column in cells}
    if not rows or not all(base in cells for cells in rows.values()):
        sys.exit(f"the last run lacks the column {column} or {base}")
    ratios = [cells[column] / cells[base] for cells in rows.values()]
    print(f"\n| row | {column}, ns | {base}, ns | ratio |\n| --- | ---: | ---: | ---: |")
    for (row, cells), ratio in zip(rows.items(), ratios, strict=True):
        print(f"| {row} | {cells[column]:,.0f} | {cells[base]:,.0f} | {ratio:.2f} |")
    print(f"| geometric mean | | | {geometric_mean(ratios):.2f} |")
    return ratios
