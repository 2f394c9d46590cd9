#!/usr/bin/env python3
"""Checks and times every row of every column; prints Markdown. Run build.sh first."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import results
from results import PRIMITIVE_COLUMN, Run, Sample

PACKAGES = ["numpy", "torch", "jax", "apache-tvm-ffi", "nanobind", "pybind11"]
HIDE_TENSOR_LIBRARIES = "sys.modules.update(torch=None, numpy=None, ml_dtypes=None)"
IMPORTS = [  # (module, untimed statement that runs first)
    *((f"pb_{name}", "") for name in ("floor", "nanobind", "pybind11", "pyo3")),
    ("tvm_ffi", ""),
    ("tvm_ffi", "import torch, numpy"),
    ("tvm_ffi", HIDE_TENSOR_LIBRARIES),
    *((name, "") for name in ("numpy", "torch", "jax")),
]
DETAIL_HEADER = ["quiet median", "range over processes", "median of all", "min"]


def measure_in_this_process(args: argparse.Namespace) -> Run:
    # Imported late: they load torch, JAX and the extensions, which only a worker needs.
    import columns
    import rows
    import timing
    import tricks

    cases = rows.cases(columns.load(args.out)) | tricks.cases()
    cases = {key: case for key, case in cases.items() if re.search(args.only, " ".join(key))}
    samples = timing.measure(cases, args.rounds, args.sample_ms)
    return Run(
        not_peers=list(columns.NOT_PEERS), rows=list(rows.ROWS), samples=list(samples.items())
    )


def print_table(title: str, header: list[str], lines: list[list[str]]) -> None:
    print(f"\n## {title}\n")
    for line in (header, ["---"] * len(header), *lines):
        print("|", " | ".join(line), "|")


def format_ns(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def format_cell(variants: dict[str, float]) -> str:
    """`tuned* (usual)`, or the usual time alone where no variant beats it."""
    if not variants:
        return ""
    best = min(variants, key=variants.__getitem__)
    usual = f" ({format_ns(variants[''])})" if best and "" in variants else ""
    return f"{format_ns(variants[best])}{'*' if best else ''}{usual}"


def format_details(processes: list[list[Sample]]) -> list[str]:
    """One case's figures, in the order of DETAIL_HEADER."""
    per_process = [results.quiet_median([samples]) for samples in processes]
    all_times = [time for samples in processes for time, _ in samples]
    return [
        format_ns(results.quiet_median(processes)),
        f"{format_ns(min(per_process))}-{format_ns(max(per_process))}",
        format_ns(median(all_times)),
        format_ns(min(all_times)),
    ]


def print_summary(runs: list[Run]) -> None:
    cells, best_times = results.cells(runs), results.best_times(runs)
    columns = list(
        dict.fromkeys(name for _, name, _ in results.by_case(runs) if name != PRIMITIVE_COLUMN)
    )
    lines = []
    for row in runs[0]["rows"]:
        if row not in cells:  # left out by --only
            continue
        times = best_times[row]
        peer = results.best_peer(times, runs[0]["not_peers"])
        ratio = f"{times[peer] / times['floor']:.2f}" if peer and "floor" in times else ""
        figures = [format_cell(cells[row].get(column, {})) for column in columns]
        lines.append([row, *figures, peer or "", ratio])
    header = ["row", *columns, "best peer", "÷ floor"]
    print_table("Quiet median, ns per call; tuned* (usual)", header, lines)


def print_details(runs: list[Run]) -> None:
    details = {key: format_details(processes) for key, processes in results.by_case(runs).items()}
    primitives = [[key[0], *details[key]] for key in details if key[1] == PRIMITIVE_COLUMN]
    print_table("Primitives", ["case", *DETAIL_HEADER], primitives)
    variants = [
        [*key, *details[key]] for row in runs[0]["rows"] for key in details if key[0] == row
    ]
    print_table("Every variant", ["row", "column", "variant", *DETAIL_HEADER], variants)


def import_ms(out: Path, module: str, before: str) -> float:
    """How long `import module` takes in a fresh process that has run `before`."""
    code = (
        f"import sys, time\nsys.path.insert(0, {str(out)!r})\n{before}\n"
        f"t = time.perf_counter()\nimport {module}\nprint(time.perf_counter() - t)"
    )
    # A cache of our own, so that a read-only installation is not timed compiling itself.
    env = {**os.environ, "PYTHONPYCACHEPREFIX": str(out / "pycache"), "PYTHONDONTWRITEBYTECODE": ""}
    return 1e3 * float(subprocess.check_output([sys.executable, "-c", code], env=env))


def print_import_times(out: Path, repeats: int) -> None:
    imports = [("pb_dlbridge", ""), *IMPORTS] if (out / "pb_dlbridge.so").exists() else IMPORTS
    for module, before in imports:  # fills the bytecode cache
        import_ms(out, module, before)
    times = defaultdict(list)
    for _ in range(repeats):
        for module, before in imports:
            times[module, before].append(import_ms(out, module, before))
    lines = [[*key, f"{median(ms):.2f}", f"{min(ms):.2f}"] for key, ms in times.items()]
    print_table("Import, ms", ["module", "after", "median", "min"], lines)


def print_sizes(out: Path) -> None:
    tvm = Path(find_spec("tvm_ffi").origin).parent
    files = [*sorted(out.glob("pb_*.so")), *tvm.glob("core*.so"), tvm / "lib/libtvm_ffi.so"]
    lines = [[file.name, f"{file.stat().st_size / 1024:,.0f}"] for file in files]
    print_table("Size", ["file", "KiB"], lines)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=results.default_out(), help="build.sh's output folder")
    add("--only", default="", help="regex over 'row column variant'")
    add("--processes", type=int, default=5, help="fresh processes to pool")
    add("--rounds", type=int, default=60, help="interleaved rounds per process")
    add("--sample-ms", type=float, default=1, help="length of one sample")
    add("--imports", type=int, default=5, help="import timings per module; 0 skips")
    add("--worker", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if args.worker:
        sys.path.insert(0, str(args.out))
        json.dump(measure_in_this_process(args), sys.stdout)
        return

    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    print(f"Python {sys.version.split()[0]}, {versions}")
    worker = [sys.executable, __file__, *sys.argv[1:], "--worker"]
    runs = [json.loads(subprocess.check_output(worker)) for _ in range(args.processes)]
    if runs:
        results.save(args.out, runs)
        print_summary(runs)
        print_details(runs)
    if args.imports:
        print_import_times(args.out, args.imports)
        print_sizes(args.out)


if __name__ == "__main__":
    main()
