"""The custom call in XLA's program, and how XLA may split it among devices.

XLA splits a call along its first axes if every operand has them. An operand that the examples
share therefore gets those axes too, with one copy for each device, and the handler passes over
them. No Python takes part in that, so the program can be cached and exported.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from ... import _native
from .callee import Callee
from .layout import Layout, Shape

_TARGETS = {False: "dlbridge_op", True: "dlbridge_capturable_op"}
"""By whether XLA may put the call into a command buffer, which it asks of the handler."""
_FEW_BYTES = 2**24

for capturable, target in _TARGETS.items():
    for platform, handler in _native.xla_handlers(capturable):
        jax.ffi.register_ffi_target(target, handler, platform=platform)
    jax.ffi.register_ffi_target_as_batch_partitionable(target)


def lowered(context: Any, operands: Sequence[Any], callee: Callee, layout: Layout) -> Any:
    callee.keep()
    inputs, results = context.avals_in, context.avals_out
    sizes, devices = layout.leading_shape(inputs), _device_count(context)
    # XLA drops the aliases of a call that it splits. Only on the CPU can the handler copy instead.
    may_split = not layout.mutates or tuple(context.module_context.platforms) == ("cpu",)
    split = _split_rank(inputs, results, layout, devices) if may_split else 0
    shapes = [_spread(x.shape, layout, i, sizes[:split], devices) for i, x in enumerate(inputs)]
    added = [len(shape) - x.ndim for x, shape in zip(inputs, shapes, strict=True)]
    extra = {"mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": _text(split)})}
    if split:
        operands = [_broadcast(*it, layout.loops) for it in zip(operands, shapes, strict=True)]
        extra["sdy.sharding_rule"] = _rule(shapes, [y.shape for y in results], sizes[:split])
        inputs = [jax.core.ShapedArray(s, x.dtype) for x, s in zip(inputs, shapes, strict=True)]
    attributes = {"key": np.int64(callee.key), "name": callee.name}
    if layout.loops or any(added):
        leading = [layout.loops + count for count in added + [0] * len(results)]
        attributes["leading"] = ir.DenseI64ArrayAttr.get(leading)
    # A lent key stands for other attributes each time, which a replay would not see.
    is_capturable = callee.fn is not None and _native.is_capturable(callee.fn)
    return jax.ffi.ffi_lowering(
        _TARGETS[is_capturable],
        operand_output_aliases={position: index for index, position in enumerate(layout.mutates)},
        extra_attributes=extra,
    )(context.replace(avals_in=inputs), *operands, **attributes)


def _text(value: object) -> Any:
    return ir.StringAttr.get(str(value))


def _device_count(context: Any) -> int:
    """How many devices XLA may split the call among. Those of a `shard_map` each have their own."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1)


def _split_rank(inputs: Sequence[Any], results: Sequence[Any], layout: Layout, devices: int) -> int:
    """How many leading axes may be split: the first, and more while their copies cost little."""
    if devices == 1 or not all(type(n) is int and n for x in (*inputs, *results) for n in x.shape):
        return 0
    sizes = layout.leading_shape(inputs)

    def size_in_bytes(rank: int) -> int:
        return sum(
            prod(_spread(x.shape, layout, index, sizes[:rank], devices)) * x.dtype.itemsize
            for index, x in enumerate(inputs)
        )

    most = 2 * size_in_bytes(1) + _FEW_BYTES
    return max(rank for rank in range(len(sizes) + 1) if size_in_bytes(rank) <= most)


def _spread(shape: Shape, layout: Layout, index: int, sizes: Shape, devices: int) -> Shape:
    """The shape of input `index` once it has the axes of `sizes`, however XLA splits those."""
    has = layout.leading_rank(index)
    leading = (
        size if axis < has and shape[axis] == size else min(size, devices)
        for axis, size in enumerate(sizes)
    )
    return *leading, *shape[min(has, len(sizes)) :]


def _broadcast(x: Any, shape: Shape, loops: int) -> Any:
    """`x` stretched to `shape`, whose new axes come after the first `loops`."""
    old = ir.RankedTensorType(x.type)
    if tuple(old.shape) == shape:
        return x
    axes = [*range(loops), *range(loops + len(shape) - old.rank, len(shape))]
    return stablehlo.broadcast_in_dim(ir.RankedTensorType.get(shape, old.element_type), x, axes)


def _rule(inputs: Sequence[Shape], results: Sequence[Shape], sizes: Shape) -> Any:
    """Tells Shardy that the leading axes go together, and that no other may be split."""
    factors = list(sizes)

    def factor(axis: int, size: int) -> Any:
        if sizes[axis : axis + 1] != (size,):
            axis = len(factors)
            factors.append(size)
        return sdy.DimMappingAttr.get(factor_indices=[axis])

    operand_mappings, result_mappings = (
        [sdy.TensorMappingAttr.get([factor(*it) for it in enumerate(shape)]) for shape in shapes]
        for shapes in (inputs, results)
    )
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=factors,
        operand_mappings=operand_mappings,
        result_mappings=result_mappings,
        need_replication_factors=list(range(len(sizes), len(factors))),
        is_custom=True,
    )
