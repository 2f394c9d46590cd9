"""Ops in JAX, as custom calls to a native XLA handler."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _native
from .._py_func import Spec
from .arguments import Attributes
from .definition import Definition, Inputs, is_differentiable, spec_of

TARGET = "dlbridge_op"

for platform, handler in _native.xla_handlers():
    jax.ffi.register_ffi_target(TARGET, handler, platform=platform)

_functions: dict[bytes, Callable[..., object]] = {}


def call(op: Definition, inputs: Inputs, attributes: Attributes) -> Any:
    specs, single = op.output_specs([spec_of(x) for x in inputs], attributes)
    key = _key(op, attributes)
    results = [_result(op, spec) for spec in specs]
    # Under `shard_map`, the outputs vary between devices wherever an input does.
    axes = frozenset().union(*map(_varying_axes, inputs))
    inputs = [_varying(x, axes) for x in inputs]

    def forward(*inputs: Any) -> tuple[Any, ...]:
        # Only `fn` knows which of its axes are batches, so `vmap` has to loop.
        custom_call = jax.ffi.ffi_call(TARGET, results, vmap_method="sequential")
        return tuple(_varying(y, axes) for y in custom_call(*inputs, key=key))

    if not any(isinstance(x, jax.core.Tracer) for x in inputs):
        outputs = forward(*inputs)
    elif any(map(is_differentiable, specs)):
        outputs = _differentiable(op, forward, single, attributes)(*inputs)
    else:
        outputs = forward(*jax.lax.stop_gradient(inputs))
    return outputs[0] if single else outputs


def _key(op: Definition, attributes: Attributes) -> np.int64:
    """The number by which a program calls `fn` with these attributes.

    It comes from what they are, not from the order of their first use. So a program from a cache
    or a file finds the same function in another process, or else none.
    """
    identity = op.identity
    if _functions.setdefault(identity, op.fn) is not op.fn:  # a namesake, as after a reload
        identity = op.token.encode()
    digest = hashlib.sha256(identity + repr(sorted(attributes.items())).encode()).digest()
    key = int.from_bytes(digest[:8], "little", signed=True)
    _native.xla_bind(key, op.fn, attributes)
    return np.int64(key)


def _result(op: Definition, spec: Spec) -> Any:
    name = str(spec.dtype)
    try:
        dtype = jnp.dtype(name)
    except TypeError:
        raise TypeError(f"{op.__name__}(): `out` asks for {name}, which JAX lacks") from None
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(
            f"{op.__name__}(): `out` asks for {name}, which JAX would narrow; set jax_enable_x64"
        )
    return jax.ShapeDtypeStruct(spec.shape, dtype)


def _varying_axes(x: Any) -> frozenset[Any]:
    aval = getattr(x, "aval", None)
    manual = getattr(aval, "manual_axis_type", None)
    return frozenset(manual.varying if manual else getattr(aval, "vma", ()))


def _varying(x: Any, axes: frozenset[Any]) -> Any:
    missing = axes - _varying_axes(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def _differentiable(
    op: Definition, forward: Callable[..., Any], single: bool, attributes: Attributes
) -> Any:
    function = jax.custom_vjp(forward)

    def remember(*inputs: Any) -> Any:
        outputs = function(*inputs)  # not `forward`, so that it has a gradient too
        return outputs, (inputs, outputs)

    def backward(residuals: Any, grads: Inputs) -> tuple[Any, ...]:
        # JAX lets NumPy arrays and Python scalars stand for its own here.
        inputs, outputs = jax.tree.map(jnp.asarray, residuals)
        # Its complex gradients are the conjugates of torch's and TensorFlow's.
        grads = [None if grad.dtype == jax.dtypes.float0 else _conjugate(grad) for grad in grads]
        gradients = op.gradients(inputs, outputs, grads, single, attributes)
        return tuple(
            None if gradient is None else _conjugate(gradient).astype(x.dtype)
            for x, gradient in zip(inputs, gradients, strict=True)
        )

    function.defvjp(remember, backward)
    return function


def _conjugate(x: Any) -> Any:
    return jnp.conj(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
