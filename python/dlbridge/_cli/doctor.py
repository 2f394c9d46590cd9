"""`dlbridge doctor`: what is installed, and how each framework's tensors reach Rust."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .. import _native

_VALUES = [1.0, 2.0, 3.0]
_TIMEOUT = 300
_IMMUTABLE = "jax", "tensorflow", "pyarrow"

# Each framework's module, and how it makes a tensor on the CPU.
_FRAMEWORKS: dict[str, Callable[[Any], object]] = {
    "numpy": lambda np: np.array(_VALUES),
    "torch": lambda torch: torch.tensor(_VALUES),
    "jax": lambda jax: jax.numpy.array(_VALUES),
    "tensorflow": lambda tf: tf.constant(_VALUES),
    "pyarrow": lambda pa: pa.array(_VALUES),
    "mlx.core": lambda mx: mx.array(_VALUES),
    "tvm_ffi": lambda tvm_ffi: tvm_ffi.from_dlpack(
        _native.from_dlpack(import_module("array").array("f", _VALUES))
    ),
}


def report() -> bool:
    """Prints the findings, and says whether every installed framework works."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    _row("dlbridge", _native.__version__, os.path.dirname(_native.__file__))
    _row("python", platform.python_version(), sys.executable + ("" if has_gil else ", no GIL"))
    _row("rustc", *_rustc())
    if "DLBRIDGE_PORTABLE" in os.environ:
        print(f"DLBRIDGE_PORTABLE={os.environ['DLBRIDGE_PORTABLE']}")
    print()
    healthy = True
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for name, (version, finding, works) in zip(
            _FRAMEWORKS, pool.map(_examine, _FRAMEWORKS), strict=True
        ):
            _row(name.partition(".")[0], version, finding)
            healthy &= works
    return healthy


def _row(name: str, version: str, finding: str) -> None:
    print(f"{name:11} {version:14} {finding}".rstrip(), flush=True)


def _rustc() -> tuple[str, str]:
    try:
        return subprocess.check_output(["rustc", "--version"], text=True).split()[1], ""
    except (OSError, subprocess.CalledProcessError):
        return "-", "not found; only building needs it"


def _is_installed(name: str) -> bool:
    try:
        spec = find_spec(name)
    except ModuleNotFoundError:
        return False
    # Without an origin it is only a folder of that name, such as an uninstall leaves behind.
    return spec is not None and spec.origin is not None


def _examine(name: str) -> tuple[str, str, bool]:
    """Tries a framework in a process of its own, which a broken one may well bring down."""
    if not _is_installed(name):
        return "-", "not installed", True
    command = [sys.executable, "-c", f"import {__name__} as doctor; doctor.try_out({name!r})"]
    # The child finds what this process would, and keeps off the GPUs, whose memory JAX would take.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    env["JAX_PLATFORMS"] = "cpu"
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT, env=env
        )
    except subprocess.TimeoutExpired:
        return "?", f"FAILED: no answer in {_TIMEOUT} seconds", False
    lines = done.stdout.splitlines()
    said = dict(line.split("\t", 1) for line in lines if line.startswith(("version\t", "route\t")))
    if done.returncode == 0 and "route" in said:
        return said["version"], said["route"], True
    has_crashed = done.returncode < 0 or not done.stderr.strip()
    reason = f"exit status {done.returncode}" if has_crashed else done.stderr.splitlines()[-1]
    return said.get("version", "?"), f"FAILED: {reason}", False


def try_out(name: str) -> None:
    """Prints a framework's version and, once a tensor has crossed both ways, its route."""
    framework = import_module(name)
    print("version", framework.__version__, sep="\t", flush=True)
    tensor = _FRAMEWORKS[name](framework)
    ours = _native.from_dlpack(tensor)
    if (arrived := memoryview(ours).tolist()) != list(_VALUES):
        raise ValueError(f"{_VALUES} arrived as {arrived}")
    if name in _IMMUTABLE and not ours.read_only:
        raise TypeError("an immutable tensor arrived as writable")
    result = _native.op_result(_native.op_output(ours.dtype, ours.shape), tensor)
    can_make = name != "pyarrow" or hasattr(framework.Array, "from_dlpack")
    if type(result) is not (type(tensor) if can_make else _native.Tensor):
        raise TypeError(f"a result came back as {type(result)}")
    print("route", _native._route_of(tensor), sep="\t")
