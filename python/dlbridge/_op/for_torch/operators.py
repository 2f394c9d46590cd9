"""Ops as `torch.library` operators, which is how compilers, tracers and subclasses see them.

An operator stands for a function, its options and one list of arguments. Which `out` and
`backward` go with a call is in the argument `rules`. So a saved program meets our own check in
another process, and needs the same `backward` there only if it is differentiated.
"""

from __future__ import annotations

import hashlib
import re
import threading
from functools import partial
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad

from ..arguments import Attributes, check_one_device
from ..definition import Definition, Inputs, spec_of
from ..directory import Directory
from . import autocast, direct, gradients, mapping, mutation, native
from .former_names import FormerNames

_SCHEMA_TYPES = {
    bool: "bool",
    float: "float",
    int: "SymInt",
    str: "str",
    type(None): "int?",
    torch.SymBool: "bool",
    torch.SymFloat: "float",
    torch.SymInt: "SymInt",
}
_library = torch.library.Library("dlbridge", "FRAGMENT")
_operators: dict[object, _Operator] = {}
_lock = threading.RLock()


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    specs, single = op.output_specs([spec_of(x) for x in inputs], attributes)
    attributes = dict(sorted(attributes.items()))
    schema = _schema(op, len(inputs), attributes, len(specs))
    key = id(op.fn), op.options, op.parts[1] is None, tuple(attributes), schema
    with _lock:
        if key not in _operators:
            _operators[key] = _Operator(op, len(inputs), tuple(attributes), schema)
        operator = _operators[key]
        rules = operator.rules_of(op)
    # Inductor's cache knows an operator by its name and arguments, and would outlive a change to
    # `out` if they did not tell it.
    layout = ", ".join(f"{spec.dtype}{list(spec.shape or ())}" for spec in specs)
    result = operator.overload(*inputs, *attributes.values(), rules, traced_as=layout)
    return direct.result_of(direct.outputs_of(result), single)


def _schema(op: Definition, input_count: int, attributes: Attributes, output_count: int) -> str:
    types = [f"Tensor(a{at}!)" if at in op.mutates else "Tensor" for at in range(input_count)]
    types += [_SCHEMA_TYPES[type(it)] for it in attributes.values()]
    parameters = "".join(f"{kind} arg{index}, " for index, kind in enumerate(types))
    results = ", ".join(["Tensor"] * output_count)
    return f'({parameters}str rules="", *, str traced_as="") -> ({results})'


def _free_name(op: Definition, stem: str, signature: str) -> str:
    """A name that is the same in every process, so that saved programs and caches find it."""
    signature += repr((op.options.given(), op.parts[1] is None))
    names = (
        f"{stem}_{hashlib.sha256(identity + signature.encode()).hexdigest()[:12]}"
        for identity in (op.identity, op.token.encode())
    )
    return next(name for name in names if not hasattr(torch.ops.dlbridge, name))


class _Operator:
    """It is registered for good, and keeps the ops that it has served: a graph may outlive them."""

    def __init__(
        self, op: Definition, input_count: int, names: tuple[str, ...], schema: str
    ) -> None:
        self.latest, self.input_count, self.names = op, input_count, names
        self.outs, self.backwards = Directory(op, "out"), Directory(op, "backward")
        stem = re.sub(r"^(?![A-Za-z_])|\W", "_", op.__name__, flags=re.ASCII)
        name = _free_name(op, stem, repr((names, schema)))
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(name, self.run, "CompositeExplicitAutograd")
        self.overload = overload = getattr(torch.ops.dlbridge, name).default
        self.twin = op.shapes and native.Twin(_library, overload, self.run, self.fake)
        if self.twin:
            self.twin.add_native_kernel(op, names, self.refuse_tangents)
        self.former_names = FormerNames(_library, overload, stem, names, schema)
        torch.library.register_fake(overload, self.fake, lib=_library)
        torch.library.register_vmap(overload, self.vmap, lib=_library)
        if op.mutates:
            _library.impl(name, self.track_mutation, "Autograd")
        else:
            torch.library.register_autograd(
                overload, self.backward, setup_context=self.remember, lib=_library
            )
        if op.options.autocast:
            for key in autocast.KEYS.values():
                _library.impl(name, partial(self.cast, getattr(_C.DispatchKey, key)), key)

    def rules_of(self, op: Definition) -> str:
        self.latest = op
        with _untraced():
            rules = f"{self.outs.name_of(op)} {self.backwards.name_of(op)}"
        self.former_names.add(op, rules)
        return rules

    def split(self, arguments: Inputs) -> tuple[Definition, Inputs, Attributes]:
        """An op with the call's `out`, the inputs and the attributes."""
        values = arguments[self.input_count :]
        attributes = dict(zip(self.names, values, strict=False))
        op = self._find(self.outs, self._rules_in(arguments)[0])
        if op is None:
            raise self.outs.missing()
        return op, arguments[: self.input_count], attributes

    def _rules_in(self, arguments: Inputs) -> tuple[str, str]:
        [rules] = arguments[self.input_count + len(self.names) :] or [""]
        out, _, backward = rules.partition(" ")
        return out, backward

    def _find(self, directory: Directory, name: str) -> Definition | None:
        """A call by hand names no rules, and means the op that was traced last."""
        op = directory.known.get(name) if name else self.latest
        if op is None:
            with _lock, _untraced():
                return directory.search(name)
        return op

    def refuse_tangents(self) -> None:
        """A recorded graph reaches the kernel without the Function, and would lose its tangents."""
        if forward_ad._current_level >= 0 and _C._is_fwd_grad_enabled() and not self.latest.mutates:
            raise self.latest.no_forward_mode()

    def run(self, *arguments: Any, traced_as: str = "") -> Any:
        op, inputs, attributes = self.split(arguments)
        self.refuse_tangents()
        try:
            with torch.no_grad():
                return _packed(direct.run(op, inputs, attributes))
        except Exception as error:
            op.sign(error, inputs)
            raise

    def fake(self, *arguments: Any, traced_as: str = "") -> Any:
        op, inputs, attributes = self.split(arguments)
        if self.twin:
            self.twin.offer_to_inductor()
        check_one_device(op.__name__, [x.device for x in inputs])
        specs, _ = op.output_specs([spec_of(x) for x in inputs], attributes)
        return _packed([direct.empty(inputs[0], spec) for spec in specs])

    def vmap(self, info: Any, axes: Inputs, *arguments: Any, traced_as: str = "") -> Any:
        op, inputs, attributes = self.split(arguments)

        def each(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
            return self.overload(*inputs, *arguments[self.input_count :], traced_as=traced_as)

        result = _packed(mapping.mapped(op, each, info.batch_size, axes, inputs, attributes))
        return result, None if result is None else 0

    def cast(self, key: Any, *arguments: Any, **named: str) -> Any:
        inputs = autocast.cast(self.latest, arguments[: self.input_count])
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(key)):
            return self.overload(*inputs, *arguments[self.input_count :], **named)

    def track_mutation(self, *arguments: Any, **named: str) -> Any:
        op, inputs = self.latest, arguments[: self.input_count]

        def run() -> Any:
            for index in op.mutates:  # a subclass has a counter of its own
                torch.autograd.graph.increment_version(inputs[index])
            with _C._AutoDispatchBelowAutograd():
                return self.overload(*arguments, **named)

        mutation.refuse_tangents(op, inputs)
        return mutation.tracked(op, inputs, run) if gradients.are_wanted(inputs) else run()

    def remember(self, ctx: Any, inputs: Inputs, keyword_only_inputs: object, output: Any) -> None:
        op, tensors, attributes = self.split(inputs)
        _, single = op.output_specs([spec_of(x) for x in tensors], attributes)
        ctx.op = self._find(self.backwards, self._rules_in(inputs)[1])
        if ctx.op is not None:
            result = direct.result_of(direct.outputs_of(output), single)
            gradients.remember(ctx, ctx.op, tensors, attributes, result)

    def backward(self, context: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        if context.op is None:
            raise self.backwards.missing()
        others = len(context.needs_input_grad) - self.input_count
        return *gradients.backward(context, *grads)[1:], *[None] * others


def _untraced() -> Any:
    """Lets a fingerprint read the tensors that a rule has captured."""
    return torch.utils._python_dispatch._disable_current_modes()


def _packed(result: Any) -> Any:
    """A schema returns one tensor as itself."""
    outputs = direct.outputs_of(result)
    return direct.result_of(outputs, len(outputs) == 1)
