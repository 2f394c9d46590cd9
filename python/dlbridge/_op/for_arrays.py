"""Ops on NumPy, CuPy and other DLPack arrays, which are direct calls."""

from __future__ import annotations

import sys
import warnings
from importlib import import_module
from typing import Any

from .. import _native
from .arguments import Attributes, check_one_device, framework_of
from .definition import Definition, Inputs, is_differentiable, spec_of


def call_numpy(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    numpy = sys.modules["numpy"]
    arrays = [numpy.asanyarray(x) for x in inputs]  # arithmetic turns a 0-d array into a scalar
    plan, single = op.plan(arrays, attributes, _numpy_dtype)
    outputs = [numpy.empty(shape, dtype) for shape, dtype, _ in plan]
    for index in op.mutates:
        if not inputs[index].flags.writeable:
            raise ValueError(
                f"{op.__name__}(): input {index} must be writable, since the op mutates it"
            )
        arrays[index] = numpy.require(inputs[index], requirements="CA")
    op.kernel(*arrays, *outputs, len(inputs), **attributes)
    _write_back(op, inputs, arrays)
    return outputs[0] if single else tuple(outputs) or None


def call_cupy(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    cupy = sys.modules["cupy"]
    check_one_device(op.__name__, [x.device for x in inputs])
    plan, single = op.plan(inputs, attributes, _numpy_dtype)
    with inputs[0].device:
        arrays = [x if x.flags.c_contiguous else x.copy("C") for x in inputs]
        outputs = [cupy.empty(shape, dtype) for shape, dtype, _ in plan]
        op.kernel(*arrays, *outputs, len(inputs), **attributes)
        _write_back(op, inputs, arrays)
    return outputs[0] if single else tuple(outputs) or None


def _write_back(op: Definition, inputs: Inputs, passed: Inputs) -> None:
    """Updates the mutated inputs of which the kernel got a copy."""
    for index in op.mutates:
        if passed[index] is not inputs[index]:
            inputs[index][...] = passed[index]


def _numpy_dtype(name: str) -> object:
    numpy = sys.modules["numpy"]
    if hasattr(numpy, name) or name == "bool":
        return numpy.dtype(name)
    dtype = getattr(import_module("ml_dtypes"), name, None)
    if dtype is None:
        raise TypeError(f"`out` asks for {name}, which NumPy lacks")
    return numpy.dtype(dtype)


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    outputs, single = outputs_of(op, inputs, attributes)
    watched = next(filter(_may_be_watched, inputs), None)
    if watched is not None and (op.mutates or any(map(_has_gradients, outputs))):
        # It is no error, since the program may want no gradient, as under a `no_grad`.
        warnings.warn(
            f"{op.__name__}() cannot be differentiated by {framework_of(watched)}, which will take "
            "its results for constants; pass tensors that need no gradient",
            RuntimeWarning,
            stacklevel=3,
        )
    return outputs[0] if single else tuple(outputs) or None


def _may_be_watched(x: Any) -> bool:
    """Whether an autodiff that ops cannot reach may want a gradient through `x`."""
    if hasattr(x, "requires_grad"):
        return bool(x.requires_grad)
    if isinstance(getattr(x, "stop_gradient", None), bool):
        return not x.stop_gradient
    return hasattr(x, "backward") or hasattr(x, "grad")


def _has_gradients(output: Any) -> bool:
    return is_differentiable(spec_of(_native.from_dlpack(output)))


def outputs_of(op: Definition, inputs: Inputs, attributes: Attributes) -> tuple[list[Any], bool]:
    """The outputs in the kind of the inputs, and whether `out` gave no tuple."""
    tensors = [_native.from_dlpack(x) for x in inputs]
    check_one_device(op.__name__, [x.device for x in tensors])
    specs, single = op.output_specs([spec_of(x) for x in tensors], attributes)
    on_cpu = tensors[0].device.type == "cpu"
    # Many frameworks cannot be written to, but all take over a tensor that has been filled.
    outputs = [
        _native.op_output(spec.dtype, spec.shape) if on_cpu else _on_device(op, inputs[0], spec)
        for spec in specs
    ]
    op.kernel(*inputs, *outputs, len(inputs), **attributes)
    if on_cpu:
        outputs = [_native.op_result(output, inputs[0]) for output in outputs]
    return outputs, single


def _on_device(op: Definition, first: Any, spec: Any) -> Any:
    if not hasattr(first, "__array_namespace__"):
        raise TypeError(
            f"{op.__name__}() cannot allocate its outputs on {_native.from_dlpack(first).device}, "
            f"because {type(first).__name__} has no __array_namespace__"
        )
    namespace = first.__array_namespace__()
    dtype = getattr(namespace, str(spec.dtype))
    return namespace.empty(spec.shape, dtype=dtype, device=first.device)
