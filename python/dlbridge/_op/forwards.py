"""Tells which ops have the same forward pass, so that they can share a compiled graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .definition import Definition

_PLAIN = type(None), bool, int, float, str

# A key holds objects by their ids, so that it keeps none alive. Its op does.
_forwards: weakref.WeakValueDictionary[object, Definition] = weakref.WeakValueDictionary()


def shared_forward(op: Definition, without_backward: Callable[[], Definition]) -> Definition:
    """The one op that is like `op` but has no `backward`. It is made if there is none."""
    key = _key(op)
    shared = _forwards.get(key)
    if shared is None or _key(shared) != key:  # a variable of its `out` may have been rebound
        shared = _forwards[key] = op if op.backward is None else without_backward()
    return shared


def _key(op: Definition) -> object:
    return id(op.fn), op.options, _value_key(op.parts[1])


def _value_key(value: Any, depth: int = 0) -> object:
    """Equal for lambdas that one line of code has made from equal constants."""
    if type(value) in _PLAIN:
        return repr(value)
    if type(value) is tuple:
        return tuple(_value_key(item, depth) for item in value)
    if type(value) is not FunctionType or depth == 3:
        return id(value)
    try:
        captured = tuple(cell.cell_contents for cell in value.__closure__ or ())
    except ValueError:  # a variable that is not bound yet
        return id(value)
    values = captured, value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return value.__code__, id(value.__globals__), _value_key(values, depth + 1)
