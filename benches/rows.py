"""The rows. Each takes an Impl, asserts that it works, and returns a case."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
import torch
from columns import Column, Impl
from results import Key
from timing import Case, python_loop

# The values of the three long-lived native tensors. Their reads are 4, 14 and 24.
HELD = [[first + i for i in range(4)] for first in (0, 10, 20)]
LARGE = 2**28  # float32 elements in 1 GiB
TYPES = {"numpy": np.ndarray, "torch": torch.Tensor}


def tensor(kind: str, values: Sequence[float]) -> Any:
    make = {"numpy": np.asarray, "torch": torch.tensor, "jax": jnp.asarray}[kind]
    t = make(np.array(values, np.float32))
    return t.block_until_ready() if kind == "jax" else t


def as_array(t: Any, kind: str) -> np.ndarray:
    assert kind == "own" or type(t) is TYPES[kind], type(t)
    a = np.from_dlpack(t) if hasattr(t, "__dlpack__") else np.float32(t.tolist())
    assert a.dtype == np.float32
    return a


def call_case(impl: Impl, *args: object) -> Case:
    names = {f"a{i}": a for i, a in enumerate(args)}
    statement = f"f({', '.join(names)})"
    if impl.post:
        statement = f"post({statement})"
    return python_loop(statement, f=impl.fn, post=impl.post, **names)


def scalar(args: tuple[object, ...], expected: object, impl: Impl) -> Case:
    assert impl.fn(*args) == expected
    return call_case(impl, *args)


def error(impl: Impl) -> Case:
    try:
        impl.fn()
    except ValueError as e:
        assert "boom" in str(e)
    else:
        raise AssertionError("nothing raised")
    return python_loop("try: f()\nexcept ValueError: pass", f=impl.fn)


def tensors_in(kind: str, impl: Impl) -> Case:
    assert impl.fn(*(tensor(kind, [100 * n] * n) for n in (1, 2, 3))) == 606
    return sum_of_reads(impl, [tensor(kind, values) for values in HELD], 42)


def large_tensors_in(kind: str, impl: Impl) -> Case:
    """The pages are never touched, but for the first. The sum stays one of Python's small ints."""
    arrays = [np.zeros(LARGE, np.float32) for _ in range(3)]
    for array in arrays:
        array[0] = 32 - LARGE
    return sum_of_reads(impl, arrays if kind == "numpy" else [*map(torch.from_numpy, arrays)], 96)


def dict_in(impl: Impl) -> Case:
    return sum_of_reads(impl, [{f"layer{n}": tensor("numpy", [n] * 4) for n in range(8)}], 60)


def tensor_written(impl: Impl) -> Case:
    x, out = (tensor("numpy", values) for values in HELD[1:])
    impl.fn(x, out)
    assert out.tolist() == [10, 21, 22, 23]
    return call_case(impl, x, out)


def own_tensors_in(impl: Impl, new_own: Impl) -> Case:
    return sum_of_reads(impl, [new_own.fn() for _ in range(3)], 12)


def sum_of_reads(impl: Impl, args: list[object], expected: int) -> Case:
    before = [sys.getrefcount(a) for a in args]
    assert impl.fn(*args) == expected
    assert [sys.getrefcount(a) for a in args] == before, "leaks its arguments"
    return call_case(impl, *args)


def tensor_out(kind: str, impl: Impl) -> Case:
    post = impl.post or (lambda t: t)
    a, b = (as_array(post(impl.fn(*impl.args)), kind) for _ in range(2))
    assert a.tolist() == b.tolist() == HELD[0] and not np.shares_memory(a, b)
    return call_case(impl, *impl.args)


def recorded_callbacks(impl: Impl, n: int) -> list[tuple[int, tuple[object, ...]]]:
    """The (thread, arguments) of each of n callbacks."""
    calls = []
    impl.fn(impl.wrap(lambda *args: calls.append((threading.get_ident(), args))), n)
    assert len(calls) == n
    return calls


def noop0() -> None:
    pass


def noop1(a: object) -> None:
    pass


def noop3(a: object, b: object, c: object) -> None:
    pass


def cb_nop(impl: Impl) -> Case:
    assert all(args == () for _, args in recorded_callbacks(impl, 5))
    return partial(impl.fn, impl.wrap(noop0))


def cb_ints(on_other_thread: bool, impl: Impl) -> Case:
    for i, (thread, args) in enumerate(recorded_callbacks(impl, 5)):
        assert args == (i, i + 1, i + 2) and (thread != threading.get_ident()) == on_other_thread
    return partial(impl.fn, impl.wrap(noop3))


def cb_tensors(kind: str, impl: Impl) -> Case:
    first, second = ([as_array(t, kind) for t in args] for _, args in recorded_callbacks(impl, 2))
    assert [a.tolist() for a in first] == [a.tolist() for a in second] == HELD
    assert kind == "own" or all(map(np.shares_memory, first, second)), "copied"
    return partial(impl.fn, impl.wrap(noop3))


def cb_fresh(impl: Impl) -> Case:
    a, b = (as_array(t, "numpy") for _, (t,) in recorded_callbacks(impl, 2))
    assert a.tolist() == b.tolist() == HELD[0] and not np.shares_memory(a, b)
    return partial(impl.fn, impl.wrap(noop1))


def cb_returns(kind: str, impl: Impl) -> Case:
    t = tensor(kind, HELD[1])

    def give() -> object:
        return t

    f = impl.wrap(give)
    assert impl.fn(f, 5) == 5 * 14
    return partial(impl.fn, f)


def cb_raise(impl: Impl) -> Case:
    def fail() -> NoReturn:
        raise ValueError("boom")

    f = impl.wrap(fail)
    assert impl.fn(f, 5) == 5 and impl.fn(impl.wrap(noop0), 5) == 0
    return partial(impl.fn, f)


ROWS: dict[str, Callable[..., Case]] = {
    "nop": partial(scalar, (), None),
    "add": partial(scalar, (1, 2), 3),
    "str_arg": partial(scalar, ("hello, tensor world",), 19 + ord("h")),
    "int_list": partial(scalar, (list(range(100)),), 4950),
    "error": error,
    **{f"in_{kind}": partial(tensors_in, kind) for kind in ("numpy", "torch", "jax")},
    "in_own": own_tensors_in,
    **{f"in_{kind}_1gib": partial(large_tensors_in, kind) for kind in TYPES},
    "in_dict": dict_in,
    "out_numpy": tensor_written,
    **{f"new_{kind}": partial(tensor_out, kind) for kind in ("numpy", "torch", "own")},
    "cb_nop": cb_nop,
    "cb_ints": partial(cb_ints, False),
    **{f"cb_{kind}": partial(cb_tensors, kind) for kind in ("numpy", "torch", "own")},
    "cb_fresh": cb_fresh,
    **{f"cb_ret_{kind}": partial(cb_returns, kind) for kind in ("numpy", "torch")},
    "cb_raise": cb_raise,
    "cb_thread": partial(cb_ints, True),
    "cb_thread_kept": partial(cb_ints, True),
}


def cases(columns: dict[str, Column]) -> dict[Key, Case]:
    found = {}
    for column_name, column in columns.items():
        # The same functions serve the large tensors.
        large = {
            name.replace(row, f"{row}_1gib"): impl
            for name, impl in column.items()
            if (row := name.partition("__")[0]) in ("in_numpy", "in_torch")
        }
        for impl_name, impl in (column | large).items():
            row, separator, variant = impl_name.partition("__")
            if row not in ROWS:
                continue
            try:
                # Only the same variant of new_own makes the type that in_own takes.
                makers = [column[f"new_own{separator}{variant}"]] if row == "in_own" else []
                found[row, column_name, variant] = ROWS[row](impl, *makers)
            except Exception as e:
                e.add_note(f"while checking {column_name}: {impl_name}")
                raise
    return found
