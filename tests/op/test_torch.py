"""Ops under torch's compilers and transforms."""

import gc
import io

import dlbridge
import dlbridge_probe as probe
import pytest
import torch
from dlbridge import Spec
from op import ops
from op.hosts import floats
from support import run_python
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(
    str(torch.__version__).startswith("2.4."), reason="ops refuse this torch"
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def leaf(*shape, dtype=torch.float32):
    return (torch.rand(*shape, dtype=dtype) + 1).requires_grad_()


def operator_calls(graph):
    return [node for node in graph.nodes if getattr(node.target, "namespace", "") == "dlbridge"]


class Model(torch.nn.Module):
    def forward(self, x):
        product, total = ops.product_and_sum(x.t(), ops.scale(x, by=3.0).t())
        return ops.row_sums(product + total)


def reference(x):
    return (3 * x * x + 4 * x).sum(0)


def assert_matches_reference(f, x):
    y, expected = f(x), reference(x)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(it.square().sum(), x) for it in (y, expected)))


def test_eager_with_transposed_inputs_and_broadcast_gradients():
    assert_matches_reference(Model(), leaf(3, 4))
    weight = torch.nn.Parameter(torch.ones(2, 3))
    ops.scale(weight, by=3.0).sum().backward()
    assert weight.grad.tolist() == [[3, 3, 3]] * 2


def test_no_gradient_is_recorded_where_none_is_wanted():
    x = leaf(3)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not ops.no_backward(x).requires_grad


def test_hidden_state_is_resolved():
    z = torch.tensor([1 + 2j])
    assert ops.rotate(z.conj()).tolist() == [(1 - 2j) * 1j]
    assert ops.double(z.conj().imag).tolist() == [-4]
    assert ops.double(torch._efficientzerotensor(2)).tolist() == [0, 0]


def test_meta_and_fake_tensors_never_reach_the_function():
    assert ops.fail(torch.empty(2, 3, device="meta")).shape == (2, 3)
    with torch._subclasses.FakeTensorMode():
        assert ops.fail(torch.empty(2, 3)).shape == (2, 3)


def test_devices_do_not_mix():
    with pytest.raises(ValueError, match="input 0 is on cpu, and input 1 on meta"):
        ops.product_and_sum(torch.ones(2), torch.ones(2, device="meta"))


def test_outputs_ignore_the_default_device_and_keep_a_subclass():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2)
    with torch.device("meta"):
        assert ops.double(x).tolist() == [2, 2]
    assert type(ops.double(x.as_subclass(Tagged))) is Tagged


def test_a_change_to_a_saved_tensor_is_noticed():
    x = leaf(3) * 1
    y = ops.square(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "f",
    [
        ops.square_by_output,
        lambda x: ops.scale(x.t(), by=3),
        lambda x: ops.product_and_sum(x, x.exp()),
    ],
)
def test_gradcheck(f):
    x = leaf(2, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(f, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, x)


@pytest.mark.parametrize(
    "f", [ops.double, ops.argmax, lambda x: ops.scale(x, by=3), lambda x: ops.product_and_sum(x, x)]
)
def test_opcheck(f):
    [node] = operator_calls(make_fx(lambda x: f(x))(torch.ones(3)).graph)
    arguments = [leaf(4, 2).t() if isinstance(it, torch.fx.Node) else it for it in node.args]
    assert set(torch.library.opcheck(node.target, arguments).values()) == {"SUCCESS"}


def test_inductor_compiles_once_for_every_shape():
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True)
    assert_matches_reference(compiled, leaf(3, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_reference(compiled, leaf(7, 5))


def test_inductors_cache_does_not_outlive_a_change_to_out():
    wide = False

    def out(x):
        return Spec("uint8", [x.shape[0] * (20 if wide else 10)])

    op = dlbridge.op(probe.describe_into, out)
    assert torch.compile(lambda x: op(x), fullgraph=True)(torch.ones(2)).shape == (20,)
    torch.compiler.reset()
    wide = True
    op._plans.clear()  # as a new process would begin
    assert torch.compile(lambda x: op(x), fullgraph=True)(torch.ones(2)).shape == (40,)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_attributes_that_change_between_compiled_calls(backend):
    def f(x, by):
        return ops.scale(ops.scale(x, by=x.shape[0]), by=by)

    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend=backend)
    for size, by in (2, 0.5), (3, 0.25), (4, 3.0), (5, 7):
        x = leaf(size)
        y = compiled(x, by)
        assert_close(y, x * size * by)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [size * by] * size


def test_a_compiled_function_tells_ops_apart():
    compiled = torch.compile(lambda op, x: op(x), fullgraph=True, backend="aot_eager")
    for factor in 3, 4:
        op = dlbridge.op(probe.scale_into, ops.same, lambda *args, n=factor: (n * args[2],))
        x = leaf(1)
        assert torch.autograd.grad(compiled(op, x), x)[0].item() == factor


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    sizes = {"x": {0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}}
    program = torch.export.export(Model(), (torch.ones(3, 4),), dynamic_shapes=sizes, strict=strict)
    assert len(operator_calls(program.graph)) == 3
    torch.export.save(program, saved := io.BytesIO())
    module = torch.export.load(saved).module()
    assert_matches_reference(module, leaf(5, 6))
    assert_close(torch.vmap(module)(batch := leaf(2, 3, 4)), torch.vmap(reference)(batch))


def test_an_exported_model_trains_and_outlives_its_op():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))
            self.op = dlbridge.op(probe.square_into, ops.same, ops.square.backward.function)

        def forward(self, x):
            return self.op(self.weight * x)

    module = torch.export.export(Layer(), (torch.ones(2),)).module()
    gc.collect()
    module(torch.tensor([2.0, 3.0])).sum().backward()
    assert module.weight.grad.tolist() == [8, 18]


def test_first_use_is_compiled_and_a_saved_program_finds_its_op(tmp_path):
    source = """
import dlbridge, dlbridge_probe as probe
double = dlbridge.op(probe.double_into, lambda x: x, lambda inputs, y, grad: (grad + grad,))
import torch
"""
    exec(source, scope := {})

    class Double(torch.nn.Module):
        def forward(self, x):
            return scope["double"](x)

    torch.export.save(torch.export.export(Double(), (torch.ones(2),)), tmp_path / "saved.pt2")
    use = f"""
x = torch.ones(2, requires_grad=True)
torch.compile(lambda x: double(x), fullgraph=True)(x).sum().backward()
assert x.grad.tolist() == [2, 2]
assert torch.export.load({str(tmp_path / "saved.pt2")!r}).module()(x).tolist() == [2, 2]
"""
    done = run_python(source + use, timeout=600, check=False)
    assert done.returncode == 0, done.stderr


def test_vmap_calls_the_function_once_per_example():
    x, y = leaf(2, 3, 4), leaf(2, 4)
    assert_close(torch.vmap(ops.row_sums, in_dims=1)(x), x.sum(2).t())
    product, total = torch.vmap(ops.product_and_sum, in_dims=(1, None), out_dims=1)(x, y)
    assert_close((product, total), (x * y[:, None], x + y[:, None]))
    assert_close(torch.autograd.grad(product.sum(), y)[0], x.sum(1))
    assert_close(torch.vmap(torch.vmap(lambda x: ops.scale(x, by=3)))(x), 3 * x)
    assert torch.vmap(ops.row_sums)(torch.ones(0, 3, 4)).shape == (0, 3)


def test_functional_transforms():
    def total(x):
        return ops.square(x).sum()

    x = torch.rand(3, 2)
    assert_close(torch.vmap(torch.func.grad(total))(x), 2 * x)
    assert_close(torch.func.grad(lambda x: torch.vmap(total)(x).sum())(x), 2 * x)
    assert_close(torch.func.jacrev(ops.scale)(x[0]), 2 * torch.eye(2))
    assert_close(torch.func.functionalize(ops.double)(x), 2 * x)
    compiled = torch.compile(
        torch.vmap(torch.func.grad(total)), fullgraph=True, backend="aot_eager"
    )
    assert_close(compiled(x), 2 * x)


def test_forward_mode_is_refused_rather_than_dropped():
    x = torch.ones(2, 2)
    for f in ops.double, torch.vmap(ops.double), make_fx(lambda x: ops.double(x))(x):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(f, (x,), (x,))
    with forward_ad.dual_level():
        assert_close(ops.double(x), 2 * x)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            ops.double(forward_ad.make_dual(x, x))


def test_checkpointing():
    from torch.utils.checkpoint import checkpoint

    def f(x, model=Model()):  # noqa: B008
        return checkpoint(model, x, use_reentrant=False)

    assert_matches_reference(f, leaf(3, 4))
    assert_matches_reference(torch.compile(f, fullgraph=True, backend="aot_eager"), leaf(3, 4))


def test_inductor_writes_any_attribute_into_its_code():
    values = [float("nan"), -float("inf"), "'\"\\\n", None, True, 2**62]
    f = torch.compile(lambda x: [ops.describe(x, value=it) for it in values], fullgraph=True)
    assert_close(f(x := torch.ones(1)), [ops.describe(x, value=it) for it in values])


@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_code_may_call_an_op_on_numpy_arrays():
    doubled = torch.compile(lambda x: ops.double(x + 1) + 1, backend="eager")(floats([1, 2]))
    assert (type(doubled), doubled.tolist()) == (type(floats([])), [5, 7])
