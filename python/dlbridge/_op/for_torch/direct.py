"""Runs an op's kernel on torch tensors, with no dispatcher and no autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import _C
from torch.overrides import has_torch_function

from ..._py_func import Spec
from ..arguments import Attributes, check_one_device
from ..definition import Definition, Inputs

if not hasattr(torch._C.DispatchKeySet, "raw_repr"):
    raise ImportError(f"dlbridge.op needs torch 2.9 or later, and this is {torch.__version__}")

# The dispatch keys that an ordinary dense tensor does not have, as bits.
_OTHER_KEYS = -1
for _key in "CPU AutogradCPU AutocastCPU CUDA AutogradCUDA AutocastCUDA ADInplaceOrView".split():  # noqa: SIM905
    _OTHER_KEYS &= ~_C.DispatchKeySet(getattr(_C.DispatchKey, _key)).raw_repr()


def is_plain(inputs: Inputs) -> bool:
    """Whether the dispatcher would do nothing but run the kernel."""
    for x in inputs:
        if _C._dispatch_keys(x).raw_repr() & _OTHER_KEYS:
            return False
    return not (_C._len_torch_dispatch_stack() or _C._is_tracing() or has_torch_function(inputs))


def check_dense(op: Definition, inputs: Inputs) -> None:
    for index, x in enumerate(inputs):
        if x.is_nested or x.is_quantized or x.layout != torch.strided:
            kind = "nested" if x.is_nested else "quantized" if x.is_quantized else x.layout
            raise TypeError(f"{op.__name__}(): input {index} must be dense, got a {kind} tensor")


def run(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    """Allocates the outputs, calls the kernel and returns the op's result. It tracks nothing."""
    if op.shortcut and (result := op.shortcut.run(inputs, attributes)) is not NotImplemented:
        return result
    count = len(inputs)
    if count > 1:
        check_one_device(op.__name__, [x.device for x in inputs])
    plan, single = op.plan(inputs, attributes, dtype_named)
    tensors = [x.contiguous() for x in inputs]
    first = tensors[0]
    for shape, dtype, twin in plan:
        # `empty_like` takes half the time.
        tensors.append(
            first.new_empty(shape, dtype=dtype) if twin is None else torch.empty_like(tensors[twin])
        )
    for index in op.mutates:
        # Only Rust's views do this by themselves.
        torch.autograd.graph.increment_version(inputs[index])
    if first.is_cuda:
        with torch.cuda.device(first.device):
            op.kernel(*tensors, count, **attributes)
    else:
        op.kernel(*tensors, count, **attributes)
    for index in op.mutates:
        if tensors[index] is not inputs[index]:
            inputs[index].copy_(tensors[index])
    return tensors[count] if single else tuple(tensors[count:]) or None


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.replace("fnx2", "fn_x2"), None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"`out` asks for {name}, which torch lacks")
    return dtype


def empty(like: torch.Tensor, spec: Spec, *batch: int) -> torch.Tensor:
    return like.new_empty((*batch, *(spec.shape or ())), dtype=dtype_named(str(spec.dtype)))


def outputs_of(result: Any) -> tuple[torch.Tensor, ...]:
    """The tensors in the result of an op or an operator."""
    return (result,) if isinstance(result, torch.Tensor) else tuple(result or ())


def result_of(outputs: Inputs, single: bool) -> Any:
    return outputs[0] if single else tuple(outputs) or None
