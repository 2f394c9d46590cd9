"""The `out` of an op that was given none: what its function's Rust signature says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from .. import _native
from .._py_func import Spec


class Shapes:
    """Asks the native rule, which works on numbers, about sizes that may be symbolic."""

    def __init__(self, rule: _native.ShapeRule, shortcut: _native.Shortcut | None) -> None:
        self.rule, self.shortcut = rule, shortcut
        self._batch_axes = rule.batch_axes() or []
        self.batched = [axes is not None for axes in self._batch_axes]
        """Which inputs have the named run of leading axes of all outputs, if there is one."""

    @classmethod
    def of(cls, fn: Callable[..., object], mutates: Sequence[int]) -> Shapes | None:
        """None if `fn` has no Rust signature and need not have outputs."""
        function, bound = (fn.__func__, 1) if isinstance(fn, MethodType) else (fn, 0)
        rule = _native.op_rule(function, bound, mutates)
        if rule is None and not mutates:
            raise TypeError(
                f"op(): {getattr(fn, '__name__', 'fn')}() has no Rust signature that could "
                "determine its outputs; pass `out`, such as `lambda x: x`"
            )
        if rule is None:
            return None
        # Any other result is an error, which the op's kernel reports.
        _, (result, *_), *_ = _native.hints_of(function) or ()
        is_ignored = result in ("none", "bool", "int", "float")
        return cls(rule, _native.Shortcut(rule, fn) if is_ignored else None)

    def __call__(self, *inputs: Spec) -> Spec | tuple[Spec, ...]:
        # The rule hands negative numbers back as they came, and has -1 for a size that none gives.
        unknown: list[Any] = [None]

        def number(size: Any) -> int:
            if type(size) is int:
                return size
            unknown.append(size)
            return -len(unknown)

        given = [(it.dtype, it.shape and tuple(map(number, it.shape))) for it in inputs]
        outputs = [
            Spec(dtype, sizes and [n if n >= 0 else unknown[~n] for n in sizes])
            for dtype, sizes in self.rule.outputs(given)
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def batch_rank(self, inputs: Sequence[Spec]) -> int:
        """How many axes that run has in these inputs."""
        self(*inputs)  # they must agree on it
        pairs = zip(inputs, self._batch_axes, strict=False)
        return next((len(it.shape) - n for it, n in pairs if it.shape and n is not None), 0)
