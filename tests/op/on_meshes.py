"""Ops on four CPU devices. `test_jax.py` runs this file, since a process picks that number once."""

import re

import dlbridge
import dlbridge_probe as probe
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

jax.config.update("jax_num_cpu_devices", 4)

X = np.arange(8 * 4 * 6, dtype=np.float32).reshape(8, 4, 6) / 100
W = np.arange(6, dtype=np.float32)


def weigh_backward(inputs, y, grad):
    return weigh(grad, inputs[1]), (grad * inputs[0]).sum(tuple(range(grad.ndim - 1)))


def running_sum_into(x, out):
    np.from_dlpack(out)[...] = np.from_dlpack(x).cumsum(0)


weigh = dlbridge.op(probe.weigh_into, backward=weigh_backward)
scale = dlbridge.op(
    probe.scale_into, lambda x: x, lambda _, y, grad, by: scale(grad, by=by), batched=True
)
multiply = dlbridge.op(
    probe.product_and_sum_into,
    lambda x, y: (x, x),
    lambda inputs, ys, grads: tuple(multiply(grads[0], x)[0] + grads[1] for x in inputs[::-1]),
)
running_sum = dlbridge.op(running_sum_into, lambda x: x, lambda _, y, g: 0 * y + 1)
step = dlbridge.op(probe.step_in_place, mutates=[0], batched=True)


def on(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def check(f, reference, *arguments, shapes=None):
    """Compares values and gradients. `shapes` is what a device's kernels must get, ungathered."""

    def with_gradients(f):
        positions = tuple(range(len(arguments)))
        return jax.jit(jax.value_and_grad(lambda *xs: (f(*xs) ** 2).sum(), positions))

    compiled = with_gradients(f).lower(*arguments).compile()
    results = compiled(*arguments), with_gradients(reference)(*arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), *results)
    if shapes:
        text = compiled.as_text()
        assert not re.search("all-gather|all-to-all|collective-permute", text), text
        calls = re.findall(r"operand_layout_constraints=\{f32\[([\d,]*)\]", text)
        assert calls == [shapes] * 2, calls


for kind in AxisType.Explicit, AxisType.Auto:
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    rows, grid, w = on(mesh, X, ("a", "b")), on(mesh, X, "a", "b"), on(mesh, W)
    with jax.set_mesh(mesh):
        check(lambda x: scale(x, by=3), lambda x: 3 * x, rows, shapes="2,4,6")
        check(weigh, jnp.multiply, rows, w, shapes="2,4,6")
        check(weigh, jnp.multiply, grid, w, shapes="4,2,6")
        # The axis of a `vmap` is split for any op, and what is not mapped is shared.
        each = jax.vmap(lambda x, y: multiply(x, y)[0], (0, None))
        check(jax.vmap(each, (0, None)), jnp.multiply, grid, w)
        check(each, jnp.multiply, rows, on(mesh, X[0]))
        assert "all-gather" not in jax.jit(each).lower(rows, X[0]).compile().as_text()
        # Any other axis is gathered.
        check(weigh, jnp.multiply, on(mesh, X, "a", None, "b"), on(mesh, W, "b"))
        assert_allclose(jax.jit(running_sum)(grid), X.cumsum(0), rtol=1e-6)
        assert jax.grad(lambda x: running_sum(x).sum())(grid).shape == X.shape

        stepped = jax.jit(step, donate_argnums=0).lower(rows, rows).compile()
        assert "all-gather" not in stepped.as_text()
        assert_allclose(stepped(on(mesh, X, ("a", "b")), on(mesh, 3 * X, ("a", "b"))), -2 * X, 1e-6)

    # Eager calls need no mesh to be set, and leave their results where they are.
    for by in 1, 2:
        y = scale(rows, by=by)
        assert_allclose(y, by * X)
        assert y.sharding.is_equivalent_to(rows.sharding, 3)

    by_hand = jax.shard_map(weigh, mesh=mesh, in_specs=(P("a", "b"), P()), out_specs=P("a", "b"))
    with jax.set_mesh(mesh):
        check(by_hand, jnp.multiply, grid, w, shapes="4,2,6")
        partly = jax.shard_map(weigh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
        check(partly, jnp.multiply, grid, w, shapes="4,2,6")

# XLA may split an axis unevenly, and each device still needs the shared input.
uneven = jax.jit(lambda x, w: jax.lax.with_sharding_constraint(weigh(x, w), rows.sharding) + 1)
assert_allclose(uneven(on(mesh, X[:6]), w), X[:6] * W + 1, rtol=1e-6)

allowed = [jax.export.DisabledSafetyCheck.custom_call("dlbridge_op")]
saved = jax.export.export(jax.jit(weigh), disabled_checks=allowed)(rows, w).serialize()
assert_allclose(jax.export.deserialize(saved).call(rows, w), X * W)

explicit = jax.make_mesh((4,), ("a",), axis_types=(AxisType.Explicit,))
with jax.set_mesh(explicit):
    delayed = jax.device_put(W, P(reduced={"a"}))
    gradient = jax.jit(jax.grad(lambda w, x: weigh(x, w).sum()))(delayed, on(explicit, X, "a"))
    assert_allclose(jax.sharding.reshard(gradient, P()), X.sum((0, 1)), rtol=1e-5)

mixed = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit, AxisType.Auto))
with jax.set_mesh(mixed):
    check(weigh, jnp.multiply, on(mixed, X, "a", "b"), on(mixed, W), shapes="4,2,6")
