"""Ops in JAX, as custom calls to a native XLA handler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._py_func import Spec
from .. import immutable
from ..arguments import Attributes
from ..definition import Definition, Inputs, is_differentiable, spec_of
from . import meshes
from .callee import Callee
from .layout import Layout
from .primitive import primitive


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    inputs = immutable.autocast(op, inputs, spec_of, lambda x, dtype: x.astype(dtype))
    given = [spec_of(x) for x in inputs]
    outputs, single = op.output_specs(given, attributes)
    specs = immutable.result_specs(op, given, outputs)
    callee, layout = Callee.of(op, attributes), _layout(op, given, specs, attributes)

    def forward(*inputs: Any) -> tuple[Any, ...]:
        return tuple(primitive.bind(*inputs, callee=callee, layout=layout))

    # Under `shard_map`, the outputs vary between devices wherever an input does.
    inputs = meshes.varying_alike(inputs)
    if not any(isinstance(x, jax.core.Tracer) for x in inputs):
        results = forward(*inputs)
    elif any(map(is_differentiable, specs)):
        inputs = [meshes.plain(x) for x in inputs]
        results = _differentiable(op, forward, inputs, specs, single, attributes)(*inputs)
    else:
        results = forward(*jax.lax.stop_gradient(inputs))
    return immutable.returned(op, results, single)


def operand(value: Any, beside: Any) -> Any:
    """A NumPy array or a number as JAX's own ops would take it."""
    if type(value) in (bool, int, float, complex):
        return jnp.asarray(value, jnp.result_type(beside, value))
    return jnp.asarray(value)


def _layout(
    op: Definition, inputs: Sequence[Spec], results: Sequence[Spec], attributes: Attributes
) -> Layout:
    batched = op.batched_inputs(len(inputs))
    if batched is not None and not all(batched[index] for index in op.mutates):
        batched = None  # all examples would write to one tensor
    rank = 0 if batched is None else op.batch_rank(inputs, attributes)
    return Layout(
        loops=0,
        rank=rank,
        batched=tuple(batched or [False] * len(inputs)),
        mutates=op.mutates,
        results=tuple((tuple(it.shape or ())[rank:], _dtype(op, it)) for it in results),
    )


def _dtype(op: Definition, spec: Spec) -> Any:
    name = str(spec.dtype)
    try:
        dtype = jnp.dtype(name)
    except TypeError:
        raise TypeError(f"{op.__name__}(): `out` asks for {name}, which JAX lacks") from None
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(
            f"{op.__name__}(): `out` asks for {name}, which JAX would narrow; set jax_enable_x64"
        )
    return dtype


def _differentiable(
    op: Definition,
    forward: Callable[..., Any],
    inputs: Inputs,
    output_specs: Sequence[Spec],
    single: bool,
    attributes: Attributes,
) -> Any:
    function = jax.custom_vjp(forward)
    types = [meshes.type_of(x) for x in inputs]

    def remember(*inputs: Any) -> Any:
        outputs = function(*inputs)  # not `forward`, so that it has a gradient too
        return outputs, (inputs if op.saves_inputs else (), outputs if op.saves_output else ())

    def backward(residuals: Any, grads: Inputs) -> tuple[Any, ...]:
        # JAX lets NumPy arrays and Python scalars stand for its own here.
        inputs, outputs = jax.tree.map(jnp.asarray, residuals)
        inputs, outputs = inputs or [spec_of(it) for it in types], outputs or output_specs
        # Its complex gradients are the conjugates of torch's and TensorFlow's.
        grads = [None if grad.dtype == jax.dtypes.float0 else _conjugate(grad) for grad in grads]
        gradients = op.gradients(inputs, outputs, grads, single, attributes)
        return tuple(
            None if gradient is None else meshes.typed_as(wanted, _conjugate(gradient))
            for wanted, gradient in zip(types, gradients, strict=True)
        )

    function.defvjp(remember, backward)
    return function


def _conjugate(x: Any) -> Any:
    return jnp.conj(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
