"""An op whose outputs follow from its Rust signature runs without Python, where nothing objects."""

import contextlib
import itertools
import sys
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from dlbridge import _native
from op import ops
from op.hosts import floats
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError, checkpoint

has_shim = _native._route_of(torch.ones(1)) == "C shim"
needs_shim = pytest.mark.skipif(not has_shim, reason="this torch keeps the path through Python")
TENSORS = [floats, pytest.param(lambda values: torch.tensor(floats(values)), marks=needs_shim)]
library = dlbridge.load_module(probe.PLUGIN_PATH)
serial_numbers = itertools.count()


def frames_in(f, *args, **keywords):
    """The result of a second call, and the files of the Python functions that it entered."""
    f(*args, **keywords)
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        result = f(*args, **keywords)
    finally:
        sys.setprofile(None)
    return result, files


def recorded(op, *inputs, **attributes):
    """The operator behind a call, and its arguments after the tensors."""
    graph = make_fx(lambda *inputs: op(*inputs, **attributes), tracing_mode="fake")(*inputs).graph
    [node] = [it for it in graph.nodes if getattr(it.target, "namespace", "") == "dlbridge"]
    return node.target, node.args[len(inputs) :]


@pytest.fixture
def relayed():
    """The name of a global function, and what it has been called with."""
    name, calls = f"test_native.{next(serial_numbers)}", []
    dlbridge.register_global_func(name, lambda *arguments: calls.append(arguments) or 7.0)
    yield name, calls
    dlbridge.remove_global_func(name)


@pytest.mark.skipif(_native._route_of(floats(1)) != "array struct", reason="shortcuts are off")
@pytest.mark.parametrize("tensor", TENSORS)
def test_an_eager_call_enters_no_python(tensor):
    x, weights = tensor([[1, 2, 3]]), tensor([1, 10, 100])
    method = dlbridge.op(probe.Scaler(np.array([3.0])).scale_into)
    for op, inputs, attributes, expected in [
        (ops.weigh, (x, weights), {"by": 2}, [[2, 40, 600]]),
        (dlbridge.op(library.twice_into), (x,), {}, [[2, 4, 6]]),
        (method, (x,), {}, [[3, 6, 9]]),
        (ops.twice, (x[:0],), {}, []),
        (ops.twice, (tensor(4),), {}, 8),
        (ops.tally, (tensor([0, 0, 0]), weights), {}, [1, 10, 100]),
    ]:
        result, files = frames_in(op, *inputs, **attributes)
        assert (type(result), result.tolist(), files) == (type(x), expected, [])
    (at, extremes), files = frames_in(ops.peak, x)
    assert (at.tolist(), extremes.tolist(), files) == ([2], [[1, 3]], [])


@pytest.mark.parametrize("tensor", TENSORS)
def test_outputs_start_as_zeros_and_are_the_frameworks_own(tensor):
    x = tensor([1] * 100)
    for _ in range(5):
        y = ops.weigh(x, x)
        assert y.tolist() == [1] * 100
        y += 1
    assert y.flags.owndata if isinstance(y, np.ndarray) else y.resize_(200).shape == (200,)


@pytest.mark.parametrize("tensor", TENSORS)
def test_other_layouts_and_attributes_take_the_long_way(tensor):
    x = tensor([[1, 2], [3, 4]])
    assert ops.twice(x.T).tolist() == [[2, 6], [4, 8]]
    assert ops.weigh(x, x[0], by=np.float32(2)).tolist() == [[2, 8], [6, 16]]
    assert (ops.tally(x[:, 0], tensor([10, 10])).tolist(), x[:, 0].tolist()) == ([1, 3], [11, 13])
    with pytest.raises(OverflowError, match="attribute 'by' must fit"):
        ops.weigh(x, x[0], by=2**63)
    with pytest.raises(TypeError, match="attribute 'by' must be a bool"):
        ops.weigh(x, x[0], by=[1])
    with pytest.raises(TypeError, match="cannot mix frameworks"):
        ops.weigh(x, (torch.ones if isinstance(x, np.ndarray) else np.ones)(2))


@pytest.mark.parametrize("tensor", TENSORS)
def test_an_eager_error_is_the_functions_own_and_names_the_op(tensor):
    error = KeyError("mine")

    def fail(*_):
        raise error

    dlbridge.register_global_func(name := f"test_native.{next(serial_numbers)}", fail)
    ops.twice(x := tensor([1]))
    with pytest.raises(KeyError) as caught:
        ops.relay(x, to=name)
    assert caught.value is error and "relay_into" in "".join(getattr(error, "__notes__", ()))
    with pytest.raises(dlbridge.PanicError, match="no such function"):
        ops.relay(x, to="nowhere")
    with pytest.raises(ValueError, match=r"tally_into\(\).*'(x|total)'"):
        ops.tally(x, x)


def test_a_read_only_array_is_not_mutated():
    with pytest.raises(ValueError, match="input 0 must be writable"):
        ops.tally(np.frombuffer(bytes(4), np.float32), floats([1]))


def test_the_lazy_bits_of_a_tensor_are_honoured():
    assert ops.twice(torch.tensor([1j]).conj().imag).tolist() == [-2]
    assert ops.twice(torch._efficientzerotensor(2)).tolist() == [0, 0]
    assert ops.twice(torch.ones(2, device="meta")).is_meta


def test_a_lazy_view_is_mutated():
    total, ones = torch.ones(2), torch.ones(2)
    assert ops.tally(torch._neg_view(total), 3 * ones).tolist() == [-1, -1]
    assert total.tolist() == [-2, -2]
    assert ops.step(torch._neg_view(total), ones) is None
    assert total.tolist() == [-1, -1]


def test_a_lazy_bit_that_the_dispatcher_leaves_is_refused():
    negated = torch._neg_view(torch.ones(2))

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, f, types, args=(), kwargs=None):
            return ops.twice(negated)

    with pytest.raises((RuntimeError, ValueError), match="negative bit"), Mode():
        torch.ones(2)


def test_an_async_function_is_no_op():
    with pytest.raises(TypeError, match=r"fill_stubbornly\(\) is async"):
        dlbridge.op(probe.fill_stubbornly)


def test_a_checkpoint_that_recomputes_other_tensors_gives_no_gradient():
    weights = iter([torch.ones(2), torch.full((2,), 5, dtype=torch.double)])

    def layer(x):
        weight = next(weights)
        return ops.weigh(x.to(weight.dtype), weight)

    ops.twice(torch.ones(1))
    y = checkpoint(layer, torch.ones(2, requires_grad=True), use_reentrant=False)
    with pytest.raises(CheckpointError) as caught:
        y.sum().backward()
    assert "weigh_into() has saves=" in "".join(getattr(caught.value, "__notes__", ()))


def test_gradients_flow_and_mutation_is_noticed():
    x, weights = torch.rand(2, 3, dtype=torch.double), torch.nn.Parameter(torch.rand(3).double())
    assert torch.autograd.gradgradcheck(
        lambda *inputs: ops.weigh(*inputs, by=2.0), (x.requires_grad_(), weights)
    )
    leaf, total = torch.ones(2, requires_grad=True), torch.ones(2)
    product = leaf * total
    ops.tally(total, torch.ones(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with pytest.raises(RuntimeError, match="leaf that requires a gradient"):
        ops.tally(leaf, total)
    with torch.inference_mode():
        assert ops.twice(leaf).is_inference()


@needs_shim
@pytest.mark.parametrize("saves", ["both", "inputs", "output", "none"])
def test_a_gradient_enters_no_python_but_backward(saves):
    def backward(inputs, output, grad):
        got.append((inputs and inputs[0].tolist(), output is not None and output.tolist()))
        return 2 * grad

    op, got = dlbridge.op(probe.twice_into, backward=backward, saves=saves), []
    x = torch.ones(1, requires_grad=True)
    y, files = frames_in(op, x)
    assert not [it for it in files if "dlbridge" in it]
    gradients, files = frames_in(y.grad_fn.apply, torch.ones(1))
    assert (gradients[1].tolist(), files) == ([2], [__file__])
    assert got[0] == (
        [1] if saves in ("both", "inputs") else None,
        saves in ("both", "output") and [2],
    )


@pytest.mark.parametrize(
    "backward",
    [
        None,
        lambda inputs, output: (),
        lambda inputs, output, grad: None,
        lambda inputs, output, grad: (None,),
        lambda inputs, output, grad: [grad.double()],
        lambda inputs, output, grad: (grad, grad),
        lambda inputs, output, grad: grad.expand(2, 2),
        lambda inputs, output, grad: grad.long(),
        lambda inputs, output, grad: grad.numpy(),
        lambda inputs, output, grad: inputs[1],
    ],
)
def test_any_backward_has_the_outcome_that_it_has_in_python(backward):
    def outcome(out):
        op, x = dlbridge.op(probe.twice_into, out, backward), torch.ones(2, requires_grad=True)
        try:
            op(x).sum().backward()
        except Exception as error:
            return repr(error), getattr(error, "__notes__", None)
        return repr(x.grad)

    ops.twice(torch.ones(1))
    assert outcome(None) == outcome(ops.same)


def test_several_outputs_and_overwritten_ones_are_differentiated_as_in_python():
    peak = dlbridge.op(
        probe.peak_into, backward=lambda _, ys, grads: grads[0] or grads[1][1] * ys[0].expand(3)
    )
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    peak(x)[1].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ops.weigh(x, x).relu_().sum().backward()


def test_modes_and_subclasses_see_the_operator():
    seen = []

    def note(f, args, kwargs):
        seen.append(str(f))
        return f(*args, **kwargs or {})

    class Functions(TorchFunctionMode):
        def __torch_function__(self, f, types, args=(), kwargs=None):
            return note(f, args, kwargs)

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, f, types, args=(), kwargs=None):
            return note(f, args, kwargs)

    class Subclass(torch.Tensor):
        pass

    ops.twice(x := torch.ones(2))
    for mode in Functions, Dispatches:
        seen.clear()
        with mode():
            y = ops.twice(x)
        assert y.tolist() == [2, 2] and sum("dlbridge.twice_into" in it for it in seen) == 1
    assert type(ops.twice(x.as_subclass(Subclass))) is Subclass


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_tracers_transforms_and_autocast_see_the_op():
    ops.twice(x := torch.ones(2))
    assert "dlbridge::twice_into" in str(
        torch.jit._get_trace_graph(lambda x: ops.twice(x), (x,))[0]
    )
    assert torch.vmap(ops.twice)(torch.ones(3, 2)).shape == (3, 2)
    assert torch.func.grad(lambda x: ops.twice(x).sum())(x).tolist() == [2, 2]
    compiled = torch.compile(ops.twice, fullgraph=True, backend=lambda graph, _: lambda x: (-x,))
    assert compiled(x).tolist() == [-1, -1]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.twice(forward_ad.make_dual(x, x))
    with torch.autocast("cpu"):
        assert dlbridge.op(probe.twice_into, autocast="float32")(x.bfloat16()).tolist() == [2, 2]
        with pytest.raises(TypeError) as caught:
            ops.twice(x.bfloat16())
    assert "autocast='float32'" in "".join(getattr(caught.value, "__notes__", ()))


def test_a_profiler_sees_what_it_sees_of_any_op():
    def events(op):
        op(x)
        with torch.autograd.profiler.profile() as profile:
            op(x)
        return [event.name for event in profile.function_events]

    x = torch.ones(2)
    assert events(ops.twice) == events(dlbridge.op(probe.twice_into, ops.same)) != []


@needs_shim
def test_the_dispatcher_enters_no_python():
    x, weights = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1.0, 10.0])
    operator, rest = recorded(ops.weigh, x, weights, by=2.0)
    twin = getattr(torch.ops.dlbridge, f"{operator._opname}_compiled").default
    for overload, mode in (operator, torch.inference_mode), (twin, contextlib.nullcontext):
        with mode():
            result, files = frames_in(overload._op, x.T, weights, *rest)
        assert (result.tolist(), files) == ([[2, 60], [4, 80]], [])


@needs_shim
def test_the_dispatcher_mutates_and_gives_several_outputs():
    totals, ones = torch.zeros(2, 2), torch.ones(2)
    tally, _ = recorded(ops.tally, ones.clone(), ones)
    version = totals._version
    with torch.inference_mode():
        assert tally(totals[0], ones).tolist() == [0, 0]
        assert tally(totals[:, 0], ones).tolist() == [1, 0]
    assert totals.tolist() == [[2, 1], [1, 0]] and totals._version > version
    x = torch.tensor([[1, 3, 2]])
    at, extremes = recorded(ops.peak, x)[0](x)
    assert (at.dtype, at.tolist(), extremes.tolist()) == (torch.int32, [1], [[1, 3]])


@needs_shim
@pytest.mark.parametrize("value", [True, False, -(2**62), 0.1, "", "é\0" * 20, None])
def test_the_dispatcher_passes_attributes_and_tensors_that_can_be_kept(relayed, value):
    (name, calls), x = relayed, torch.ones(2)
    operator, rest = recorded(ops.relay, x, to=name, value=value)
    assert operator(x, *rest).item() == 7
    x.resize_(1000).zero_()
    [(kept, got)] = calls
    assert (np.from_dlpack(kept).tolist(), type(got), got) == ([1, 1], type(value), value)


@needs_shim
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_an_error_in_the_dispatcher_is_thrown_and_frees_the_inputs():
    x = torch.ones(2, 2)
    cdist, _ = recorded(ops.cdist, x.clone(), x.clone())
    relay, _ = recorded(ops.relay, x.clone(), to="")
    storage = weakref.ref(x.untyped_storage())
    with pytest.raises(RuntimeError, match=r"ValueError: cdist_into\(\): axis 1 of 'b' is 3"):
        cdist(x, torch.ones(2, 3))
    with pytest.raises(RuntimeError, match=r"PanicError: .*such function\nIn the op relay_into"):
        relay(x, "nowhere")
    with pytest.raises(RuntimeError, match="must be a dense tensor"):
        cdist(x, None)
    with pytest.raises(RuntimeError, match="overflow"):
        cdist(*[torch.ones(2**40, 0)] * 2)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        cdist(forward_ad.make_dual(x.clone(), x.clone()), x.clone())
    assert x._use_count() == 1
    del x
    assert storage() is None


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        (ops.weigh, lambda: [torch.rand(s).requires_grad_() for s in ((2, 3), 3)], {"by": 2.0}),
        (ops.tally, lambda: [torch.rand(3), torch.rand(3)], {}),
    ],
)
def test_the_operator_passes_opcheck(op, inputs, attributes):
    operator, rest = recorded(op, *(x.detach() for x in inputs()), **attributes)
    assert set(torch.library.opcheck(operator, (*inputs(), *rest)).values()) == {"SUCCESS"}
