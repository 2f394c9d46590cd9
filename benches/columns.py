"""The columns of the table.

A column maps `row` or `row__variant` (rows.py has the rows) to an Impl. The plain name is the
peer's usual way and a variant is a tuned one. A missing row is an empty cell.
To add a column, export functions under those names and add an entry to `load`.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from inspect import isbuiltin
from pathlib import Path
from typing import Any

import numpy as np
import torch

Function = Callable[..., Any]

DLBRIDGE_MODULES = {"dlbridge": "pb_dlbridge", "dlbridge-hold": "pb_dlbridge_hold"}
LIBRARIES = {"library": "pb_library.so", "library-hold": "pb_library_hold.so"}
LOADED = {"loaded": False, "loaded-hold": True}  # tvm.cc through dlbridge: whether the GIL is kept
NOT_PEERS = {"floor", *DLBRIDGE_MODULES, *LIBRARIES, *LOADED}  # left out of "best peer"


@dataclass
class Impl:
    """How one column serves one row."""

    fn: Function
    args: tuple[object, ...] = ()  # extra arguments of a new_* row
    post: Function | None = None  # converts the result in Python; timed
    wrap: Callable[[Function], Function] = lambda f: f  # prepares a callback; not timed


Column = dict[str, Impl]


def extension(*names: str) -> Column:
    """Every function of these extension modules, as it is."""
    impls = {}
    for module in map(importlib.import_module, names):
        if hasattr(module, "setup"):
            module.setup(torch.Tensor)
        impls |= {name: Impl(fn) for name, fn in vars(module).items() if callable(fn)}
    return impls


def library(path: Path) -> Column:
    """The source of dlbridge's extensions as a plain library, loaded as a packaged one is."""
    import dlbridge

    module = dlbridge.load_module(path, builtins=True)
    impls = {name: Impl(fn) for name, fn in vars(module).items() if isbuiltin(fn)}
    impls |= {f"in_{kind}": impls["in_own"] for kind in ("numpy", "torch", "jax")}
    return impls | {"cb_ret_torch": impls["cb_ret_numpy"]}


def tvm_library_rows(impl: Callable[..., Impl], release_gil: bool) -> Column:
    """The rows of tvm.cc that every host calls in the same way."""
    same_name = "nop add str_arg int_list error in_own in_dict out_numpy new_own cb_nop cb_ints"
    same_name += " cb_own cb_raise"
    impls = {name: impl(name) for name in same_name.split()}
    impls |= {f"in_{kind}": impl("in_own") for kind in ("numpy", "torch", "jax")}
    impls |= {
        "error__c_abi": impl("error_c_abi"),
        "error__no_backtrace": impl("error_no_backtrace"),
        "new_numpy": impl("new_own", post=np.from_dlpack),
        "new_torch": impl("new_own", post=torch.from_dlpack),
        "new_torch__torch_arg": impl("new_like", args=(torch.zeros(4),)),
        "cb_ret_numpy": impl("cb_ret"),
        "cb_ret_torch": impl("cb_ret"),
        "cb_raise__expected": impl("cb_raise_expected"),
    }
    if release_gil:  # otherwise the caller would hold the GIL while joining the thread
        impls["cb_thread"] = impl("cb_thread")
    return impls


def tvm(out: Path, release_gil: bool) -> Column:
    import tvm_ffi

    module = tvm_ffi.load_module(str(out / "pb_tvm.so"), keep_module_alive=True)

    def impl(name: str, **options: Any) -> Impl:
        fn = module.get_function(name)  # a new object each time, so release_gil is not shared
        fn.release_gil = release_gil
        return Impl(fn, **{"wrap": tvm_ffi.convert_func, **options})

    def as_numpy(f: Function, convert: Function = np.from_dlpack) -> Function:
        # tensor_cls needs the exchange API, which NumPy lacks.
        return tvm_ffi.convert_func(lambda a, b, c: f(convert(a), convert(b), convert(c)))

    def one_as_numpy(f: Function, convert: Function = np.from_dlpack) -> Function:
        return tvm_ffi.convert_func(lambda a: f(convert(a)))

    return tvm_library_rows(impl, release_gil) | {
        "cb_numpy": impl("cb_own", wrap=as_numpy),
        "cb_fresh": impl("cb_fresh", wrap=one_as_numpy),
        "cb_torch": impl("cb_own", wrap=partial(tvm_ffi.convert_func, tensor_cls=torch.Tensor)),
    }


def loaded(out: Path, hold_gil: bool) -> Column:
    """The library of the tvm columns, called through dlbridge, with the same variants."""
    import dlbridge

    module = dlbridge.load_module(out / "pb_tvm.so", hold_gil=hold_gil)

    def impl(name: str, tensor_cls: type | None = None, **options: Any) -> Impl:
        wrap = partial(dlbridge.convert_func, tensor_cls=tensor_cls)
        return Impl(getattr(module, name), wrap=wrap, **options)

    return tvm_library_rows(impl, release_gil=not hold_gil) | {
        "new_numpy__numpy_arg": impl("new_like", args=(np.zeros(4, np.float32),)),
        "cb_numpy": impl("cb_own", np.ndarray),
        "cb_fresh": impl("cb_fresh", np.ndarray),
        "cb_torch": impl("cb_own", torch.Tensor),
    }


def load(out: Path) -> dict[str, Column]:
    """Every peer's column, and dlbridge's if they are built. `out` must be on sys.path."""
    ours = {
        name: extension(module) for name, module in DLBRIDGE_MODULES.items() if find_spec(module)
    }
    if find_spec("dlbridge"):
        files = {name: out / file for name, file in LIBRARIES.items()}
        ours |= {name: library(file) for name, file in files.items() if file.exists()}
        ours |= {name: loaded(out, hold_gil) for name, hold_gil in LOADED.items()}
    return ours | {
        "floor": extension("pb_floor"),
        "nanobind": extension("pb_nanobind"),
        "pybind11": extension("pb_pybind11", "pb_pybind11_torch"),
        "pyo3": extension("pb_pyo3"),
        "tvm": tvm(out, release_gil=True),
        "tvm-keepgil": tvm(out, release_gil=False),
    }
