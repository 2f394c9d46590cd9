"""`saves`, `batched`, `mutates` and `autocast` in torch, and the inputs that torch's ops take."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from dlbridge import Spec
from op import ops
from op.hosts import Torch
from op.test_torch import leaf, operator_calls, pytestmark  # noqa: F401
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

compiled = Torch().compiled


class Calling(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, *inputs):
        return self.f(*inputs)


def exported(f, *inputs):
    return torch.export.export(Calling(f), tuple(x.detach().clone() for x in inputs)).module()


@pytest.mark.parametrize("saves", ["both", "inputs", "output", "none"])
def test_backward_gets_what_is_saved_and_nothing_else_is_kept(saves):
    seen = []

    def backward(inputs, output, grad):
        seen.extend([inputs is not None, output is not None])
        return (2 * grad,)

    x = leaf(2) * 1
    y = dlbridge.op(probe.twice_into, backward=backward, saves=saves)(x)
    loss, storages = y.sum(), [weakref.ref(it.untyped_storage()) for it in (x, y)]
    del x, y
    kept = [storage() is not None for storage in storages]
    loss.backward()
    assert seen == kept == [saves in ("both", "inputs"), saves in ("both", "output")]


def test_an_in_place_layer_may_follow_unless_the_output_is_saved():
    square = dlbridge.op(probe.square_into, ops.same, ops.square.backward.function, saves="inputs")
    x = torch.tensor([1.0, 3.0], requires_grad=True)

    def f(x):
        return square(x).sub_(2).relu_()

    for way in f, compiled(f), exported(f, x):
        assert torch.autograd.grad(way(x).sum(), x)[0].tolist() == [0, 6]
    with pytest.raises(RuntimeError, match=r"inplace[^$]*square_into\(\) has saves='both'"):
        ops.square(x).relu_().sum().backward()
    careless = dlbridge.op(probe.square_into, ops.same, square.backward.function, saves="none")
    with pytest.raises(TypeError, match=r"square_into\(\), which gets None for what saves='none'"):
        careless(x).sum().backward()


def test_vmap_of_a_batched_op_is_one_call():
    shapes = []

    def dot(x, y, out):
        shapes.append((x.shape, y.shape))
        np.asarray(out)[...] = (np.from_dlpack(x) * np.from_dlpack(y)).sum(-1)

    op = dlbridge.op(
        dot,
        lambda x, y: Spec(x.dtype, x.shape[:-1]),
        lambda inputs, output, grad: tuple(grad[..., None] * it for it in inputs[::-1]),
        batched=True,
    )
    x, y = leaf(3, 2, 4), leaf(3)
    nested = torch.vmap(torch.vmap(op, (1, None)), (1, None))
    assert_close(nested(x, y), torch.einsum("iab,i->ab", x, y))
    assert shapes == [((2, 4, 3), (2, 4, 3))]
    rows = x[:, 0].t()
    for f in op, exported(op, rows[0], y):
        shapes.clear()
        assert_close(torch.vmap(f, (0, None))(rows, y), rows @ y)
        assert shapes == [((4, 3), (4, 3))]
    assert_close(torch.vmap(torch.func.grad(op, 1), (0, None))(rows, y), rows)


def test_a_named_run_makes_a_batch_unless_a_shared_input_is_mapped():
    x, weights = leaf(4, 3), leaf(4, 3)
    for axes, second, count in ((0, None), weights[0], 1), ((0, 0), weights, 4):
        f = torch.vmap(ops.weigh, axes)
        assert_close(f(x, second), x * second)
        assert len(operator_calls(make_fx(Calling(f))(x, second).graph)) == count
    with pytest.raises(TypeError, match="must have the shape"):
        torch.vmap(ops.weigh, (0, None))(x[0], weights[0])  # the batch is no axis `d`


def test_a_batched_op_must_keep_the_axis():
    total = dlbridge.op(lambda x, out: None, lambda x: Spec(x.dtype, [2]), batched=True)
    with pytest.raises(ValueError, match=r"must have the shape \(2, 2\), got \(2,\)"):
        torch.vmap(total)(torch.ones(2, 3))


def steps(weights, gradient):
    assert ops.step(weights[:, 0], gradient) is None
    return ops.step_and_square(weights[1], gradient + 1, rate=2.0) + weights[0]


@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_mutation_of_views(way):
    weights, gradient = torch.ones(2, 2), torch.tensor([1.0, 2.0])
    f = {
        "eager": lambda: steps,
        "compiled": lambda: compiled(steps),
        "exported": lambda: exported(steps, weights, gradient),
    }[way]()
    assert f(weights, gradient).tolist() == [25, 26]
    assert weights.tolist() == [[0, 1], [-5, -5]]
    assert weights._version > 0


@pytest.mark.parametrize("op", [ops.step, ops.step_and_square])
def test_opcheck_of_a_mutating_op(op):
    [node] = operator_calls(make_fx(lambda x, y: op(x, y))(torch.ones(3), torch.ones(3)).graph)
    assert [it.is_write for it in node.target._schema.arguments[:2]] == [True, False]
    arguments = torch.rand(2, 4).t(), torch.rand(4, 2), *node.args[2:]
    assert set(torch.library.opcheck(node.target, arguments).values()) == {"SUCCESS"}


def test_any_kernel_advances_the_version_of_what_it_mutates():
    x = leaf(2) * 1
    y = x.sin()
    with torch.no_grad():
        dlbridge.op(lambda x: np.asarray(x).fill(0), mutates=[0])(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_optimiser_step_needs_no_grad():
    weight = torch.nn.Parameter(torch.ones(2))
    for part in weight, weight[:1]:
        with pytest.raises(RuntimeError, match=r"step_in_place\(\) mutates input 0.*no_grad"):
            ops.step(part, torch.ones_like(part))
    with torch.no_grad():
        ops.step(weight, torch.ones(2))
        compiled(lambda weight: ops.step(weight, torch.ones(2)))(weight)
    with torch.inference_mode():
        ops.step(fresh := torch.ones(2), weight)
    assert (weight.tolist(), fresh.tolist()) == ([-1, -1], [2, 2])


def test_a_gradient_through_a_mutation_is_refused_rather_than_dropped():
    x = leaf(2)
    for f in ops.step_and_square, exported(ops.step_and_square, torch.ones(2), x):
        cache = torch.zeros(2, 2)
        squares = f(cache[0], x)
        assert_close((cache[0], squares), (-x, x * x))
        for written in cache, squares:
            with pytest.raises(NotImplementedError, match="because it mutates an input"):
                (written + x).sum().backward()
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
            f(torch.ones(2), forward_ad.make_dual(torch.ones(2), torch.ones(2)))
    with pytest.raises(NotImplementedError, match="because it mutates an input"):
        torch.func.grad(lambda x: ops.step_and_square(torch.ones(2), x).sum())(x)


@pytest.mark.parametrize("batched", [False, True])
def test_vmap_of_a_mutating_op(batched):
    op = dlbridge.op(probe.step_in_place, lambda x, y: x, mutates=[0], batched=batched)
    weights, gradient = torch.arange(6.0).reshape(2, 3), torch.tensor([1.0, 2.0])
    expected = weights - gradient[:, None]
    squares = torch.vmap(op, (1, None), 1)(weights, gradient)
    assert_close((weights, squares), (expected, expected**2))
    torch.vmap(lambda x: [ops.step(x, x + 0), x][1])(weights)
    assert not weights.any()
    with pytest.raises(ValueError, match="vmap must map that input too"):
        torch.vmap(op, (None, 1))(gradient, weights)


def test_autocast_casts_as_for_torchs_own_ops():
    def backward(inputs, y, grad):
        return grad @ torch.diag(inputs[1]), (grad * inputs[0]).sum(0)

    op = dlbridge.op(probe.weigh_into, backward=backward, autocast=torch.float32)
    x, weights = leaf(2, 3, dtype=torch.bfloat16), leaf(3)
    for f in op, compiled(lambda x, y: op(x, y)), exported(op, x.float(), weights):
        with torch.autocast("cpu"):
            y = f(x, weights)
            assert_close(y, x.float() * weights)
            dx, dweights = torch.autograd.grad(y.sum(), (x, weights))
        assert_close((dx, dweights), (weights.bfloat16().expand(2, 3), x.float().sum(0)))
    with torch.autocast("cpu"):
        assert op(x.double(), weights.double()).dtype == torch.float64
        # Its backward is in float32 too.
        assert_close(torch.autograd.grad(op(y := leaf(1, 3), weights).sum(), y)[0][0], weights)
        dlbridge.op(probe.step_in_place, mutates=[0], autocast="float32")(z := torch.zeros(3), x[0])
        assert_close(z, -x[0].float())
        with pytest.raises(TypeError, match="autocast='float32'"):
            ops.twice(x)
    with pytest.raises(TypeError, match="bfloat16"):
        op(x, weights)


def test_an_op_is_a_node_under_symbolic_trace():
    gradient = torch.tensor([1.0, 2.0])

    def f(x):
        ops.step(x, gradient)
        product, total = ops.product_and_sum(gradient, x)
        return ops.scale(product + total, by=x.shape[0])

    module = torch.fx.symbolic_trace(f)
    module.graph.eliminate_dead_code()
    module.recompile()
    assert {ops.step, ops.product_and_sum, ops.scale} <= {it.target for it in module.graph.nodes}
    assert module(torch.tensor([2.0, 4.0])).tolist() == [6, 16]


def test_a_wrapper_subclass_is_dispatched():
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(torch.ones(2), torch.zeros(2)).requires_grad_()
    y = ops.square(x + 1)
    [grad] = torch.autograd.grad(y.sum(), x)
    assert [it.tolist() for it in (y.a, y.b, grad.a, grad.b)] == [[4, 4], [1, 1], [4, 4], [2, 2]]


def test_errors_name_the_op():
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    for x, kind in (torch.ones(2).to_sparse(), "torch.sparse_coo"), (jagged, "nested"):
        with pytest.raises(TypeError, match=rf"double_into\(\): input 0 must be dense.* {kind}"):
            ops.double(x)
    for f in ops.scale, make_fx(lambda x: ops.scale(x))(torch.ones(2)):
        with pytest.raises(TypeError, match=r"In the op scale_into\(\)"):
            f(torch.ones(2, dtype=torch.int32))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names the loopback interface")
def test_dtensor_ddp_and_fsdp_in_two_processes(tmp_path):
    folder = Path(__file__).parent
    paths = [str(folder.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
    command = sys.executable, folder / "in_two_processes.py", tmp_path
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
