"""A Rust ODE solver integrates Python functions, beside SciPy's solver of the same method."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from dlbridge_ode import solve
from scipy.integrate import solve_ivp

TOLERANCES = {"rtol": 1e-8, "atol": 1e-10}
REPEATS = 9

Slope = Callable[[float, Any], Any]


@dataclass
class Problem:
    title: str
    slope: Callable[[Any], Slope]  # from the array library, NumPy or torch
    y0: np.ndarray
    t_end: float
    exact: np.ndarray


def lorenz() -> Problem:
    def slope(xp: Any) -> Slope:
        array = np.array if xp is np else partial(xp.tensor, dtype=xp.float64)

        def f(t: float, state: Any) -> Any:
            x, y, z = state.tolist()
            return array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

        return f

    y0, t_end = np.ones(3), 10.0
    # There is no closed form, so a method of higher order at a far tighter tolerance stands in.
    exact = solve_ivp(slope(np), (0, t_end), y0, "DOP853", rtol=1e-13, atol=1e-13).y[:, -1]
    return Problem("Lorenz system, 3 equations", slope, y0, t_end, exact)


def logistic(size: int = 10_000) -> Problem:
    rates = np.linspace(0.5, 2, size)

    def slope(xp: Any) -> Slope:
        r = xp.asarray(rates)
        return lambda t, y: r * y * (1 - y)

    y0, t_end = np.full(size, 0.01), 5.0
    exact = 1 / (1 + (1 / y0 - 1) * np.exp(-rates * t_end))
    return Problem(f"Logistic growth, {size:,} equations", slope, y0, t_end, exact)


def compare(problem: Problem, libraries: list[Any]) -> None:
    def with_scipy(f: Slope) -> np.ndarray:
        return solve_ivp(f, (0, problem.t_end), problem.y0, "RK45", **TOLERANCES).y[:, -1]

    runs: dict[str, Callable[[], Any]] = {"SciPy RK45": partial(with_scipy, problem.slope(np))}
    for xp in libraries:
        arguments = problem.slope(xp), xp.asarray(problem.y0), problem.t_end
        runs[f"Rust, f on {xp.__name__}"] = partial(solve, *arguments, **TOLERANCES)

    best = dict.fromkeys(runs, float("inf"))
    for _ in range(REPEATS):  # interleaved, so that a busy moment hits all alike
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)

    print(f"\n{problem.title}, to t = {problem.t_end:g}")
    print(f"  {'solver':18} {'max error':>9} {'time':>10} {'speed':>7}  result")
    for name, run in runs.items():
        y = run()
        error = np.abs(np.asarray(y) - problem.exact).max()
        speed = best["SciPy RK45"] / best[name]
        kind = f"{type(y).__module__}.{type(y).__name__}"
        print(f"  {name:18} {error:9.1e} {1e3 * best[name]:7.2f} ms {speed:6.1f}x  {kind}")


def main() -> None:
    libraries = [np]
    if find_spec("torch"):
        import torch

        torch.set_num_threads(1)  # as NumPy has for these operations
        libraries.append(torch)
    print(f"Dormand-Prince 5(4) at rtol={TOLERANCES['rtol']:g}, atol={TOLERANCES['atol']:g}")
    for problem in lorenz(), logistic():
        compare(problem, libraries)


if __name__ == "__main__":
    main()
