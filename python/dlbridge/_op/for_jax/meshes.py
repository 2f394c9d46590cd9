"""What JAX's types say about devices: explicit shardings, and what varies under `shard_map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .layout import Layout, Shape

type_of = jax.typeof


def varying_alike(inputs: Sequence[Any]) -> list[Any]:
    axes = frozenset().union(*(_varying_axes(type_of(x)) for x in inputs))
    return [_varying(x, axes) for x in inputs] if axes else list(inputs)


def plain(x: Any) -> Any:
    """`x` without the marks of a delayed sum, which its gradient would have to match."""
    now = type_of(x)
    return _resharded(x, now.sharding.mesh, _spec(now))


def typed_as(wanted: Any, x: Any) -> Any:
    """`x` with the dtype and placement of the type `wanted`, as a gradient must have."""
    x = _varying(x.astype(wanted.dtype), _varying_axes(wanted))
    return _resharded(x, _mesh([wanted, type_of(x)]), _spec(wanted))


def result_type(inputs: Sequence[Any], layout: Layout, index: int, shape: Shape, dtype: Any) -> Any:
    """A result is split along the leading axes, and along others as an input of its shape is."""
    if index < len(layout.mutates):
        spec = _spec(inputs[layout.mutates[index]])
    else:
        spec = _leading_spec(inputs, layout)
        twins = (_spec(x) for x in inputs if x.shape == shape and any(_spec(x)))
        for entry in next(twins, [None] * len(shape))[len(spec) :]:
            spec.append(_unless_used(entry, spec))
    sharding = NamedSharding(_mesh(inputs), PartitionSpec(*spec))
    return inputs[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def is_explicit(inputs: Sequence[Any]) -> bool:
    """Whether the types alone tell how the inputs are split."""
    mesh = _mesh(inputs)
    return not mesh.auto_axes and any(mesh.shape[name] > 1 for name in mesh.explicit_axes)


def on_each_device(
    each: Callable[..., Any], layout: Layout, results: Sequence[Any], *inputs: Any
) -> list[Any]:
    """Gives `each` its device's examples. Any other axis that is split is gathered first."""
    types = [type_of(x) for x in inputs]
    mesh, leading, sizes = _mesh(types), _leading_spec(types, layout), layout.leading_shape(types)
    specs = [
        [leading[at] if x.shape[at] == sizes[at] else None for at in range(layout.leading_rank(i))]
        for i, x in enumerate(types)
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        outputs = jax.shard_map(
            each,
            mesh=mesh,
            in_specs=tuple(PartitionSpec(*spec) for spec in specs),
            out_specs=PartitionSpec(*leading),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*(_resharded(x, mesh, spec) for x, spec in zip(inputs, specs, strict=True)))
        return [_resharded(y, mesh, _spec(it)) for y, it in zip(outputs, results, strict=True)]


def _leading_spec(inputs: Sequence[Any], layout: Layout) -> list[Any]:
    """Each leading axis is split as it is in the first input that splits it."""
    spec: list[Any] = [None] * (layout.loops + layout.rank)
    for index, x in enumerate(inputs):
        for axis, entry in enumerate(_spec(x)[: layout.leading_rank(index)]):
            spec[axis] = spec[axis] or _unless_used(entry, spec)
    return spec


def _unless_used(entry: Any, spec: Sequence[Any]) -> Any:
    """An axis of the mesh can split only one axis of a tensor."""

    def names(entry: Any) -> set[Any]:
        return set(entry) if isinstance(entry, tuple) else {entry} - {None}

    return None if any(names(entry) & names(other) for other in spec) else entry


def _mesh(types: Sequence[Any]) -> Any:
    meshes = (it.sharding.mesh for it in types if not it.sharding.mesh.empty)
    return next(meshes, types[0].sharding.mesh)


def _spec(array_type: Any) -> list[Any]:
    spec = array_type.sharding.spec
    entries = list(getattr(spec, "partitions", spec))
    return entries + [None] * (array_type.ndim - len(entries))


def _resharded(x: Any, mesh: Any, spec: list[Any]) -> Any:
    now = type_of(x)
    spec = spec + [None] * (now.ndim - len(spec))
    is_plain = not any(getattr(now.sharding.spec, it, None) for it in ("reduced", "unreduced"))
    if is_plain and _spec(now) == spec:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))


def _varying_axes(array_type: Any) -> frozenset[Any]:
    manual = getattr(array_type, "manual_axis_type", None)
    return frozenset(manual.varying if manual else getattr(array_type, "vma", ()))


def _varying(x: Any, axes: frozenset[Any]) -> Any:
    missing = axes - _varying_axes(type_of(x))
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x
