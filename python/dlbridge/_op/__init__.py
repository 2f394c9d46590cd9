"""One native function as an op of every framework."""

from __future__ import annotations

from .._registry import pickle_readers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from .._py_func import Spec


def op(
    fn: Callable[..., object],
    out: Callable[..., Spec | Sequence[Spec]],
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Makes `fn` an op of NumPy, PyTorch, JAX, TensorFlow and other DLPack frameworks.

    The op takes tensors by position and attributes, which are scalars or strings, by keyword. It
    calls `fn(*inputs, *outputs, **attributes)`, which must fill the outputs and do nothing else.

    `out(*specs)` maps the Spec of each input to the Spec of one output, or to a tuple of them.
    `backward(inputs, output, grad)` returns one gradient or None per input. Each of the two also
    gets the attributes that it has a parameter for.
    """
    from .calling import Op  # slow to import

    return Op(fn, out, backward, maker=op)


op.__module__ = "dlbridge"  # as pickles name it


def _restore(token: str, definition: bytes) -> Callable[..., Any]:
    from .pickling import restore

    return restore(token, definition)


pickle_readers["op"] = _restore
