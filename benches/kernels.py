#!/usr/bin/env python3
"""Times loops over tensors beside ndarray and NumPy, and exits with 1 if one is over its limit.

Both sides of a cell are first checked to give the same result. They are then called in turns on
the same arrays, and each side's figure is its best time. That is the CPU time of the calling
thread, so other work on the machine counts little, except for the parallel row.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter, thread_time
from types import ModuleType
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
import numpy as np
import results

SIDES = (256, 4096)
LAYOUTS = ("C", "Fortran", "cropped", "mixed")
CONVERSIONS = """
    float64:float32 float32:float64 uint8:float32 int32:float32 int64:float32 int64:float64
    bool:float32 float16:float32 bfloat16:float32 float32:float16 float32:bfloat16 int64:int32
    int32:int64 int64:uint8 float32:uint8 float32:int32 float64:int32 float64:int64
    complex128:complex64
"""
# Two loops that compile to the same instructions still differ by this much.
NOISE = 1.05
MIN_ROUNDS, MIN_SAMPLE_SECONDS = 5, 2e-4

Call = Callable[..., Any]


@dataclass
class Row:
    name: str
    ours: Call
    peer_name: str
    peer: Call
    limit: float | None
    arrays: int = 1
    dtype: str = "float32"
    is_vector: bool = False
    layouts: tuple[str, ...] = LAYOUTS
    clock: Callable[[], float] = thread_time


def rows(native: ModuleType) -> Iterator[Row]:
    def ndarray(name: str, function: str, limit: float, arrays: int, **more: Any) -> Row:
        ours, peer = getattr(native, function), getattr(native, f"{function}_ndarray")
        return Row(name, ours, "ndarray", peer, limit, arrays, **more)

    yield ndarray("`zip`, 1 view", "zip_1", 1.1, 1)
    for count in 2, 3, 6:
        yield ndarray(f"`zip`, {count} views", f"zip_{count}", 1.1, count)
    yield ndarray("`zip`, `map`", "map", 1.1, 2)
    yield ndarray("`zip`, `sum`", "dot", 1.1, 2)
    yield Row(
        "`zip`, `par_map`", native.sine_parallel, "`map`", native.sine, None, clock=perf_counter
    )
    yield ndarray("`x[[i, j]]`", "index_2d", 1.3, 2)
    yield ndarray("`x[i]`", "index_1d", 1.3, 2, is_vector=True, layouts=("C", "mixed"))
    yield ndarray("`iter().map().sum()`", "iter_fold", NOISE, 1)
    yield ndarray("`for` over `iter_mut()`", "iter_for", NOISE, 1)
    yield ndarray("`iter_mut().zip()`", "iter_zip", NOISE, 2)

    def numpy(function: str, peer: Call, **more: Any) -> Row:
        return Row(f"`{function}`", getattr(native, function), "NumPy", peer, 1.5, **more)

    yield numpy("copy", lambda x: x.copy())
    yield numpy("to_vec", lambda x: x.copy())
    yield numpy("fill", lambda x: x.fill(1.5))
    yield numpy("zeros", lambda x: np.zeros(x.shape, np.float32), layouts=("C",))
    yield numpy("full", lambda x: np.full(x.shape, 1.5, np.float32), layouts=("C",))
    yield numpy("concat", concatenate, arrays=2)

    for source, target in (pair.split(":") for pair in CONVERSIONS.split()):
        ours, peer = getattr(native, f"to_{target}"), partial(astype, np.dtype(target))
        yield Row(f"`Converted`, {source} to {target}", ours, "`astype`", peer, 2, dtype=source)


def concatenate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In C order, as ours is. Left to itself, NumPy would follow its inputs."""
    return np.concatenate([a, b], 1, out=np.empty((len(a), 2 * a.shape[1]), a.dtype))


def astype(dtype: np.dtype, x: np.ndarray) -> np.ndarray:
    return x.astype(dtype, order="C")


def make_arrays(row: Row, side: int, layout: str) -> list[np.ndarray]:
    """Small whole numbers, which every dtype holds and every order of summing agrees on."""

    def make(position: int, *shape: int) -> np.ndarray:
        pattern = np.random.default_rng(position).integers(100, size=10007)
        return np.resize(pattern.astype(row.dtype), shape)

    def array(position: int) -> np.ndarray:
        is_odd_one = layout == "mixed" and (position % 2 == 1 or row.arrays == 1)
        if row.is_vector:
            step = 2 if is_odd_one else 1
            return make(position, side * side * step)[::step]
        if layout == "cropped":
            return make(position, side + 8, side + 24)[3:-5, 5:-19]
        if is_odd_one and row.arrays == 1:
            return make(position, side, 2 * side)[::-1, ::2]
        square = make(position, side, side)
        return square.T if layout == "Fortran" or is_odd_one else square

    return [array(position) for position in range(row.arrays)]


def outcome(call: Call, arrays: list[np.ndarray]) -> Any:
    """What `call` returns, or else what it makes of its first array, which is then restored."""
    before = arrays[0].copy("K")
    if (result := call(*arrays)) is None:
        result = arrays[0].copy("K")
        arrays[0][...] = before
    return result


def compare(row: Row, side: int, layout: str, duration: float) -> tuple[float, float]:
    arrays = make_arrays(row, side, layout)
    if not np.array_equal(outcome(row.ours, arrays), outcome(row.peer, arrays)):
        sys.exit(f"{row.name}, {layout}: the result is not that of {row.peer_name}")

    def seconds(call: Call, repeats: int) -> float:
        start = row.clock()
        for _ in range(repeats):
            call(*arrays)
        return (row.clock() - start) / repeats

    repeats = 1 + int(MIN_SAMPLE_SECONDS / seconds(row.ours, 1))
    ours: list[float] = []
    peer: list[float] = []
    end = perf_counter() + duration
    while len(ours) < MIN_ROUNDS or perf_counter() < end:
        ours.append(seconds(row.ours, repeats))
        peer.append(seconds(row.peer, repeats))
    return min(ours), min(peer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="picks rows by name")
    parser.add_argument("--sides", type=int, nargs="+", default=SIDES, help="of the square arrays")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for each cell")
    options = parser.parse_args()
    sys.path.insert(0, str(results.default_out()))
    import pb_kernels

    missed = []
    for side in options.sides:
        print(f"\n{side} by {side}: dlbridge's time over the peer's, and its microseconds\n")
        print(f"| row | peer | limit | {' | '.join(LAYOUTS)} |\n| --- | --- |{' ---: |' * 5}")
        for row in (row for row in rows(pb_kernels) if re.search(options.only, row.name)):
            cells = dict.fromkeys(LAYOUTS, "")
            for layout in row.layouts:
                ours, peer = compare(row, side, layout, options.seconds)
                cells[layout] = f"{ours / peer:.2f} ({ours * 1e6:,.{int(ours < 1e-4)}f})"
                if row.limit and ours > row.limit * peer:
                    missed.append(f"{row.name}, {layout}, {side} by {side}: {ours / peer:.2f}")
            line = [row.name, row.peer_name, str(row.limit or ""), *cells.values()]
            print(f"| {' | '.join(line)} |", flush=True)
    print(
        "\nOver the limit:" if missed else "\nEvery row is within its limit.", *missed, sep="\n- "
    )
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
