"""A digest of what a Python function does: its code, and the values that the code reads."""

from __future__ import annotations

import hashlib
import re
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .bytecode import steps_of
from .definition import Definition

_PLAIN = type(None), bool, int, float, complex, str, bytes, range, slice, type(...)
_MOST_VALUES, _MOST_DEPTH = 10_000, 16


class Fingerprint(NamedTuple):
    digest: str
    is_complete: bool
    """Whether the function reads no object of which the digest could miss a part."""


def fingerprint(function: object) -> Fingerprint:
    attributes: set[str] = set()
    # A helper that is met late may read more of an object that was met early.
    while True:
        reader = _Reader(attributes)
        text = repr(reader.read(function))
        if reader.met <= attributes:
            return Fingerprint(hashlib.sha256(text.encode()).hexdigest()[:16], reader.is_complete)
        attributes = attributes | reader.met


class _Reader:
    """Turns a value into nested lists of text. Of an object, it reads only `attributes`."""

    def __init__(self, attributes: set[str]) -> None:
        self.attributes = sorted(attributes)
        self.met: set[str] = set()
        self.is_complete = True
        self._path: list[int] = []
        self._values_left = _MOST_VALUES
        self._inside_objects = 0
        self._globals: object = None

    def read(self, value: Any) -> object:
        self._values_left -= 1
        if self._values_left < 0 or len(self._path) > _MOST_DEPTH:
            return self._unknown()
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._path:
            return "again", self._path.index(id(value))
        self._path.append(id(value))
        try:
            return self._parts(value)
        except Exception:  # such as an array that only stands for values
            return self._unknown()
        finally:
            self._path.pop()

    def _unknown(self) -> str:
        self.is_complete = False
        return "unknown"

    def _parts(self, value: Any) -> object:
        match value:
            case FunctionType():
                return self._function(value)
            case MethodType():
                return self.read((value.__func__, value.__self__))
            case BuiltinFunctionType():
                owner = None if isinstance(value.__self__, ModuleType | type) else value.__self__
                return value.__name__, self.read(owner)
            case partial():
                return self.read((value.func, value.args, value.keywords))
            case Definition():
                fn, *rules = value.parts
                identity = value.identity if isinstance(fn, BuiltinFunctionType) else fn
                return self.read((identity, rules, value.options))
            case tuple() | list():
                return [self.read(item) for item in value[:_MOST_VALUES]]
            case set() | frozenset():
                return sorted(repr(self.read(item)) for item in value)
            case dict():
                return self.read(list(value.items()))
            case ModuleType():
                found = [(name, vars(value).get(name)) for name in self.attributes]
                numbers = [it for it in found if isinstance(it[1], int | float | str)]
                return value.__name__, numbers
        if hasattr(value, "tolist") and not isinstance(value, type):
            return self._array(value)
        return self._object(value)

    def _function(self, function: Any) -> object:
        if self._globals is None:
            self._globals = function.__globals__
        elif function.__globals__ is not self._globals and _is_importable(function):
            return function.__qualname__  # a library's, whose next release does the same
        steps = list(steps_of(function.__code__))
        self.met.update(str(name) for step, name in steps if step == "attribute")
        names = sorted({str(name) for step, name in steps if step == "LOAD_GLOBAL"})
        variables = [cell.cell_contents for cell in function.__closure__ or ()]
        values = {name: function.__globals__.get(name) for name in names}
        return steps, self.read((function.__defaults__, function.__kwdefaults__, variables, values))

    def _array(self, array: Any) -> object:
        # An object's arrays are weights, which change, and which a tracer swaps for its own.
        is_real = type(array).__name__ in ("Tensor", "ndarray") or not hasattr(array, "__dict__")
        if self._inside_objects or not is_real or array.nbytes > 8 * _MOST_VALUES:
            return self._unknown()
        return str(array.dtype), repr(array.tolist())

    def _object(self, value: Any) -> object:
        cls = value if isinstance(value, type) else type(value)
        if cls.__module__ == "dlbridge" or cls.__name__.endswith(("dtype", "DType")):
            return repr(value)
        self.is_complete = False
        if not hasattr(value, "__dict__"):
            label = re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
        else:
            label = cls.__name__
        self._inside_objects += 1
        try:
            names = ["__call__", "forward"] if callable(value) else []
            found = [(name, getattr(value, name, None)) for name in names + self.attributes]
            return label, [(name, self.read(it)) for name, it in found if it is not None]
        finally:
            self._inside_objects -= 1


def _is_importable(function: FunctionType) -> bool:
    return "<" not in function.__qualname__
