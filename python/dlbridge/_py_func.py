"""Python functions as operations of a native engine."""

from __future__ import annotations

import sys

from . import _native
from ._registry import pickle_readers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, Literal, SupportsIndex

_TEXT_TYPES: dict[str, type] = {"str": str, "string": str, "bytes": bytes}


class Spec:
    """The dtype and shape of a tensor. For text, the dtype is `str` or `bytes`.

    A size of None stands for any size. Without a shape, a tensor has any shape and text is one
    string.
    """

    __slots__ = ("_dtype", "_shape")
    __module__ = "dlbridge"

    def __init__(self, dtype: object, shape: Iterable[SupportsIndex | None] | None = None) -> None:
        self._dtype = _as_dtype(dtype)
        self._shape = None if shape is None else _as_shape(shape)

    @property
    def dtype(self) -> _native.DataType | type:
        """The element type, or `str` or `bytes`."""
        return self._dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The size of each axis."""
        return self._shape

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return (self.dtype, self.shape) == (other.dtype, other.shape)

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __reduce__(self) -> tuple[Any, ...]:
        from ._pickle import record

        dtype = self.dtype.__name__ if isinstance(self.dtype, type) else self.dtype
        return record("spec", dtype, self.shape)

    def __repr__(self) -> str:
        dtype = self.dtype.__name__ if isinstance(self.dtype, type) else repr(str(self.dtype))
        return f"dlbridge.Spec({dtype}, {self.shape})"


def _as_dtype(dtype: object) -> _native.DataType | type:
    if isinstance(dtype, str) and dtype in _TEXT_TYPES:
        return _TEXT_TYPES[dtype]
    # NumPy's dtype has a class for its elements, such as `numpy.str_`.
    element = dtype if isinstance(dtype, type) else getattr(dtype, "type", None)
    if isinstance(element, type) and issubclass(element, (str, bytes)):
        return str if issubclass(element, str) else bytes
    if type(dtype).__module__.startswith("tensorflow.") and dtype == "string":
        return bytes
    if isinstance(dtype, (tuple, list)):
        raise TypeError(f"Spec(dtype, shape) takes the dtype first, got {dtype!r}")
    return _native.DataType(dtype)


def _as_shape(shape: Iterable[SupportsIndex | None]) -> tuple[int | None, ...]:
    try:
        sizes = iter(shape)
    except TypeError:
        got = type(shape).__name__
        raise TypeError(f"a shape must be a sequence of sizes, such as (3,), got {got}") from None
    return tuple(map(_as_size, sizes))


def _as_size(size: SupportsIndex | None) -> int | None:
    if size is None:
        return None
    # The symbolic sizes of torch and JAX, which an op's `out` sees. `__index__` would fix them.
    if type(size).__name__ in ("SymInt", "_DimExpr"):
        return size  # type: ignore[return-value]
    if not hasattr(size, "__index__"):
        raise TypeError(f"a size must be an int or None, got {type(size).__name__}")
    if size.__index__() < 0:
        raise ValueError(f"a size cannot be {size}; write None for any size")
    return size.__index__()


def py_func(
    f: Callable[..., Any],
    out: Spec | Iterable[Spec] = (),
    mode: Literal["numpy", "eager"] = "numpy",
    *,
    tensor_cls: type | None = None,
    asynchronous: bool = True,
) -> _native.Function:
    """Makes `f` an operation whose results are checked against `out`.

    The Function returns None for no output, the value for one, and a tuple for more. Its
    `token` lets an engine call it by name, for as long as something keeps the Function.

    In numpy mode, tensors arrive as read-only NumPy arrays. In eager mode they arrive as
    `tensor_cls` or as the caller's kind, and each call has an executor of its own for `submit`,
    which is `asynchronous` unless asked otherwise and is waited for before the call returns.

    `f` may be an `async def`. A caller that does not await then waits for its coroutine.
    """
    if not callable(f):
        raise TypeError(f"py_func(): argument 'f' must be callable, got {type(f).__name__}")
    if mode not in ("numpy", "eager"):
        raise ValueError(f"py_func(): argument 'mode' must be 'numpy' or 'eager', got {mode!r}")
    if mode == "numpy":
        if tensor_cls is not None:
            raise ValueError("py_func(): tensor_cls is for eager mode")
        tensor_cls = __import__("numpy").ndarray
    is_several = hasattr(type(out), "__iter__") and not isinstance(out, str)
    specs: Any = out if is_several else [out]
    outputs = [_declare(spec) for spec in specs]
    operation = _native.PyFunc(f, outputs, tensor_cls, mode == "eager", asynchronous)
    if "asyncio" in sys.modules:
        from ._coroutines import remember_home

        remember_home(operation)
    return _native.convert_func(operation)


def _declare(spec: object) -> object:
    if not isinstance(spec, Spec):
        raise TypeError(f"py_func(): argument 'out' must be a Spec or several, got {spec!r}")
    return spec.dtype.__name__ if isinstance(spec.dtype, type) else spec.dtype, spec.shape


def _restore(
    f: Callable[..., Any], outputs: list[Any], cls: type | None, eager: bool, asynchronous: bool
) -> _native.Function:
    out = [Spec(output) if isinstance(output, str) else Spec(*output) for output in outputs]
    if eager:
        return py_func(f, out, "eager", tensor_cls=cls, asynchronous=asynchronous)
    return py_func(f, out)


pickle_readers.update(spec=Spec, py_func=_restore)
