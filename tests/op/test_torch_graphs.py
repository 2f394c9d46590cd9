"""A graph, compiled or saved, must stay true to its own op."""

import io
from functools import partial
from types import SimpleNamespace

import dlbridge
import dlbridge_probe as probe
import pytest
import torch
from dlbridge import Spec
from op import ops
from op.test_torch import fresh_compiler, leaf, pytestmark  # noqa: F401
from op.test_torch_options import Calling, compiled
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close


def slope(f):
    x = leaf(1)
    return torch.autograd.grad(f(x).sum(), x)[0].item()


class Reversal(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.settings = {"factor": factor}
        self.register_buffer("gain", torch.ones(()))
        self.op = dlbridge.op(probe.scale_into, lambda x: x, self.backward)

    def backward(self, inputs, output, grad):
        return (self.settings["factor"] * self.gain * grad,)

    def forward(self, x):
        return self.op(x)


def test_a_compiled_backward_follows_the_values_and_tensors_that_it_reads():
    f = compiled(layer := Reversal(1.0))
    for factor in 1.0, -0.5, 0.25:
        layer.settings["factor"] = factor
        assert slope(f) == factor
    layer.gain.fill_(4)
    assert slope(f) == 1


def test_so_does_one_under_a_transform():
    op = dlbridge.op(probe.scale_into, ops.same, lambda inputs, y, grad: (factor * grad,))
    inside = compiled(torch.vmap(torch.func.grad(lambda x: op(x).sum())))
    outside = compiled(torch.vmap(lambda x: op(x)))
    for factor in 1.0, -2.0:
        assert inside(torch.ones(1, 1)).item() == slope(outside) == factor


def test_equal_ops_share_a_graph_and_others_do_not():
    def layer(size, factor):
        def backward(inputs, output, grad):
            return (factor * grad[:1],)

        return Calling(dlbridge.op(fill, lambda x: Spec(x.dtype, [size]), backward))

    def fill(x, out):
        pass

    counter = CompileCounterWithBackend("aot_eager")
    for size, factor, graphs in (1, 2, 1), (1, 2, 1), (1, 2, 1), (2, 2, 2), (1, 3, 3):
        f = layer(size, factor)
        f.compile(backend=counter, fullgraph=True)
        assert (len(f(leaf(1))), slope(f), counter.frame_count) == (size, factor, graphs)


def test_a_compiled_backward_takes_every_form():
    def backward(inputs, outputs, grads):
        assert grads[0] is None
        return grads[1].double().expand(inputs[0].shape)

    peak = dlbridge.op(
        probe.argmax_into, lambda x: (Spec("int32", ()), Spec(x.dtype, ())), backward
    )
    assert slope(compiled(lambda x: peak(ops.product_and_sum(x, x)[1])[1])) == 2
    wrong = dlbridge.op(probe.scale_into, ops.same, lambda inputs, y, grad: (grad[None],))
    with pytest.raises(ValueError, match=r"scale_into\(\): the gradient of input 0 must have"):
        slope(torch.compile(lambda x: wrong(x), backend="aot_eager"))


def test_a_backend_that_keeps_autograd_gets_the_second_order():
    f, x = torch.compile(lambda x: ops.square(x), backend="eager", fullgraph=True), leaf(1)
    assert not torch.autograd.grad(f(x), x)[0].requires_grad
    [first] = torch.autograd.grad(f(x), x, create_graph=True)
    assert torch.autograd.grad(first + x, x)[0].item() == 3


@pytest.mark.parametrize(("backend", "requires_grad"), [("eager", True), ("aot_eager", False)])
def test_a_compiled_op_drops_no_tangent(backend, requires_grad):
    f = torch.compile(lambda x: ops.double(x), backend=backend)
    f(x := torch.ones(2, requires_grad=requires_grad))
    with forward_ad.dual_level(), pytest.raises(Exception, match=r"forward.mode"):
        f(forward_ad.make_dual(x, torch.ones(2)))


def scaled(factor, inputs, output, grad):
    return (factor * grad,)


def by_closure(factor):
    return lambda inputs, output, grad: (factor * grad,)


def by_object(factor):
    settings = SimpleNamespace(inner=SimpleNamespace(factor=factor))
    return lambda inputs, output, grad: (factor_of(settings) * grad,)


def factor_of(settings):
    return settings.inner.factor


BACKWARDS = {
    "closure": by_closure,
    "constant": lambda factor: eval(f"lambda inputs, output, grad: ({factor} * grad,)"),
    "default": lambda factor: lambda inputs, output, grad, n=factor: (n * grad,),
    "global": lambda factor: eval("lambda inputs, output, grad: (n * grad,)", {"n": factor}),
    "method": lambda factor: Reversal(factor).backward,
    "object": by_object,
    "partial": lambda factor: partial(scaled, factor),
    "tensor": lambda factor: by_closure(torch.tensor(factor)),
}


@pytest.fixture
def new_process(monkeypatch):
    """Makes the operators forget every op, so that a program has to search for its own."""
    from dlbridge._op import directory
    from dlbridge._op.for_torch import operators

    def forget():
        monkeypatch.setattr(directory, "alive", alive := type(directory.alive)())
        for operator in operators._operators.values():
            for name in "outs", "backwards":
                old = getattr(operator, name)
                monkeypatch.setattr(operator, name, directory.Directory(old._like, old._rule))
        return lambda op: alive.setdefault(op.token, op)

    return forget


def saved(op):
    torch.export.save(torch.export.export(Calling(op), (torch.ones(1),)), file := io.BytesIO())
    return file


@pytest.mark.parametrize("kind", BACKWARDS)
def test_a_saved_program_finds_its_own_backward_or_says_so(kind, new_process):
    def make(factor):
        return dlbridge.op(probe.scale_into, lambda x: x, BACKWARDS[kind](factor))

    file = saved(new_process()(make(-1.0)))
    define = new_process()
    program = torch.export.load(file).module()
    other = define(make(1.0))
    assert program(leaf(1) * 0 + 1).item() == 2
    with pytest.raises(RuntimeError, match=r"scale_into\(\): no op .* has the `backward` that"):
        slope(program)
    own = define(make(-1.0))
    assert (slope(program), slope(own), slope(other)) == (-1, -1, 1)


def test_ops_that_cannot_be_told_apart_are_matched_by_their_order(new_process):
    def layers(*gains):
        define, made = new_process(), [Reversal(1.0) for _ in gains]
        for layer, gain in zip(made, gains, strict=True):
            layer.gain.fill_(gain)
            define(layer.op)
        return made

    originals = layers(2, 3)
    file = saved(originals[1])
    alone = layers(2)
    program = torch.export.load(file).module()
    with pytest.raises(RuntimeError, match="as many times"):
        slope(program)
    both = layers(2, 3)
    assert [slope(it) for it in (*alone, *both, program)] == [2, 2, 3, 3]


def test_a_saved_program_does_not_take_another_out(new_process):
    def make(size):
        return dlbridge.op(probe.describe_into, lambda x: Spec("uint8", [size]))

    program = torch.export.load(saved(new_process()(make(10)))).module()
    define = new_process()
    other = define(make(20))
    with pytest.raises(RuntimeError, match=r"describe_into\(\): no op .* has the `out` that"):
        program(torch.ones(1))
    own = define(make(10))
    assert_close(program(x := torch.ones(1)), own(x))
    assert len(other(x)) == 20
