#!/usr/bin/env python3
"""Counts each row's instructions per call, and exits 1 if one is over 3% above the release's."""

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
MODULES = "pb_dlbridge.so", "pb_dlbridge_hold.so"
METHOD = "instructions.py", "counted.py", "rows.py", "columns.py", "timing.py", "ext/callgrind.c"
LIMIT = 1.03
STEADY = {
    "PYTHONHASHSEED": "0",
    # What an allocator does depends on all that came before, which moves a row by 2%. Blocks
    # that come from a large cache of glibc's cost the same each time.
    "PYTHONMALLOC": "malloc",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=4096",
    # Callgrind counts all threads, and idle pools spin.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
    "RUST_BACKTRACE": "0",
}

Counts = dict[str, float]  # by "row module"


def run(*command: object, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=env)
    if done.returncode != 0:
        print(f"instructions.py: {command[0]} failed", file=sys.stderr)
        sys.exit(2)
    return done.stdout.strip()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def build(sources: Path, out: Path) -> Path:
    print(f"building {sources}", file=sys.stderr)
    env = {**os.environ, "PYTHON": sys.executable, "PEERBENCH_OUT": str(out)}
    run(sources / "benches/build.sh", "dlbridge", env=env)
    return out


def released_modules(cache: Path) -> Path:
    """Cargo knows if the compiler or its settings have changed, and otherwise builds nothing."""
    sources = Path(run(ROOT / "scripts/released-sources", cache))
    return build(sources, sources.parent / "peerbench")


def count(modules: Path, only: str) -> Counts:
    print(f"counting {modules}", file=sys.stderr)
    env = os.environ | STEADY
    # Compiling torch and JAX anew would take most of the time.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with TemporaryDirectory() as folder:
        requests = Path(folder, "requests.so")
        run("cc", "-O2", "-shared", "-fPIC", HERE / "ext/callgrind.c", "-o", requests)
        run(
            *("valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no"),
            f"--callgrind-out-file={folder}/profile",
            *(sys.executable, HERE / "counted.py", requests, modules, only),
            env=env,
        )
        return per_call(
            [file.read_text(errors="replace") for file in Path(folder).glob("profile.*")]
        )


def per_call(profiles: list[str]) -> Counts:
    """Of the profiles of one loop the least counts, since a stray thread can only add."""
    totals: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for profile in sorted(profiles, key=lambda text: int(field("part", text))):
        name, _, calls = field("desc: Trigger: Client Request", profile).rpartition(" ")
        totals[name][int(calls)].append(int(field("totals", profile)))
    counts = {}
    for name, loops in totals.items():
        short, long = sorted(loops)
        counts[name] = (min(loops[long]) - min(loops[short])) / (long - short)
    return counts


def field(name: str, profile: str) -> str:
    return re.findall(f"^{name}: (.*)", profile, re.MULTILINE)[0]


def cached_count(modules: Path, cache: Path) -> Counts:
    """The counts of every row, kept for as long as nothing changes that they depend on."""
    files = [*(modules / name for name in MODULES), *(HERE / name for name in METHOD)]
    key = digest(
        [file.read_bytes() for file in files],
        [version(package) for package in ("numpy", "torch", "jax", "jaxlib")],
        (sys.version, platform.libc_ver(), run("valgrind", "--version")),
        os.environ.get("DLBRIDGE_PORTABLE"),
    )
    file = cache / f"instructions-{key}.json"
    if not file.exists():
        counts = count(modules, "")
        cache.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(counts))
    return json.loads(file.read_text())


def report(before: Counts, after: Counts) -> list[str]:
    """Prints the table, and returns the cases that are over the limit or gone."""
    failed = []
    print("| row | module | baseline | now | ratio |\n| --- | --- | ---: | ---: | ---: |")
    for name in sorted(before | after):
        old, new = before.get(name), after.get(name)
        if new is None or (old is not None and new > LIMIT * old):
            failed.append(name)
        cells = ["" if n is None else f"{n:,.1f}" for n in (old, new)]
        ratio = "new" if old is None else "gone" if new is None else f"{new / old:.3f}"
        print("|", " | ".join([*name.split(), *cells, ratio]), "|")
    return failed


def folder_of_modules(text: str) -> Path:
    folder = Path(text).resolve()
    if missing := [name for name in MODULES if not (folder / name).is_file()]:
        raise argparse.ArgumentTypeError(f"{folder} lacks {' and '.join(missing)}")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, built = parser.add_argument, {"type": folder_of_modules, "metavar": "DIR"}
    add("--only", default="", metavar="REGEX", help="searched in 'row module'")
    add("--modules", **built, help="count what build.sh put there, not the working tree")
    add("--baseline", **built, help="compare with what build.sh put there, not the release")
    add("--cache", type=Path, default=TARGET / "released", metavar="DIR", help="for the baseline")
    args = parser.parse_args()
    try:
        wanted = re.compile(args.only).search
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    if not shutil.which("valgrind"):
        parser.error("needs valgrind, with its headers")

    before = cached_count(args.baseline or released_modules(args.cache), args.cache)
    before = {name: n for name, n in before.items() if wanted(name)}
    out = Path(os.environ.get("PEERBENCH_OUT") or TARGET / "peerbench").resolve()
    after = count(args.modules or build(ROOT, out), args.only)
    if not before and not after:
        parser.error(f"no 'row module' matches {args.only!r}")
    if failed := report(before, after):
        sys.exit(f"over {LIMIT} times the baseline, or gone: {', '.join(failed)}")


if __name__ == "__main__":
    main()
