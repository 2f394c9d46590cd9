"""Tells which framework a call is for, without importing any, and checks its attributes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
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
    return framework_of_class(type(value))


def framework_of_class(cls: type) -> str | None:
    for base in cls.__mro__:
        if framework := _FRAMEWORKS.get((_package(base), base.__name__)):
            return framework
    exporters = [base for base in cls.__mro__ if "__dlpack__" in vars(base)]
    return _package(exporters[-1]) if exporters else None


def stands_for_torch_tensor(cls: type) -> bool:
    """Whether `cls` is no tensor but torch's own ops take it, as they do a proxy of `torch.fx`."""
    return hasattr(cls, "__torch_function__") and framework_of_class(cls) is None


def checked_attributes(name: str, attributes: Attributes) -> Attributes:
    """The attributes as builtin scalars, which every framework can hold in a graph."""
    return {
        key: value if type(value) in _PLAIN else _scalar(f"{name}(): attribute '{key}'", value)
        for key, value in attributes.items()
    }


def _scalar(subject: str, value: Any) -> object:
    if type(value).__name__ in _SYMBOLIC or stands_for_torch_tensor(type(value)):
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


def add_note(error: BaseException, note: str) -> None:
    """Like the method that Python 3.10 lacks, but it adds no note twice."""
    notes = getattr(error, "__notes__", [])
    if isinstance(notes, list) and note not in notes:
        with suppress(AttributeError):  # a frozen dataclass
            error.__notes__ = [*notes, note]


def check_one_device(name: str, devices: Sequence[object]) -> None:
    for index, device in enumerate(devices):
        if device != devices[0]:
            raise ValueError(
                f"{name}() cannot mix devices: input 0 is on {devices[0]}, and input {index} "
                f"on {device}"
            )
