#!/usr/bin/env python3
"""What dlbridge adds to an extension's size and build time, and how long importing it takes.

Exits 1 unless the package and an extension each import in under 5 ms.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import results
from run import import_ms, print_table

MOST_IMPORT_MS = 5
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


def measure_build(*options: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder)
        clean = build(target, *options)
        SOURCE.touch()
        again = build(target, *options)
        size = (target / "release/libpb_minimal.so").stat().st_size
    return [f"{size / 1024:,.0f}", f"{clean:.0f}", f"{again:.0f}"]


def main() -> int:
    builds = [
        ["PyO3 alone", *measure_build()],
        ["with dlbridge", *measure_build("--features", "dlbridge")],
    ]
    print_table("Builds", ["extension", "stripped, KiB", "clean build, s", "rebuild, s"], builds)
    times = {
        module: median(import_ms(results.default_out(), module, "") for _ in range(11))
        for module in ("dlbridge", "pb_dlbridge")
    }
    print_table("Import", ["module", "ms"], [[name, f"{ms:.1f}"] for name, ms in times.items()])
    return max(times.values()) >= MOST_IMPORT_MS


if __name__ == "__main__":
    sys.exit(main())
