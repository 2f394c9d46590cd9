#!/usr/bin/env python3
"""The CPU time of an await and of a stream's item, beside pyo3-async-runtimes and PyO3's own async.

Exits 1 unless dlbridge is as many times cheaper than pyo3-async-runtimes as each row's target says.
"""

import argparse
import asyncio
import gc
import random
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from statistics import median
from time import process_time_ns
from typing import Any

import numpy as np
import results
import uvloop

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
OURS, PEER, PYO3 = "dlbridge", "pyo3-async-runtimes", "PyO3"
SAMPLE_NS = 30e6


async def await_rust(woken: Any, count: int) -> None:
    for index in range(count):
        assert await woken(index) == index


async def returns(x: int) -> int:
    return x


async def suspends(x: int) -> int:
    await asyncio.sleep(0)
    return x


async def await_python(f: Any, rust: Any, count: int) -> None:
    assert await rust(f, count) == count * (count - 1) // 2


async def stream_from_rust(tensors: Any, count: int) -> None:
    total = 0
    async for tensor in tensors(count):
        total += len(tensor)
    assert total == 4 * count and type(tensor) is np.ndarray


async def stream_to_rust(sum_tensors: Any, count: int) -> None:
    async def tensors() -> AsyncIterator[np.ndarray]:
        for _ in range(count):
            yield ones.copy()

    ones = np.ones(4, np.float32)
    assert await sum_tensors(tensors()) == count


@dataclass(frozen=True)
class Row:
    name: str
    function: str
    run: Callable[[Any, int], Awaitable[None]]
    in_flight: int
    target: float | None


ROWS = [
    Row("Python awaits Rust", "woken", await_rust, 1, 2.5),
    Row("Python awaits Rust", "woken", await_rust, 100, 6),
    Row("Rust awaits Python", "await_python", partial(await_python, returns), 1, 2),
    Row("Rust awaits Python", "await_python", partial(await_python, returns), 100, 2),
    Row("the same, and it suspends", "await_python", partial(await_python, suspends), 1, None),
    Row("a stream to Python", "tensors", stream_from_rust, 1, 5),
    Row("a stream to Rust", "sum_tensors", stream_to_rust, 1, 5),
]


async def sample(row: Row, function: Any, count: int) -> float:
    """The nanoseconds of CPU time, on all threads, that one operation takes."""
    start = process_time_ns()
    await asyncio.gather(*(row.run(function, count) for _ in range(row.in_flight)))
    return (process_time_ns() - start) / (count * row.in_flight)


async def measure(row: Row, columns: dict[str, Any], rounds: int) -> dict[str, float]:
    """Each column's median, of samples that take turns."""
    counts, samples = {}, {name: [] for name in columns}
    for name, function in columns.items():
        estimate = min([await sample(row, function, 500 // row.in_flight) for _ in range(2)])
        counts[name] = max(10, round(SAMPLE_NS / estimate / row.in_flight))
    for _ in range(rounds):
        for name in random.sample(list(columns), len(columns)):
            samples[name].append(await sample(row, columns[name], counts[name]))
    return {name: median(times) for name, times in samples.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for 'row, in flight, loop'")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    sys.path.insert(0, str(results.default_out()))
    ours, peers = import_module("pb_awaits"), import_module("pb_awaits_peers")
    gc.freeze()

    print(f"| row | in flight | loop | {OURS}, µs | {PEER} | {PYO3} | times cheaper | target |")
    print("| --- | ---: | --- | ---: | ---: | ---: | ---: | ---: |")
    missed = False
    for row in ROWS:
        columns = {OURS: getattr(ours, row.function), PEER: getattr(peers, row.function)}
        if own := getattr(peers, f"{row.function}__pyo3", None):
            columns[PYO3] = own
        for loop, new_loop in LOOPS.items():
            if not re.search(options.only, f"{row.name}, {row.in_flight}, {loop}"):
                continue
            times = asyncio.run(measure(row, columns, options.rounds), loop_factory=new_loop)
            ratio = times[PEER] / times[OURS]
            cells = [f"{times[it] / 1000:.1f}" if it in times else "" for it in (OURS, PEER, PYO3)]
            cells = [row.name, str(row.in_flight), loop, *cells, f"{ratio:.1f}", row.target or ""]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            missed |= ratio < (row.target or 0)
    return missed


if __name__ == "__main__":
    sys.exit(main())
