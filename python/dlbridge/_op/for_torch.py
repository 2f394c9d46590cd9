"""Ops in PyTorch: a direct call where nothing watches, and otherwise a `torch.library` operator."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from .._py_func import Spec
from .arguments import Attributes, check_one_device
from .definition import Definition, Inputs, spec_of

if not hasattr(torch._C.DispatchKeySet, "raw_repr"):
    raise ImportError(f"dlbridge.op needs torch 2.9 or later, and this is {torch.__version__}")

Tensors = tuple[torch.Tensor, ...]

_requires_grad = attrgetter("requires_grad")

# The dispatch keys that an ordinary dense tensor does not have, as bits.
_OTHER_KEYS = -1
for _key in "CPU AutogradCPU AutocastCPU CUDA AutogradCUDA AutocastCUDA ADInplaceOrView".split():  # noqa: SIM905
    _OTHER_KEYS &= ~_C.DispatchKeySet(getattr(_C.DispatchKey, _key)).raw_repr()


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    if op.mutates:
        outputs, single = _run(op, inputs, attributes)
    elif (torch.is_grad_enabled() and any(map(_requires_grad, inputs))) or _is_transformed():
        this = _Call(op, inputs, attributes)
        outputs, single = _Differentiated.apply(this, *inputs), this.single
    else:
        outputs, single = _forward(op, inputs, attributes)
    return outputs[0] if single else outputs or None


def _is_transformed() -> bool:
    """Whether forward mode is on, or a `torch.func` transform that takes a Function."""
    innermost = _C._functorch.peek_interpreter_stack()
    if innermost is None:
        return forward_ad._current_level >= 0
    return bool(innermost.key() != _C._functorch.TransformType.Functionalize)


def _forward(op: Definition, inputs: Inputs, attributes: Attributes) -> tuple[Tensors, bool]:
    if _is_plain(inputs):
        return _run(op, inputs, attributes)
    specs, single = op.output_specs([spec_of(x) for x in inputs], attributes)
    attributes = dict(sorted(attributes.items()))
    operator = _operator(op, len(inputs), attributes, len(specs))
    # Inductor's cache knows an operator by its name and arguments, and would outlive a change to
    # `out` if they did not tell it.
    layout = ", ".join(f"{spec.dtype}{list(spec.shape or ())}" for spec in specs)
    return _unpacked(operator(*inputs, *attributes.values(), traced_as=layout)), single


def _is_plain(inputs: Inputs) -> bool:
    """Whether the dispatcher would do nothing but run the kernel."""
    for x in inputs:
        if _C._dispatch_keys(x).raw_repr() & _OTHER_KEYS:
            return False
    return not (_C._len_torch_dispatch_stack() or _C._is_tracing() or has_torch_function(inputs))


def _run(op: Definition, inputs: Inputs, attributes: Attributes) -> tuple[Tensors, bool]:
    """Allocates the outputs and calls the kernel. No gradient may be wanted."""
    count = len(inputs)
    if count > 1:
        check_one_device(op.__name__, [x.device for x in inputs])
    plan, single = op.plan(inputs, attributes, _dtype)
    tensors = [x.contiguous() for x in inputs]
    first = tensors[0]
    for shape, dtype, twin in plan:
        # `empty_like` takes half the time.
        tensors.append(
            first.new_empty(shape, dtype=dtype) if twin is None else torch.empty_like(tensors[twin])
        )
    if first.is_cuda:
        with torch.cuda.device(first.device):
            op.kernel(*tensors, count, **attributes)
    else:
        op.kernel(*tensors, count, **attributes)
    for index in op.mutates:
        if tensors[index] is not inputs[index]:
            inputs[index].copy_(tensors[index])
    return tuple(tensors[count:]), single


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name.replace("fnx2", "fn_x2"), None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"`out` asks for {name}, which torch lacks")
    return dtype


def _mapped(
    op: Definition,
    each: Callable[..., Any],
    size: int,
    axes: Inputs,
    inputs: Inputs,
    attributes: Attributes,
) -> Tensors:
    """The outputs for a batch, stacked. Only `fn` knows which axes it could take as a batch."""
    batches = [
        x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(inputs, axes, strict=False)
    ]
    if size == 0:
        specs, _ = op.output_specs([Spec(x.dtype, x.shape[1:]) for x in batches], attributes)
        return tuple(_empty(inputs[0], spec, 0) for spec in specs)
    examples = zip(*(x.unbind() for x in batches), strict=True)
    results = [_unpacked(each(*example)) for example in examples]
    return tuple(torch.stack(column) for column in zip(*results, strict=True))


class _Call:
    """What `backward` needs besides tensors. As no tuple, it is not searched for any."""

    def __init__(self, op: Definition, inputs: Inputs, attributes: Attributes) -> None:
        self.op, self.attributes = op, attributes
        self.single = op.output_specs([spec_of(x) for x in inputs], attributes)[1]

    def remember(self, context: Any, inputs: Inputs, outputs: Inputs) -> None:
        context.call = self
        self.inputs, self.outputs = list(map(spec_of, inputs)), list(map(spec_of, outputs))
        context.save_for_backward(
            *(inputs if self.op.saves_inputs else ()), *(outputs if self.op.saves_output else ())
        )

    def gradients(self, context: Any, grads: Inputs) -> list[Any]:
        saved = context.saved_tensors
        inputs = saved[: len(self.inputs)] if self.op.saves_inputs else self.inputs
        outputs = saved[-len(grads) :] if self.op.saves_output else self.outputs
        return self.op.gradients(inputs, outputs, grads, self.single, self.attributes)


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """An operator's own autograd fails under `torch.func`, and drops tangents silently."""

    @staticmethod
    def forward(this: _Call, *inputs: torch.Tensor) -> Tensors:
        return _forward(this.op, inputs, this.attributes)[0]

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        inputs[0].remember(context, inputs[1:], output)

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        return None, *context.call.gradients(context, grads)

    @staticmethod
    def vmap(info: Any, axes: Inputs, this: _Call, *inputs: torch.Tensor) -> tuple[Tensors, int]:
        def each(*example: torch.Tensor) -> Any:
            return call(this.op, example, this.attributes)

        return _mapped(this.op, each, info.batch_size, axes[1:], inputs, this.attributes), 0

    @staticmethod
    def jvp(context: Any, *tangents: torch.Tensor) -> Tensors:
        raise _no_forward_mode(context.call.op)


def _no_forward_mode(op: Definition) -> Exception:
    return NotImplementedError(
        f"{op.__name__}() has no forward-mode derivative, since a dlbridge.op has only a `backward`"
    )


class _Operator:
    """An op with one list of arguments, registered for good: a graph may outlive the op."""

    def __init__(
        self, op: Definition, input_count: int, names: tuple[str, ...], schema: str
    ) -> None:
        self.op, self.input_count, self.names = op, input_count, names
        name = _free_name(op, repr((names, schema)))
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(name, self.run, "CompositeExplicitAutograd")
        self.overload = overload = getattr(torch.ops.dlbridge, name).default
        torch.library.register_fake(overload, self.fake, lib=_library)
        torch.library.register_vmap(overload, self.vmap, lib=_library)
        torch.library.register_autograd(
            overload, self.backward, setup_context=self.remember, lib=_library
        )

    def split(self, arguments: Inputs) -> tuple[Inputs, Attributes]:
        values = arguments[self.input_count :]
        return arguments[: self.input_count], dict(zip(self.names, values, strict=True))

    def run(self, *arguments: Any, traced_as: str = "") -> Any:
        # A recorded graph comes here without the Function, and would lose its tangents.
        if forward_ad._current_level >= 0 and _C._is_fwd_grad_enabled():
            raise _no_forward_mode(self.op)
        with torch.no_grad():
            return _packed(_run(self.op, *self.split(arguments))[0])

    def fake(self, *arguments: Any, traced_as: str = "") -> Any:
        inputs, attributes = self.split(arguments)
        check_one_device(self.op.__name__, [x.device for x in inputs])
        specs, _ = self.op.output_specs([spec_of(x) for x in inputs], attributes)
        return _packed([_empty(inputs[0], spec) for spec in specs])

    def vmap(self, info: Any, axes: Inputs, *arguments: Any, traced_as: str = "") -> Any:
        inputs, attributes = self.split(arguments)

        def each(*example: torch.Tensor) -> Any:
            return self.overload(*example, *attributes.values())

        return _packed(_mapped(self.op, each, info.batch_size, axes, inputs, attributes)), 0

    def remember(self, ctx: Any, inputs: Inputs, keyword_only_inputs: object, output: Any) -> None:
        inputs, attributes = self.split(inputs)
        _Call(self.op, inputs, attributes).remember(ctx, inputs, _unpacked(output))

    def backward(self, context: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        return *context.call.gradients(context, grads), *[None] * len(self.names)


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
_operators: dict[tuple[Definition, tuple[str, ...], str], Any] = {}
_lock = threading.Lock()


def _operator(op: Definition, input_count: int, attributes: Attributes, output_count: int) -> Any:
    types = ["Tensor"] * input_count + [_SCHEMA_TYPES[type(it)] for it in attributes.values()]
    parameters = "".join(f"{kind} arg{index}, " for index, kind in enumerate(types))
    results = ", ".join(["Tensor"] * output_count)
    schema = f'({parameters}*, str traced_as="") -> ({results})'
    key = op, tuple(attributes), schema
    with _lock:
        if key not in _operators:
            _operators[key] = _Operator(op, input_count, key[1], schema).overload
        return _operators[key]


def _free_name(op: Definition, signature: str) -> str:
    """A name that is the same in every process, so that saved programs and caches find it."""
    rules = [rule.function for rule in (op.out, op.backward) if rule]
    code = b"".join(it.__code__.co_code for it in rules if hasattr(it, "__code__"))
    stem = re.sub(r"^(?![A-Za-z_])|\W", "_", op.__name__, flags=re.ASCII)
    names = (
        f"{stem}_{hashlib.sha256(identity + signature.encode()).hexdigest()[:12]}"
        for identity in (op.identity + code, op.token.encode())
    )
    return next(name for name in names if not hasattr(torch.ops.dlbridge, name))


def _empty(like: torch.Tensor, spec: Spec, *batch: int) -> torch.Tensor:
    return like.new_empty((*batch, *(spec.shape or ())), dtype=_dtype(str(spec.dtype)))


def _packed(outputs: Inputs) -> Any:
    """A schema returns one tensor as itself."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _unpacked(outputs: Any) -> Tensors:
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)
