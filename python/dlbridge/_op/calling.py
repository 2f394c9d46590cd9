"""The op object, which hands each call to the module for its tensors' framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from .. import _native
from . import for_arrays, stand_ins
from .arguments import (
    checked_attributes,
    framework_of,
    framework_of_class,
    stands_for_torch_tensor,
    type_name,
)
from .definition import Definition, alive
from .forwards import shared_forward


class Op(Definition):
    """What `dlbridge.op` returns."""

    autograph_info__ = None  # TensorFlow then calls an op as it is, and does not rewrite it

    def __init__(self, *parts: Any, maker: Callable[..., Any]) -> None:
        """`maker` is the public function that a pickle calls to make the op from `parts` again."""
        super().__init__(*parts)
        self._maker = maker
        alive[self.token] = self
        fn, out, _ = self.parts
        forward = shared_forward(self, lambda: Op(fn, out, None, self.options, maker=maker))
        self._forward = None if forward is self else forward  # keeps it alive, without a cycle
        self.forward_token = forward.token

    def __call__(self, /, *inputs: Any, **attributes: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            from .dynamo import call

            return call(self, inputs, attributes)
        if attributes:
            attributes = checked_attributes(self.__name__, attributes)
        adapter = _adapter_for(self.__name__, inputs)
        try:
            return adapter(self, inputs, attributes)
        except Exception as error:
            self.sign(error, inputs)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        from .pickling import reduce

        return reduce(self, self._maker)


_native.Shortcut.install(Op)


def _adapter_for(name: str, inputs: Sequence[object]) -> Callable[..., Any]:
    """The function that calls an op on `inputs`."""
    adapter = _adapter(*map(type, inputs))
    if adapter is not None:
        return adapter
    if stand_ins.among(inputs):
        return stand_ins.call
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
    """A framework's module imports the framework, so it waits until a tensor of that one comes."""
    if any(map(stands_for_torch_tensor, classes)):
        from . import for_torch

        return for_torch.call_overridden
    match list(set(map(framework_of_class, classes))):
        case ["torch"]:
            from . import for_torch

            return for_torch.call
        case ["jax"]:
            from . import for_jax

            return for_jax.call
        case ["tensorflow"]:
            from . import for_tensorflow

            return for_tensorflow.call
        case ["mlx"]:
            from . import for_mlx

            return for_mlx.call
        case ["numpy"]:
            return for_arrays.call_numpy
        case ["cupy"]:
            return for_arrays.call_cupy
        case [str()]:
            return for_arrays.call
    return None
