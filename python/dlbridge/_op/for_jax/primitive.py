"""The primitive behind every op: its type, its eager call and its rule for `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from . import custom_call, meshes
from .callee import Callee
from .layout import Layout

primitive = Primitive("dlbridge_op")
primitive.multiple_results = True


def _result_types(*inputs: Any, callee: Callee, layout: Layout) -> list[Any]:
    leading = layout.leading_shape(inputs)
    return [
        meshes.result_type(inputs, layout, index, (*leading, *shape), dtype)
        for index, (shape, dtype) in enumerate(layout.results)
    ]


def _run(*inputs: Any, callee: Callee, layout: Layout) -> Any:
    """An eager call. Attributes that changed at each step would each need a compilation."""
    # Lending waits for the results, which would leave an accelerator idle between calls.
    if not callee.attributes or (callee.is_kept() and jax.default_backend() != "cpu"):
        return _execute(callee, layout, inputs)
    with callee.lent() as stand_in:
        try:
            results = _execute(stand_in, layout, inputs)
        except Exception as error:
            if jax.device_count() > 1:  # on the others, the call may not have ended
                raise
            failure = error
        else:
            # As in any eager call, a failure that comes this late is raised when a result is read.
            for shard in _shards(results[-1]):
                with suppress(Exception):
                    shard.block_until_ready()
            return results
    raise failure


def _shards(x: Any) -> list[Any]:
    return [x] if jax.device_count() == 1 else [shard.data for shard in x.addressable_shards]


def _execute(callee: Callee, layout: Layout, inputs: Sequence[Any]) -> Any:
    with jax.disable_jit(False):
        return _jitted(callee, layout)(*inputs)


@lru_cache(maxsize=1024)
def _jitted(callee: Callee, layout: Layout) -> Any:
    def dlbridge_op(*inputs: Any) -> Any:
        return primitive.bind(*inputs, callee=callee, layout=layout)

    # Or `jax.debug_nans` would look for the NaN by calling this again, for ever.
    vars(dlbridge_op)["_apply_primitive"] = True
    return jax.jit(dlbridge_op)


def _mapped(
    inputs: Sequence[Any], axes: Sequence[int | None], *, callee: Callee, layout: Layout
) -> tuple[Any, list[int]]:
    """One more batch axis if the kernel takes it, and otherwise one more loop in the handler."""
    mapped = [index for index, axis in enumerate(axes) if axis is not None]
    size = inputs[mapped[0]].shape[axes[mapped[0]]]
    loops = not all(layout.batched[index] for index in mapped)
    at = 0 if loops else layout.loops

    def arranged(index: int, x: Any) -> Any:
        if (axis := axes[index]) is not None:
            return jnp.moveaxis(x, axis, at)
        if not (loops or layout.batched[index]):
            return x
        x = jnp.expand_dims(x, at)
        if loops and index not in layout.mutates:
            return x
        return jnp.broadcast_to(x, (*x.shape[:at], size, *x.shape[at + 1 :]))

    inputs = meshes.varying_alike([arranged(*each) for each in enumerate(inputs)])
    more = layout._replace(loops=layout.loops + loops, rank=layout.rank + (not loops))
    return primitive.bind(*inputs, callee=callee, layout=more), [at] * len(layout.results)


def _lowered(context: Any, *operands: Any, callee: Callee, layout: Layout) -> Any:
    if not meshes.is_explicit(context.avals_in):
        return custom_call.lowered(context, operands, callee, layout)
    each = partial(primitive.bind, callee=callee, layout=layout)
    split = partial(meshes.on_each_device, each, layout, context.avals_out)
    return mlir.lower_fun(split, multiple_results=True)(context, *operands)


primitive.def_abstract_eval(_result_types)
primitive.def_impl(_run)
batching.primitive_batchers[primitive] = _mapped
mlir.register_lowering(primitive, _lowered)
