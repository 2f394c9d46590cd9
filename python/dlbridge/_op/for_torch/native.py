"""Takes Python out of the calls of an op whose outputs follow from its Rust signature."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any

import torch

from ... import _native
from ..definition import Definition
from . import gradients


def start(function: Any) -> None:
    """Lets eager calls be native. For a gradient they use a native copy of the Function given."""
    copy: Any = type(function)(function.__name__, (function,), {"__module__": function.__module__})
    in_python = SimpleNamespace(
        apply=super(torch.autograd.Function, copy).apply,
        forward=function.forward,
        backward=function.backward,
        checked=gradients.checked,
    )
    _native.op_start_torch(copy, in_python)


class Twin:
    """The same operator without autograd, and with a name of its own.

    An operator's autograd is Python's, and torch enters it even when no gradient is wanted.
    Inductor's programs never want one, so they call the twin.
    """

    def __init__(
        self,
        library: torch.library.Library,
        original: Any,
        run: Callable[..., Any],
        fake: Callable[..., Any],
    ) -> None:
        # It exists even without a native kernel, since a cached program may name it.
        name, _, parameters = str(original._schema).removeprefix("dlbridge::").partition("(")
        self.names = [name, f"{name}_compiled"]
        library.define(f"{self.names[1]}({parameters}", tags=original.tags)
        library.impl(self.names[1], run, "CompositeExplicitAutograd")
        self.original, self.overload = original, getattr(torch.ops.dlbridge, self.names[1]).default
        torch.library.register_fake(self.overload, fake, lib=library)
        self._waits_for_inductor = False

    def add_native_kernel(
        self, op: Definition, attributes: Sequence[str], refuse_tangents: Callable[[], None]
    ) -> None:
        """Gives both operators one, unless torch is too old or `fn` is bound to a Python object."""
        if op.shapes and not isinstance(op.fn, MethodType):
            types = [str(it.type) for it in self.original._schema.arguments]
            scalars = [name for name in types if name != "Tensor"]
            self._waits_for_inductor = _native.op_register(
                self.names, op.shapes.rule, op.fn, attributes, scalars, refuse_tangents
            )

    def offer_to_inductor(self) -> None:
        """Inductor is slow to import. It runs the fake kernel before it lowers an operator."""
        lowering = sys.modules.get("torch._inductor.lowering")
        if self._waits_for_inductor and lowering and hasattr(lowering, "make_fallback"):
            lowering.make_fallback(self.original, lowering.constrain_to_fake_tensors, warn=False)
            call_twin = lowering.fallback_handler(self.overload)
            lowering.register_lowering(self.original, type_promotion_kind=None)(call_twin)
            self._waits_for_inductor = False
