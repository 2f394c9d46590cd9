"""What an op is made of, and the rules for `out` and `backward` that every framework shares."""

from __future__ import annotations

import inspect
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from types import BuiltinFunctionType
from typing import Any

from .. import _native
from .._py_func import Spec
from .arguments import Attributes, add_note, framework_of, type_name
from .options import Options
from .shapes import Shapes

Inputs = Sequence[Any]
Plan = list[tuple[Any, Any, int | None]]
"""Each output's shape and dtype, and the index of an input that has both."""

alive: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""Ops by token, for graphs and pickles to refer to."""

_MOST_PLANS = 256
_OUT_USAGE = "`out` gets one Spec per input, and the op allocates its outputs, so pass only inputs"
_BACKWARD_USAGE = "`backward` gets (inputs, output, grad), and the attributes that the call gave"


class Definition:
    """An op as each framework's module sees it."""

    def __init__(
        self,
        fn: Callable[..., object],
        out: Callable[..., Any] | None,
        backward: Callable[..., Any] | None,
        options: Options,
    ) -> None:
        self.parts, self.options = (fn, out, backward), options
        self.saves_inputs = backward is not None and options.saves in ("both", "inputs")
        self.saves_output = backward is not None and options.saves in ("both", "output")
        self.mutates = mutates = options.mutates
        self.shapes = None if out is not None else Shapes.of(fn, mutates)
        self.shortcut = self.shapes and self.shapes.shortcut
        """Makes the common eager calls natively."""
        if out is None:
            out = self.shapes or _no_outputs
        if not callable(out):
            raise TypeError(
                "op(): argument 'out' must be a function from the inputs' Specs to the outputs', "
                f"such as `lambda x: x`, got {type_name(out)}"
            )
        if not (backward is None or callable(backward)):
            raise TypeError(
                f"op(): argument 'backward' must be callable or None, got {type_name(backward)}"
            )
        if mutates and backward is not None:
            raise ValueError(
                "op(): an op that `mutates` cannot have a `backward`, since it overwrites what a "
                "gradient depends on; make one op that mutates and another that is differentiated"
            )
        self.kernel: Callable[..., None] = _native.op_kernel(fn, mutates)
        if not isinstance(fn, BuiltinFunctionType):
            # A kernel would hide `fn` from the collector, and `fn` may lead back to the op.
            self.kernel = lambda *args, **named: _native.op_kernel(fn, mutates)(*args, **named)
        self.fn = fn
        self.__name__: str = getattr(fn, "__name__", "op")
        self.out = _Rule(out, f"{self.__name__}(): {_OUT_USAGE}")
        self.backward = (
            None if backward is None else _Rule(backward, f"{self.__name__}(): {_BACKWARD_USAGE}")
        )
        is_plain = self.shortcut and self.backward and self.backward.takes([None] * 3, {})
        self.plain_backward = backward if is_plain else None
        """What native code may call in place of `call_backward`, if a call has no attributes."""
        self.__doc__ = fn.__doc__
        self.token = os.urandom(16).hex()
        self.forward_token = self.token
        """The token of an op that has this one's forward pass, and no `backward`."""
        self._plans: dict[object, tuple[Plan, bool]] = {}

    def __repr__(self) -> str:
        return f"<dlbridge.op {self.__name__}>"

    @cached_property
    def identity(self) -> bytes:
        """What tells `fn` from other functions. For an exported one, it does in every process."""
        if isinstance(self.fn, BuiltinFunctionType):
            try:
                return pickle.dumps(self.fn, 4)
            except (pickle.PicklingError, TypeError):
                pass
        return self.token.encode()

    def output_specs(
        self, specs: Sequence[Spec], attributes: Attributes, *, unknown_sizes: bool = False
    ) -> tuple[list[Spec], bool]:
        """What `out` gives, and whether that is one Spec rather than a tuple."""
        if self.mutates and self.mutates[-1] >= len(specs):
            raise TypeError(
                f"{self.__name__}() mutates input {self.mutates[-1]}, but got {len(specs)} inputs"
            )
        result = self.out(specs, attributes)
        single = not isinstance(result, tuple | list)
        outputs = [result] if single else list(result)
        if not outputs and not self.mutates:
            raise ValueError(f"{self.__name__}(): `out` must return at least one Spec")
        for spec in outputs:
            self._check_output(spec, unknown_sizes)
        return outputs, single

    def _check_output(self, spec: object, unknown_sizes: bool) -> None:
        if not isinstance(spec, Spec):
            alias = "; the op allocates its outputs, so none can alias another tensor"
            raise TypeError(
                f"{self.__name__}(): `out` must return a dlbridge.Spec(dtype, shape) or a tuple of "
                f"them, got {type_name(spec)}{alias if framework_of(spec) else ''}"
            )
        if isinstance(spec.dtype, type):
            raise TypeError(f"{self.__name__}(): `out` must describe tensors, got {spec}")
        if not unknown_sizes and (spec.shape is None or any(n is None for n in spec.shape)):
            raise ValueError(f"{self.__name__}(): `out` must give every size, got {spec}")

    def batched_inputs(self, count: int) -> Sequence[bool] | None:
        """Which of `count` inputs take leading batch axes, or None if `vmap` has to loop.

        Every output has those axes. The other inputs are shared by all examples.
        """
        if self.shapes and self.shapes.batched:
            return self.shapes.batched
        return [True] * count if self.options.batched else None

    def batch_rank(self, specs: Sequence[Spec], attributes: Attributes) -> int:
        """How many leading axes of the batched inputs and of the outputs may be sharded."""
        if self.shapes and self.shapes.batched:
            return self.shapes.batch_rank(specs)
        if not self.options.batched:
            return 0
        shapes = [spec.shape or () for spec in (*specs, *self.output_specs(specs, attributes)[0])]
        # Vectors alone may be one example, as they are under `vmap`.
        if min(map(len, shapes)) == 0 or max(map(len, shapes[: len(specs)])) == 1:
            return 0
        return int(all(shape[0] == shapes[0][0] for shape in shapes))

    def plan(
        self, inputs: Inputs, attributes: Attributes, own_dtype: Callable[[str], object]
    ) -> tuple[Plan, bool]:
        """Like `output_specs` for concrete tensors, in the framework's terms, and remembered."""
        key: tuple[object, ...] = own_dtype, repr(attributes) if attributes else ""
        for x in inputs:
            key += x.dtype, x.shape
        known = self._plans.get(key)
        if known is None:
            given = [spec_of(x) for x in inputs]
            specs, single = self.output_specs(given, attributes)
            plan = [
                (
                    spec.shape,
                    own_dtype(str(spec.dtype)),
                    given.index(spec) if spec in given else None,
                )
                for spec in specs
            ]
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            known = self._plans[key] = plan, single
        return known

    def gradients(
        self,
        inputs: Inputs,
        outputs: Inputs,
        grads: Inputs,
        single: bool,
        attributes: Attributes,
        describe: Callable[[Any], Spec] | None = None,
    ) -> list[Any]:
        """What `backward` gives, checked: a tensor or None per input. The dtypes may differ.

        An input or output that is not saved may be given as its Spec.
        """
        describe = describe or spec_of
        input_specs, output_specs = (
            [x if isinstance(x, Spec) else describe(x) for x in it] for it in (inputs, outputs)
        )
        framework = next(filter(None, map(framework_of, grads)), None)
        grads = [
            grad if is_differentiable(spec) else None
            for spec, grad in zip(output_specs, grads, strict=True)
        ]
        output, grad = (outputs[0], grads[0]) if single else (tuple(outputs), tuple(grads))
        result = self.call_backward(
            tuple(inputs) if self.saves_inputs else None,
            output if self.saves_output else None,
            grad,
            attributes,
        )
        return self.checked_gradients(result, input_specs, framework, describe)

    def call_backward(self, inputs: Any, output: Any, grad: Any, attributes: Attributes) -> Any:
        """Dynamo reads this."""
        if self.backward is None:
            raise NotImplementedError(
                f"{self.__name__}() cannot be differentiated, because its dlbridge.op has no "
                "`backward`"
            )
        try:
            return self.backward((inputs, output, grad), attributes)
        except Exception as error:
            self.sign_backward(error)
            raise

    def sign_saved(self, error: Exception) -> None:
        """For the error of a framework that cannot give back what was saved."""
        add_note(error, f"The op {self.__name__}() has saves={self.options.saves!r}.")

    def sign_backward(self, error: Exception) -> None:
        note = f"In the `backward` of the op {self.__name__}()"
        if self.options.saves != "both":
            note += f", which gets None for what saves={self.options.saves!r} leaves out"
        add_note(error, note + ".")

    def checked_gradients(
        self,
        result: Any,
        inputs: Sequence[Spec],
        framework: str | None,
        describe: Callable[[Any], Spec] | None = None,
    ) -> list[Any]:
        """The `result` of `backward` as a tensor or None per input."""
        name, describe = self.__name__, describe or spec_of
        if len(inputs) == 1 and framework_of(result):
            result = (result,)
        if not isinstance(result, tuple | list):
            raise TypeError(
                f"{name}(): `backward` must return a tuple of one gradient or None per input, "
                f"got {type_name(result)}"
            )
        if len(result) != len(inputs):
            raise ValueError(
                f"{name}(): `backward` must return one gradient or None per input, which makes "
                f"{len(inputs)}, got {len(result)}"
            )
        gradients = [
            gradient if is_differentiable(spec) else None
            for spec, gradient in zip(inputs, result, strict=True)
        ]
        for index, (spec, gradient) in enumerate(zip(inputs, gradients, strict=True)):
            if gradient is not None:
                subject = f"{name}(): the gradient of input {index}"
                if framework_of(gradient) != framework:
                    got = type_name(gradient)
                    raise TypeError(f"{subject} must be a tensor of {framework}, got {got}")
                _check_gradient(subject, describe(gradient), spec)
        return gradients

    def no_forward_mode(self) -> Exception:
        return NotImplementedError(
            f"{self.__name__}() has no forward-mode derivative, since a dlbridge.op has only a "
            "`backward`"
        )

    def sign(self, error: Exception, inputs: Inputs) -> None:
        """Names the op in an error, which may come from `fn`, from `out` or from a framework."""
        note = f"In the op {self.__name__}()."
        # A compiled graph has made its casts by now, so whether autocast is on tells nothing.
        dtypes = {str(x.dtype) for x in inputs if framework_of(x) == "torch"}
        is_lowered = dtypes & {"torch.bfloat16", "torch.float16"} and not self.options.autocast
        if is_lowered and isinstance(error, TypeError):
            note += " Under torch.autocast, an op may need a dtype, such as autocast='float32'."
        add_note(error, note)


class _Rule:
    """`out` or `backward`. It gets the attributes that it has a parameter for."""

    def __init__(self, function: Callable[..., Any], usage: str) -> None:
        self.function = function
        self._usage = usage
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # some builtins have none
            self._signature = inspect.signature(lambda *arguments: None)
        # As plain values, since Dynamo reads a call but cannot read a signature.
        parameters = self._signature.parameters.values()
        self._takes_all = any(it.kind is it.VAR_KEYWORD for it in parameters)
        self._keywords = {
            it.name: sys.maxsize if it.kind is it.KEYWORD_ONLY else position
            for position, it in enumerate(parameters)
            if it.kind in (it.KEYWORD_ONLY, it.POSITIONAL_OR_KEYWORD)
        }

    def __call__(self, arguments: Sequence[object], attributes: Attributes) -> Any:
        if attributes and not self._takes_all:
            attributes = {
                name: value
                for name, value in attributes.items()
                if self._keywords.get(name, -1) >= len(arguments)
            }
        try:
            return self.function(*arguments, **attributes)
        except TypeError as error:
            if self.takes(arguments, attributes):
                raise
            raise TypeError(f"{self._usage}; but {error}") from None

    def takes(self, arguments: Sequence[object], attributes: Attributes) -> bool:
        try:
            self._signature.bind(*arguments, **attributes)
        except TypeError:
            return False
        return True


def _no_outputs(*inputs: Spec) -> tuple[Spec, ...]:
    return ()


def spec_of(tensor: Any) -> Spec:
    return Spec(tensor.dtype, tensor.shape)


def is_differentiable(spec: Spec) -> bool:
    return _kind(spec) != "integer"


def _kind(spec: Spec) -> str:
    name = str(spec.dtype)
    return "complex" if "complex" in name else "real" if "float" in name else "integer"


def _check_gradient(subject: str, got: Spec, wanted: Spec) -> None:
    if _kind(got) != _kind(wanted):
        raise TypeError(f"{subject} must be {wanted.dtype}, as that input is, got {got.dtype}")
    if wanted.shape is None or got.shape is None:
        return
    if len(got.shape) != len(wanted.shape) or any(
        a is not None and b is not None and a != b
        for a, b in zip(got.shape, wanted.shape, strict=True)
    ):
        raise ValueError(f"{subject} must have that input's shape {wanted.shape}, got {got.shape}")
