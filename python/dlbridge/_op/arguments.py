"""Tells which framework a call is for, without importing any, and checks its attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

Attributes = dict[str, Any]

# By package and class. Any other class with `__dlpack__` belongs to its own package.
_FRAMEWORKS = {
    ("numpy", "ndarray"): "numpy",
    ("numpy", "generic"): "numpy",
    ("cupy", "ndarray"): "cupy",
    ("torch", "Tensor"): "torch",
    ("jax", "Array"): "jax",
    ("jax", "Tracer"): "jax",
    ("jax", "TypedNdArray"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("tensorflow", "Tensor"): "tensorflow",
    ("tensorflow", "Variable"): "tensorflow",
}
_PLAIN = {bool, float, str, type(None)}
_SYMBOLIC = {"SymBool", "SymFloat", "SymInt"}  # what torch's compilers make of scalars


def framework_of(value: object) -> str | None:
    """The package that `value` is a tensor of, if it is a tensor."""
    return _framework_of_class(type(value))


def _framework_of_class(cls: type) -> str | None:
    for base in cls.__mro__:
        if framework := _FRAMEWORKS.get((_package(base), base.__name__)):
            return framework
    exporters = [base for base in cls.__mro__ if "__dlpack__" in vars(base)]
    return _package(exporters[-1]) if exporters else None


def adapter_for(name: str, inputs: Sequence[object]) -> Callable[..., Any]:
    """The function that calls an op on `inputs`."""
    adapter = _adapter(*map(type, inputs))
    if adapter is not None:
        return adapter
    frameworks = [framework_of(x) for x in inputs]
    for index, (x, framework) in enumerate(zip(inputs, frameworks, strict=True)):
        if framework is None:
            raise TypeError(
                f"{name}(): input {index} must be a tensor, got {type_name(x)}; pass scalars and "
                "strings by keyword"
            )
        if framework != frameworks[0]:
            raise TypeError(
                f"{name}() cannot mix frameworks: input 0 is a tensor of {frameworks[0]}, and "
                f"input {index} of {framework}; convert one of them"
            )
    raise TypeError(f"{name}() needs a tensor, which tells the op its framework")


@lru_cache(maxsize=256)
def _adapter(*classes: type) -> Callable[..., Any] | None:
    frameworks = set(map(_framework_of_class, classes))
    framework = frameworks.pop() if len(frameworks) == 1 else None
    if framework is None:
        return None
    if framework in ("torch", "jax", "tensorflow"):
        module, function = f"for_{framework}", "call"
    else:
        module = "for_arrays"
        function = f"call_{framework}" if framework in ("numpy", "cupy") else "call"
    adapter: Callable[..., Any] = getattr(import_module(f".{module}", __package__), function)
    return adapter


def checked_attributes(name: str, attributes: Attributes) -> Attributes:
    """The attributes as builtin scalars, which every framework can hold in a graph."""
    return {
        key: value if type(value) in _PLAIN else _scalar(f"{name}(): attribute '{key}'", value)
        for key, value in attributes.items()
    }


def _scalar(subject: str, value: Any) -> object:
    if type(value).__name__ in _SYMBOLIC:
        return value
    if _package(type(value)) == "numpy" and type(value).__name__ != "ndarray":
        value = value.item() if hasattr(value, "item") else value
    if type(value) in _PLAIN:
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise OverflowError(f"{subject} must fit a signed 64-bit integer, got {value}")
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)
    hint = "; inputs go by position, and the op allocates its outputs, which cannot alias them"
    if any(base.__name__ == "Tracer" for base in type(value).__mro__):
        hint = "; an attribute is static, so close over it, or name it in jit's static_argnames"
    raise TypeError(
        f"{subject} must be a bool, int, float, str or None, got {type_name(value)}"
        + (hint if framework_of(value) else "")
    )


def type_name(value: object) -> str:
    cls = type(value)
    return cls.__name__ if _package(cls) == "builtins" else f"{_package(cls)}.{cls.__name__}"


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def check_one_device(name: str, devices: Sequence[object]) -> None:
    for index, device in enumerate(devices):
        if device != devices[0]:
            raise ValueError(
                f"{name}() cannot mix devices: input 0 is on {devices[0]}, and input {index} "
                f"on {device}"
            )
