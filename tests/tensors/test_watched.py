"""A plain function warns of a tensor that a tape or a tracer is watching, and an op does not."""

import warnings

import dlbridge
import dlbridge_probe as probe
import mlx.core as mx
import pytest
import tensorflow as tf
import torch
from tensors.kinds import OLD_TORCH, skip_if
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("error:.*is watching a tensor")

scale = dlbridge.op(probe.scale_into, lambda x: x, lambda inputs, y, grad, by: scale(grad, by=by))


def jit_trace(f):
    torch.jit._get_trace_graph(lambda x: f(x), (torch.ones(2),))


def dual(f):
    with forward_ad.dual_level():
        f(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def tape(f):
    x = tf.ones(2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        f(x)


def tape_of_a_variable(f):
    variable = tf.Variable([1.0, 2.0])
    with tf.GradientTape():
        f(variable * 2)


def accumulator(f):
    x = tf.ones(2)
    with tf.autodiff.ForwardAccumulator(x, x):
        f(x)


WATCHERS = {
    "make_fx": lambda f: make_fx(lambda x: f(x))(torch.ones(2)),
    "make_fx before dispatch": lambda f: make_fx(lambda x: f(x), pre_dispatch=True)(torch.ones(2)),
    "jit": jit_trace,
    "dual": dual,
    "tape": tape,
    "tape of a variable": tape_of_a_variable,
    "accumulator": accumulator,
    "mx.grad": lambda f: mx.grad(lambda x: f(x).sum())(mx.ones(2)),
    "mx.jvp": lambda f: mx.jvp(f, [mx.ones(2)], [mx.ones(2)]),
}

FORWARD_MODES = "dual", "accumulator", "mx.jvp"

TAKERS = {
    "view": probe.sum_f32,
    "owned": probe.bytes_of,
    "plain function": probe.plain_sum,
    "in a list": lambda x: probe.echo([x]),
    "callback's result": lambda x: probe.fetch_tensors(lambda: x, 1),
}


@pytest.mark.parametrize("taker", TAKERS)
@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_watched_tensor_gets_one_warning_at_its_line(watcher, taker):
    def f(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            take(x + 1)
        seen.extend((it.category, it.filename, "dlbridge.op" in str(it.message)) for it in caught)
        return x * 2

    take, seen = TAKERS[taker], []
    WATCHERS[watcher](f)
    assert seen == [(RuntimeWarning, __file__, True)]


@pytest.mark.parametrize("watcher", WATCHERS)
def test_the_warning_can_be_made_an_error(watcher):
    with pytest.raises(RuntimeWarning, match=r"dlbridge\.op"):
        WATCHERS[watcher](probe.copy_of)


# torch.jit does not tell which tensors it has met.
@pytest.mark.parametrize("watcher", [name for name in WATCHERS if name != "jit"])
def test_a_tensor_that_is_not_watched_gets_none(watcher):
    def f(x):
        assert [probe.sum_f32(constant) for constant in constants] == [2, 2, 2]
        return x * 2

    constants = torch.ones(2), tf.ones(2), mx.ones(2)
    WATCHERS[watcher](f)


@pytest.mark.parametrize(
    ("watcher", "stop"),
    [
        ("dual", lambda x: x.detach()),
        ("tape", lambda x: tf.stop_gradient(x)),
        ("accumulator", lambda x: tf.stop_gradient(x)),
        ("mx.grad", lambda x: mx.stop_gradient(x)),
    ],
)
def test_a_tensor_whose_gradient_is_stopped_gets_none(watcher, stop):
    WATCHERS[watcher](lambda x: x + probe.copy_of(stop(x)))


@pytest.mark.parametrize("shape", [(), (2,), (1, 1, 2)])
def test_a_stopped_mlx_array_gets_none_however_often_it_is_passed(shape):
    def f(x):
        stopped = mx.stop_gradient(x)
        return (x + probe.copy_of(stopped) + probe.copy_of(stopped)).sum()

    mx.grad(f)(mx.ones(shape))


def test_a_mode_that_records_no_graph_gets_none():
    with FlopCounterMode(display=False):
        assert probe.sum_f32(torch.ones(2)) == 2


def test_an_mlx_array_that_has_left_its_transformation_gets_none():
    def f(x):
        kept.append(x * 2)
        mx.eval(kept)
        return x.sum()

    kept = []
    mx.grad(f)(mx.ones(2))
    assert probe.sum_f32(kept[0]) == 4


@pytest.mark.parametrize("watcher", [name for name in WATCHERS if name not in FORWARD_MODES])
def test_an_op_gets_none(watcher):
    skip_if(OLD_TORCH)
    WATCHERS[watcher](lambda x: scale(x, by=3.0))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).sum())(torch.ones(2)),
        lambda f: torch.func.jvp(f, (torch.ones(2),), (torch.ones(2),)),
        lambda f: torch.vmap(f)(torch.ones(2)),
        lambda f: mx.vmap(f)(mx.ones(2)),
        lambda f: mx.compile(f)(mx.ones(2)),
    ],
)
def test_a_transformation_without_values_is_an_error(transform):
    warnings.filterwarnings("ignore", "torch's forward mode is watching")
    with pytest.raises(ValueError, match=r"dlbridge\.op|during function transformations"):
        transform(lambda x: probe.copy_of(x))
