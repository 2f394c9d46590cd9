"""The pickle format, which docs/pickling.md describes.

Stored pickles name `restore`, and the native classes of any release call `reduce`, `deepcopy`,
`record` and `_locate`, so those must stay here. A kind's fields never change within a version.
"""

from __future__ import annotations

import copy
import pickle
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from . import _native, _registry

VERSION = 1

Reduced = tuple[Any, ...]


def record(kind: str, *fields: object) -> Reduced:
    """What `__reduce__` returns for an object that the reader of `kind` makes from `fields`."""
    return restore, (VERSION, kind, *fields)


def restore(version: int, kind: str, *fields: object) -> Any:
    """Makes the object that `record` described."""
    if type(version) is not int or version < 1 or not isinstance(kind, str):
        raise pickle.UnpicklingError("this dlbridge pickle is corrupt: it has no version or kind")
    if version > VERSION or kind not in _READERS:
        raise pickle.UnpicklingError(
            f"dlbridge {_native.__version__} cannot read a pickled {kind!r} of format {version}, "
            "which a newer release wrote; upgrade dlbridge"
        )
    return _READERS[kind](*fields)


def reduce(value: _native.Object, protocol: int) -> Reduced:
    """The `__reduce_ex__` of every native object."""
    match value:
        case _native.Tensor():
            return _reduce_tensor(value, protocol)
        case _native.DataType():
            return record("dtype", value.code, value.bits, value.lanes)
        case _native.Device():
            return record("device", *value.__dlpack_device__())
        case _native.Function():
            return _reduce_function(value)
        case _native.Array():
            return record("array", list(value))
        case _native.Map():
            return record("map", list(value.items()))
        # Their contents follow them, since a Python object in there may lead back to them.
        case _native.List():
            return *record("list"), None, iter(value)
        case _native.Dict():
            return *record("dict"), None, None, iter(value.items())
        case _native.Moved():
            raise TypeError("cannot pickle a dlbridge.Moved, which is meant for one call")
    # An instance comes here only if an extension of the first release has made its Python class.
    if reduced := _native.instance_parts(value) or _reduce_member(value):
        return reduced
    cls = type(value)
    raise TypeError(f"cannot pickle a {cls.__module__}.{cls.__name__}, whose state is native")


def deepcopy(function: _native.Function, memo: dict[int, Any]) -> Any:
    """The `__deepcopy__` of a Function. Native code is not copied, as a Python function is not."""
    parts = _native.function_parts(function)
    return function if parts is None else _native.convert_func(*copy.deepcopy(parts, memo))


def _reduce_tensor(tensor: _native.Tensor, protocol: int) -> Reduced:
    _require_little_endian()
    dense, strides, padded = _native.tensor_parts(tensor)
    data = pickle.PickleBuffer(dense) if protocol >= 5 else bytes(dense)
    return record("tensor", tensor.dtype, tensor.shape, strides, tensor.read_only, padded, data)


def _tensor(*fields: Any) -> _native.Tensor:
    _require_little_endian()
    return _native.tensor_of_parts(*fields)


def _require_little_endian() -> None:
    if sys.byteorder != "little":
        raise NotImplementedError("tensors are pickled only on little-endian machines")


def _reduce_function(function: _native.Function) -> Reduced:
    parts = _native.function_parts(function)
    if parts is None:
        raise TypeError(
            f"cannot pickle {function!r}: native code made it at run time, so another process "
            "could not find it; pickle a function that gets or makes it instead"
        )
    return record("function", *parts)


def _reduce_member(member: object) -> Reduced | None:
    """The record of `member`, if it is a method of a native class."""
    if hasattr(member, "__text_signature__"):
        for cls in _subclasses(_native.Object):
            for name in vars(cls):
                if getattr(cls, name, None) is member:
                    return record("member", *locate(cls), name)
    return None


def _subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def locate(cls: type) -> tuple[ModuleType | None, type | str]:
    """A loaded library and the name of `cls` in it, or else None and the class to import."""
    modules = list(_registry.libraries.values())  # another thread may load one
    # An imported one comes first, since its name holds in another install and a path does not.
    for module in sorted(modules, key=lambda module: module.__spec__ is None):
        if vars(module).get(cls.__name__) is cls:
            return module, cls.__name__
    return None, cls


_locate = locate  # Its name in the first release, by which native classes find it in any.


def _find(module: ModuleType | None, cls: Any) -> Any:
    return cls if module is None else getattr(module, cls)


_READERS: dict[str, Callable[..., Any]] = {
    "array": lambda elements: _native.frozen(list(elements)),
    "device": _native.device_of_parts,
    "dict": lambda: _native.Dict(),
    "dtype": _native.dtype_of_parts,
    "function": _native.convert_func,
    "instance": lambda module, cls, arguments: _find(module, cls)(*arguments),
    "list": lambda: _native.List(),
    "map": lambda entries: _native.frozen(dict(entries)),
    "member": lambda module, cls, name: getattr(_find(module, cls), name),
    "tensor": _tensor,
    "with_builtins": _native.WithBuiltins,
    **_registry.pickle_readers,
}
