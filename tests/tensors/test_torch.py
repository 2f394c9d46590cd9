"""torch's hidden state has one policy, on every route and for every class."""

import contextlib
import types

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from tensors import handmade
from tensors.kinds import OLD_TORCH
from torch._subclasses.fake_tensor import FakeTensorMode


class Subclass(torch.Tensor):
    pass


class Overriding(torch.Tensor):
    def __dlpack__(self, **keywords):
        return super().__dlpack__(**keywords)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


CLASSES = {
    "tensor": lambda t: t,
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=t.requires_grad),
    "subclass": lambda t: t.as_subclass(Subclass),
    "overriding": lambda t: t.as_subclass(Overriding),
}

WAYS_IN = {
    "borrowed": probe.address_of,
    "owned": dlbridge.from_dlpack,
    "erased": probe.echo,
    "in a list": lambda t: probe.echo([t]),
    "converted": probe.converted_f32,
    "plain": probe.plain_echo,
    "result": lambda t: probe.fetch_tensors(lambda: t, 1),
}

WRITES = {
    "borrowed": lambda t: probe.fill_f32(t, 0),
    "owned": lambda t: probe.fill_f32(dlbridge.from_dlpack(t), 0),
    "bytes": lambda t: probe.fill_bytes(t, 0),
    "plain": lambda t: probe.plain_double_into(np.zeros(2, "f"), t),
}

every_class = pytest.mark.parametrize("wrap", CLASSES.values(), ids=CLASSES)
every_way = pytest.mark.parametrize("take", WAYS_IN.values(), ids=WAYS_IN)
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@every_class
@every_way
def test_the_conjugate_and_negative_bits_are_refused(wrap, take):
    conjugate = torch.tensor([1 + 2j]).conj()
    with pytest.raises(ValueError, match=r"resolve_conj\(\)"):
        take(wrap(conjugate))
    with pytest.raises(ValueError, match=r"resolve_neg\(\)"):
        take(wrap(conjugate.imag))


def test_the_cures_work():
    conjugate = torch.tensor([1 + 2j]).conj()
    assert probe.complex_sum(conjugate.resolve_conj()) == (1, -2)
    assert probe.sum_f32(conjugate.imag.resolve_neg()) == -2
    assert probe.sum_f32(torch.ones(2, requires_grad=True).detach()) == 2


@every_class
@every_way
def test_requires_grad_is_refused_only_in_grad_mode(wrap, take):
    leaf = torch.ones(2, requires_grad=True)
    for t in wrap(leaf), wrap(leaf * 1), wrap(leaf[:1]):
        with pytest.raises(ValueError, match=r"detach\(\).*dlbridge\.op"):
            take(t)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                take(t)
                assert probe.address_of(t) == t.data_ptr()


@every_class
@every_write
def test_a_write_advances_the_version(wrap, write):
    t = wrap(torch.ones(2))
    before = t._version
    write(t)
    assert (t.tolist(), t._version > before) == ([0, 0], True)


@every_class
@pytest.mark.parametrize("read", [*WAYS_IN.values(), probe.sum_f32, probe.bytes_of, probe.copy_of])
def test_a_read_does_not(wrap, read):
    t = wrap(torch.ones(2))
    before = t._version
    read(t)
    assert t._version == before


@every_write
def test_autograd_notices_a_write_to_what_it_saved(write):
    saved = torch.tensor([2.0, 3.0])
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    write(saved[:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_class
@pytest.mark.parametrize("hold", [lambda x: x, dlbridge.from_dlpack])
def test_autograd_notices_both_ends_of_a_mutable_view(wrap, hold):
    saved, losses = torch.ones(2), []

    def refuse_the_last_loss_and_make_another():
        if losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                losses[-1].backward()
        losses.append((torch.ones(2, requires_grad=True) * saved).sum())

    step = refuse_the_last_loss_and_make_another
    step()
    probe.write_between(hold(wrap(saved)), step, 5, step)
    assert (len(losses), saved.tolist()) == (3, [5, 5])


def test_a_call_that_fails_after_its_mutable_view_advances_the_version():
    t = torch.ones(2)
    with pytest.raises(ZeroDivisionError):
        probe.while_writing(t, lambda _: 1 / 0)
    assert t._version > 0


@every_write
def test_an_inference_tensor_can_be_written(write):
    with torch.inference_mode():
        t = torch.ones(2)
    write(t)
    assert t.tolist() == [0, 0]


@every_write
def test_a_write_spares_a_copy_on_write_twin(write):
    t = torch.ones(2)
    twin = t._lazy_clone()
    write(t)
    assert (t.tolist(), twin.tolist()) == ([0, 0], [1, 1])


def freed(start=0, size=0):
    t = torch.ones(4)[start:]
    t.untyped_storage().resize_(size)
    return t


def fake(start):
    with FakeTensorMode():
        return torch.ones(4)[start:]


def refused_for_lack_of_memory():
    if OLD_TORCH:  # its own `__dlpack__` may fail first, in words of its own
        return pytest.raises((AssertionError, RuntimeError, ValueError))
    return pytest.raises(ValueError, match="elements but no memory")


WITHOUT_MEMORY = {
    "freed": freed,
    "freed with an offset": lambda: freed(start=2),
    "shrunk": lambda: freed(size=8),
    "meta": lambda: torch.ones(4, device="meta"),
    "zero": lambda: torch._efficientzerotensor(4),
    "fake": lambda: fake(0),
    "fake with an offset": lambda: fake(2),
    "wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)),
    "wrapper with an offset": lambda: torch.Tensor._make_wrapper_subclass(
        Wrapper, (4,), strides=(1,), storage_offset=2
    ),
}


@every_way
@pytest.mark.parametrize("case", WITHOUT_MEMORY)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_elements_without_memory_are_refused(take, case):
    t = WITHOUT_MEMORY[case]()
    with refused_for_lack_of_memory():
        take(t)


def test_a_tensor_under_vmap_is_sent_to_ops():
    with pytest.raises(ValueError, match=r"'x' is inside torch\.vmap.*dlbridge\.op"):
        torch.vmap(lambda x: probe.sum_f32(x))(torch.ones(2, 2))


@every_class
def test_a_freed_subclass_is_refused(wrap):
    t = wrap(torch.ones(4)[2:])
    t.untyped_storage().resize_(0)
    with refused_for_lack_of_memory():
        probe.sum_f32(t)


NOT_DENSE = {
    "sparse": lambda: torch.ones(2).to_sparse(),
    "csr": lambda: torch.ones(2, 2).to_sparse_csr(),
    "mkldnn": lambda: torch.ones(2).to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "quantised": lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
}


@every_way
@pytest.mark.parametrize("case", NOT_DENSE)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_not_dense_is_refused_in_a_line(take, case, capfd):
    t = NOT_DENSE[case]()
    capfd.readouterr()
    with pytest.raises(TypeError, match=r"must be a dense tensor[^\n]*($|\nwhile)"):
        take(t)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_a_tensor_inside_a_transform_is_refused(transform, capfd):
    with pytest.raises((RuntimeError, ValueError), match=r"storage|memory|is_pinned"):
        transform(lambda t: t + probe.sum_f32(t))(torch.ones(2, 2))
    assert capfd.readouterr() == ("", "")


def keep_owned(t):
    tensor = dlbridge.from_dlpack(t)
    return lambda: probe.elements_f32(tensor)


@every_class
@pytest.mark.parametrize("keep", [keep_owned, probe.keep_view])
@pytest.mark.parametrize("replace", [lambda t, new: setattr(t, "data", new), torch.Tensor.set_])
def test_a_stored_tensor_survives_new_storage(wrap, keep, replace):
    t = wrap(torch.arange(64.0)).detach()
    read = keep(t)
    replace(t, torch.zeros(2))
    _in_freed_memory = [torch.zeros(64) for _ in range(20)]
    assert read() == list(range(64))


def test_a_stored_tensor_keeps_its_shape():
    t = torch.zeros(2, 3)
    tensor = dlbridge.from_dlpack(t)
    t.t_().resize_(1, 1, 1, 1, 1, 1, 1)
    assert (tensor.shape, tensor.strides) == ((2, 3), (3, 1))


def test_an_override_may_export_other_memory():
    class Proxy(torch.Tensor):
        def __dlpack__(self, **keywords):
            return np.float32([5, 6]).__dlpack__(**keywords)

    assert probe.elements_f32(torch.ones(1).as_subclass(Proxy)) == [5, 6]


@every_class
def test_results_are_plain_tensors(wrap):
    t = wrap(torch.ones(2))
    assert (type(probe.arange_like(t)[0]), probe.echo(t) is t) == (torch.Tensor, True)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((), ()), ((4,), (1,)), ((2, 3), (3, 1)), ((2, 3), (1, 2)), ((2, 1), (7, 3)), ((2,), (2,))],
)
def test_a_tensor_reaches_torch_with_its_own_strides(shape, strides):
    source = torch.arange(12.0).as_strided(shape, strides)
    seen = []
    dlbridge.convert_func(seen.append, tensor_cls=torch.Tensor)(source.numpy())
    assert torch.equal(seen[0], source) and seen[0].stride() == strides


@pytest.fixture
def second_gpu(monkeypatch):
    """A parameter that claims to be on GPU 1, where torch's stream is 0x5000. GPU 0 is current."""
    if torch.cuda.is_available():
        pytest.skip("a real driver would follow the made-up streams")
    current, asked = [0], []

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    class OnGpu(torch.Tensor):
        def __dlpack_device__(self):
            return handmade.CUDA, 1

        def __dlpack__(self, *, stream, max_version):
            asked.append({"stream": stream, "gpu": current[-1], "tracked": self.requires_grad})
            return handmade.Source(device=(handmade.CUDA, 1), data=0x1000).capsule()

    streams = {1: types.SimpleNamespace(cuda_stream=0x5000)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    monkeypatch.setattr(torch.cuda, "device", device)
    with torch.no_grad():
        yield torch.ones(4).as_subclass(OnGpu).requires_grad_(), asked
    assert current == [0]


def test_without_the_table_torch_is_asked_for_its_stream(second_gpu):
    x, asked = second_gpu
    assert probe.streams_of(x) == [(0x5000, 0x5000)]
    assert asked == [{"stream": 0x5000, "gpu": 1, "tracked": False}]


def test_a_later_tensor_is_exported_on_its_own_gpu(second_gpu):
    x, asked = second_gpu
    probe.streams_of(handmade.StreamProducer(0x6000, (handmade.CUDA, 1)), x)
    assert asked == [{"stream": 0x6000, "gpu": 1, "tracked": False}]
