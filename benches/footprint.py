#!/usr/bin/env python3
"""What dlbridge adds to an extension's size and build time, and how long importing it takes.

Exits 1 if a limit is passed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import results
from run import import_ms, print_table

MOST_IMPORT_MS = 5
MOST_ADDED_BYTES = 800_000
# Of a clean build, as a multiple of the time that PyO3 alone takes.
MOST_BUILD_TIME = 2.8
SOURCE = Path(__file__).parent / "ext/minimal/lib.rs"


def build(target: Path, *options: str) -> float:
    """Builds the minimal extension, and returns the seconds that it took."""
    env = os.environ | {
        "PYO3_PYTHON": sys.executable,
        "PYO3_BUILD_EXTENSION_MODULE": "1",
        "CARGO_PROFILE_RELEASE_STRIP": "true",
        "CARGO_TARGET_DIR": str(target),
    }
    start = time.perf_counter()
    command = ["cargo", "build", "--quiet", "--release", "-p", "pb_minimal", *options]
    subprocess.run(command, check=True, env=env, cwd=SOURCE.parent)
    return time.perf_counter() - start


class Build(NamedTuple):
    size: int
    clean: float
    again: float

    def cells(self) -> list[str]:
        return [f"{self.size / 1024:,.0f}", f"{self.clean:.0f}", f"{self.again:.0f}"]


def measure_build(*options: str) -> Build:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder)
        clean = build(target, *options)
        SOURCE.touch()
        again = build(target, *options)
        size = (target / "release/libpb_minimal.so").stat().st_size
    return Build(size, clean, again)


def main() -> int:
    alone, ours = measure_build(), measure_build("--features", "dlbridge")
    builds = [["PyO3 alone", *alone.cells()], ["with dlbridge", *ours.cells()]]
    print_table("Builds", ["extension", "stripped, KiB", "clean build, s", "rebuild, s"], builds)
    times = {
        module: median(import_ms(results.default_out(), module, "") for _ in range(11))
        for module in ("dlbridge", "pb_dlbridge")
    }
    print_table("Import", ["module", "ms"], [[name, f"{ms:.1f}"] for name, ms in times.items()])
    return (
        max(times.values()) >= MOST_IMPORT_MS
        or ours.size - alone.size > MOST_ADDED_BYTES
        or ours.clean > MOST_BUILD_TIME * alone.clean
    )


if __name__ == "__main__":
    sys.exit(main())
