"""Ops under JAX's transforms, through the native XLA handler."""

import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from op import ops
from support import run_python

STATUSES = """CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS
PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL
UNAVAILABLE DATA_LOSS UNAUTHENTICATED""".split()  # noqa: SIM905
DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 complex128 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz
float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split()  # noqa: SIM905


def steps(*shape):
    return jnp.arange(1.0, np.prod(shape) + 1).reshape(shape)


def test_a_traced_attribute_is_told_to_be_static():
    with pytest.raises(TypeError, match=r"attribute 'by' .* static_argnames"):
        jax.jit(ops.scale)(steps(2), by=2.0)
    assert jax.jit(ops.scale, static_argnames="by")(steps(2), by=2.0).tolist() == [2, 4]


def test_a_backward_with_the_wrong_parameters_is_named():
    op = dlbridge.op(probe.double_into, ops.same, backward=lambda context, grad: grad)
    with pytest.raises(TypeError, match=r"double_into\(\): `backward` gets .* 3 were given"):
        jax.grad(lambda x: op(x).sum())(steps(2))


def test_no_python_runs_in_a_jitted_call():
    f = jax.jit(lambda x: jax.lax.fori_loop(0, 10, lambda _, x: ops.double(x), x))
    x, frames = steps(2), []
    f(x).block_until_ready()
    assert "callback" not in f.lower(x).as_text()
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    y = f(x)
    sys.setprofile(None)
    assert (y.tolist(), frames) == ([1024, 2048], [])


def test_scan_and_its_gradient():
    def f(x):
        return jax.lax.scan(lambda x, _: (ops.square(x), x), x, length=2)[0].sum()

    assert jax.jit(jax.grad(f))(steps(2)).tolist() == [4, 32]


def test_vmap_calls_the_function_once_per_example():
    x, y = steps(2, 3, 4), steps(2, 4)
    assert_allclose(jax.vmap(ops.row_sums, in_axes=1)(x), x.sum(2).T)
    mapped = jax.vmap(ops.product_and_sum, in_axes=(1, None), out_axes=1)
    assert_allclose(mapped(x, y), (x * y[:, None], x + y[:, None]))
    assert_allclose(jax.grad(lambda y: mapped(x, y)[0].sum())(y), x.sum(1))
    assert_allclose(jax.vmap(jax.grad(lambda x: ops.square(x).sum()))(x), 2 * x)
    assert jax.vmap(ops.row_sums)(jnp.ones((0, 3, 4))).shape == (0, 3)


def test_a_transposed_operand_arrives_in_c_order():
    x = steps(3, 4)
    assert_allclose(jax.jit(lambda x: ops.row_sums(x.T))(x), x.sum(0))


@pytest.mark.parametrize(
    "f",
    [ops.square_by_output, lambda x: ops.scale(x, by=3), lambda x: ops.product_and_sum(x, x * x)],
)
def test_check_grads(f):
    with jax.enable_x64(True):
        check_grads(f, (steps(2, 3),), order=2, modes=["rev"])


def test_remat_a_scalar_and_a_stopped_gradient():
    assert jax.grad(jax.checkpoint(ops.square))(3.0) == 6
    assert jax.grad(lambda x: x * jax.lax.stop_gradient(ops.no_backward(x)))(3.0) == 6


def test_forward_mode_is_refused():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(ops.double, (steps(2),), (steps(2),))


def test_every_dtype_of_whole_bytes_arrives():
    with jax.enable_x64(True):
        inputs = [jax.device_put(np.ones(2, jnp.dtype(name))) for name in DTYPES]
        described = jax.jit(lambda inputs: [ops.describe(x) for x in inputs])(inputs)
    assert [ops.text_of(text).split()[0] for text in described] == DTYPES
    with pytest.raises(Exception, match=r"UNIMPLEMENTED: .* numbers of whole bytes"):
        ops.describe(jnp.ones(2, jnp.int4)).block_until_ready()


def test_an_output_is_not_narrowed():
    op = dlbridge.op(probe.scale_into, lambda x: dlbridge.Spec("float64", x.shape))
    with pytest.raises(TypeError, match="float64, which JAX would narrow; set jax_enable_x64"):
        op(steps(2))


def test_a_symbolic_shape():
    [rows] = jax.export.symbolic_shape("rows")
    allowed = [jax.export.DisabledSafetyCheck.custom_call("dlbridge_op")]
    export = jax.export.export(jax.jit(ops.row_sums), disabled_checks=allowed)
    exported = export(jax.ShapeDtypeStruct((rows, 2), "float32"))
    assert exported.call(steps(3, 2)).tolist() == [3, 7, 11]


@pytest.mark.parametrize(("code", "status"), list(enumerate(STATUSES, 1)))
def test_an_error_keeps_its_status_message_and_cause(code, status):
    message = rf"{status}: RuntimeError: the kernel\\0failed\nCaused by ValueError: why"
    with pytest.raises(Exception, match=message):
        jax.jit(lambda x: ops.fail(x, code=code))(steps(2)).block_until_ready()


def test_a_panic_and_an_interrupt_become_statuses():
    def interrupt(x, out):
        raise KeyboardInterrupt

    with pytest.raises(Exception, match="INTERNAL: PanicError: the kernel panicked"):
        jax.jit(ops.fail)(steps(2)).block_until_ready()
    with pytest.raises(Exception, match="CANCELLED: KeyboardInterrupt"):
        jax.jit(dlbridge.op(interrupt, ops.same))(steps(2)).block_until_ready()


def test_a_forged_custom_call_is_refused():
    ops.double(x := steps(2))
    for attributes, message in [
        ({}, "INVALID_ARGUMENT: .* must be an int64 key"),
        ({"key": "text"}, "INVALID_ARGUMENT"),
        ({"key": np.int8(1)}, "INVALID_ARGUMENT"),
        ({"key": np.int64(2)}, "NOT_FOUND: .* has not traced"),
    ]:
        with pytest.raises(Exception, match=message):
            jax.ffi.ffi_call("dlbridge_op", x)(x, **attributes).block_until_ready()


@pytest.mark.parametrize("leading", [[1], [0, 1], [2, 1], [1, 2], [-1, 0]])
def test_leading_axes_that_do_not_fit_are_refused(leading):
    text = jax.jit(ops.double).lower(x := steps(2)).as_text()
    key = np.int64(re.search(r"key = (-?\d+)", text)[1])
    call = jax.ffi.ffi_call("dlbridge_op", x)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT: .* do not fit its buffers"):
        call(x, key=key, leading=np.int64(leading)).block_until_ready()


def test_an_executable_outlives_its_op_and_function():
    def compile_filling(value):
        op = dlbridge.op(lambda x, out: np.from_dlpack(out).fill(value), ops.same)
        return jax.jit(op).lower(steps(1)).compile()

    executables = [compile_filling(value) for value in range(3)]
    jax.clear_caches()
    gc.collect()
    assert [f(steps(1)).item() for f in executables] == [0, 1, 2]


def test_threads_share_an_input_and_an_executable():
    f = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: ops.product_and_sum(x, y)[1], x))
    x = jnp.ones(10_000)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: f(x).mean().item(), range(8))) == {201}


def recording(shapes, **options):
    def add_into(x, y, out):
        shapes.append((x.shape, y.shape))
        np.from_dlpack(out)[...] = np.from_dlpack(x) + np.from_dlpack(y)

    return dlbridge.op(add_into, lambda x, y: x, lambda _, y, grad: (grad, grad), **options)


def test_vmap_of_a_batched_op_is_one_call():
    shapes, x, y = [], steps(2, 3, 4), steps(3, 4)
    add = recording(shapes, batched=True)
    nested = jax.vmap(jax.vmap(add), in_axes=(0, None))
    assert_allclose(nested(x, y), x + y)
    assert_allclose(jax.jit(jax.grad(lambda y: (nested(x, y) ** 2).sum()))(y), 2 * (x + y).sum(0))
    assert shapes == [((2, 3, 4), (2, 3, 4))] * 2


def test_vmap_loops_only_over_what_the_examples_share():
    x, weights = steps(2, 3, 4), steps(5, 4)
    by_rows, by_weights = partial(jax.vmap, in_axes=(1, None)), partial(jax.vmap, in_axes=(None, 0))
    assert "leading" not in jax.jit(by_rows(ops.weigh)).lower(x, weights[0]).as_text()
    for first, second in (by_rows, by_weights), (by_weights, by_rows):
        results = (first(second(f))(x, weights) for f in (ops.weigh, jnp.multiply))
        assert_allclose(*results)


@pytest.fixture
def compilations():
    events = []

    def listener(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


def test_eager_calls_compile_once_whatever_their_attributes(compilations):
    x = steps(2, 3)

    def step(by):
        scale = partial(ops.scale, by=by)
        for y in scale(x), jax.vmap(scale)(x), jax.grad(lambda x: (scale(x) * x).sum() / 2)(x):
            assert_allclose(y, by * np.asarray(x))
        assert ops.text_of(ops.describe(x, value=f"step {by}")).endswith(f"step {by}'")

    step(0.5)
    compilations.clear()
    for by in range(1, 50):
        step(by + 0.5)
    assert compilations == []
    assert jax.jit(partial(ops.scale, by=-1.5))(x)[0, 0] == -1.5


def test_equal_ops_share_an_executable(compilations):
    for fn in probe.twice_into, lambda x, out: None:
        dlbridge.op(fn, lambda x: x)(x := steps(2))
        compilations.clear()
        dlbridge.op(fn, lambda x: x)(x)
        assert compilations == []


def test_eager_calls_of_threads_and_after_errors_keep_their_own_attributes():
    x = jnp.ones(100_000)
    with pytest.raises(Exception, match=r"NOT_FOUND: .*\n.*\nIn the op fail_into\(\)"):
        ops.fail(x, code=5).block_until_ready()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda by: ops.scale(x, by=by), range(40)))
    assert [np.asarray(y)[-1] for y in results] == list(range(40))
    with jax.disable_jit():
        assert ops.scale(x, by=3)[0] == 3
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="dlbridge_op"):
        ops.scale(x, by=float("nan"))


def test_saves_decides_what_stays_alive():
    for saves, count in ("both", 2), ("inputs", 1), ("output", 1), ("none", 0):
        op = dlbridge.op(probe.twice_into, backward=lambda _, y, grad: 2 * grad, saves=saves)
        _, pull_back = jax.vjp(op, steps(2))
        assert (len(jax.tree.leaves(pull_back)), pull_back(steps(2))[0].tolist()) == (count, [2, 4])


def test_a_mutated_input_comes_back_as_a_result():
    def python_step(weight, gradient):
        np.from_dlpack(weight)[...] -= np.from_dlpack(gradient)

    weight, gradient = steps(2), steps(3, 2)
    for step in ops.step, dlbridge.op(python_step, mutates=[0]):
        assert step(weight, weight).tolist() == [0, 0]
        assert_allclose(jax.vmap(step, in_axes=(None, 0))(weight, gradient), weight - gradient)
    total, before = jax.jit(lambda total: jax.lax.scan(ops.tally, total, gradient))(weight)
    assert (total.tolist(), before[-1].tolist(), weight.tolist()) == ([10, 14], [5, 8], [1, 2])
    with pytest.raises(NotImplementedError, match=r"step_in_place\(\) cannot be differentiated"):
        jax.grad(lambda x: ops.step(x, weight).sum())(weight)


def test_a_donated_input_is_mutated_where_it_lies():
    weight, step = steps(1000) + 0, jax.jit(ops.step, donate_argnums=0)
    address = weight.unsafe_buffer_pointer()
    assert "copy" not in step.lower(weight, weight).compile().as_text().partition("ENTRY")[2]
    weight = step(weight, jnp.ones(1000))
    assert (weight.unsafe_buffer_pointer(), weight[1]) == (address, 1)


def test_autocast_applies_to_half_precision():
    op = dlbridge.op(probe.weigh_into, backward=ops.weigh.parts[2], autocast="float32")
    y, pull_back = jax.vjp(op, x := steps(2).astype("bfloat16"), steps(2))
    assert [it.dtype for it in (y, *pull_back(y))] == ["float32", x.dtype, "float32"]


def test_an_object_that_stands_for_an_array():
    class Parameter:
        def __init__(self, value):
            self.value = value

        def __jax_array__(self):
            return self.value

    assert jax.grad(lambda x: ops.square(Parameter(x)).sum())(steps(2)).tolist() == [2, 4]


def test_backward_reads_python_values_as_a_custom_vjp_does():
    factor = [1]
    op = dlbridge.op(probe.double_into, ops.same, lambda _, y, grad: factor[0] * grad)
    for factor[0] in 2, 3:
        for staged in jax.jit, lambda f: f:
            assert staged(jax.grad(lambda x: op(x).sum()))(steps(1)) == factor[0]


def test_a_symbolic_batch_under_vmap():
    allowed = [jax.export.DisabledSafetyCheck.custom_call("dlbridge_op")]
    f = jax.jit(jax.vmap(jax.grad(lambda x, w: ops.weigh(x, w).sum(), 1), in_axes=(None, 0)))
    shapes = jax.export.symbolic_args_specs((steps(1, 1), steps(1, 1)), ("n, d", "k, d"))
    exported = jax.export.export(f, disabled_checks=allowed)(*shapes)
    assert exported.call(steps(3, 2), steps(2, 2)).tolist() == [[9, 12]] * 2
    exported = jax.export.export(jax.jit(jax.vmap(ops.square)), disabled_checks=allowed)(shapes[0])
    assert exported.call(steps(2, 1)).tolist() == [[1], [4]]


def run_jax(code, **env):
    start = "import dlbridge, dlbridge_probe as probe, jax, jax.numpy as jnp, numpy as np\n"
    return run_python(start + code, timeout=300, env=env).stdout


def test_caches_and_saved_programs_find_the_right_function_or_none(tmp_path):
    code = f"""
import os, pathlib
from jax.experimental import serialize_executable
import pickle
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
first = os.environ["ORDER"] == "first"
fill = lambda x, out: np.from_dlpack(out).fill(7 if first else 8)
cases = [(probe.square_into, {{}}, 25), (fill, {{}}, 7 if first else 8)]
cases += [(probe.scale_into, {{"by": by}}, 5 * by) for by in (2, 3)]
x = jax.device_put(np.float32(5))
saved = pathlib.Path({str(tmp_path)!r}, "saved")
for fn, attributes, expected in cases if first else cases[::-1]:
    op = dlbridge.op(fn, lambda x: x)
    f = jax.jit(lambda x: op(x, **attributes)).lower(x).compile()
    assert f(x).item() == expected
    if first and fn is fill:
        saved.write_bytes(pickle.dumps(serialize_executable.serialize(f)))
print(sum(hits))
try:
    print(serialize_executable.deserialize_and_load(*pickle.loads(saved.read_bytes()))(x).item())
except Exception as error:
    print(str(error).split(":")[0])
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_jax(code, ORDER="first", **cache).split() == ["0", "7.0"]
    assert run_jax(code, ORDER="second", **cache).split() == ["3", "NOT_FOUND"]


def test_batch_axes_stay_sharded_on_every_kind_of_mesh():
    run_python(Path(__file__).with_name("on_meshes.py").read_text(), timeout=300)


def test_several_devices_and_an_exit_with_calls_in_flight():
    code = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
multiply = dlbridge.op(
    probe.product_and_sum_into,
    lambda x, y: (x, x),
    lambda inputs, ys, grads: tuple(grads[0] * x + grads[1] for x in inputs[::-1]),
)
mesh = Mesh(jax.devices(), ["rows"])
x, weight = jnp.arange(4.0), jnp.float32([10, 20])
spread = jax.device_put(x, NamedSharding(mesh, P("rows")))
assert jax.jit(multiply)(spread, spread)[0].tolist() == [0, 1, 4, 9]
assert multiply(*[jax.device_put(x, jax.devices()[1])] * 2)[0].device == jax.devices()[1]

def total(x, weight):
    return jax.lax.psum(multiply(x, weight)[0].sum(), "rows")

total = jax.shard_map(total, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P())
value, gradient = jax.jit(jax.value_and_grad(total, 1))(x, weight)
assert (value.item(), gradient.tolist()) == (100, [2, 4])

slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, x: multiply(x, x)[0], x))
in_flight = [slow(jnp.ones(100_000)) for _ in range(3)]
"""
    run_jax(code, JAX_NUM_CPU_DEVICES="2")


@pytest.mark.parametrize(
    "message", ["no", "x is to be written but overlaps y", "refuse_into() takes at most 1"]
)
def test_a_kernel_that_raises_a_type_error_runs_once_and_keeps_its_words(message):
    runs = []
    dlbridge.register_global_func("test.witness", lambda: runs.append(1))
    refuse = dlbridge.op(probe.refuse_into, ops.same)
    try:
        with pytest.raises(Exception, match=f"TypeError: {re.escape(message)}(?!;)"):
            jax.jit(lambda x: refuse(x, witness="test.witness", message=message))(steps(2)).tolist()
    finally:
        dlbridge.remove_global_func("test.witness")
    assert runs == [1]
