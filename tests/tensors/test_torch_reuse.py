"""A callback's torch tensors serve again for the next, and nobody can tell."""

import copy
import gc
import pickle
import threading
import warnings
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from support import run_python
from tensors.kinds import OLD_TORCH
from tensors.test_reuse import MORE_THAN_ARE_KEPT, REUSES, native
from torch.multiprocessing.reductions import StorageWeakRef

needs_reuse = pytest.mark.skipif(OLD_TORCH or not REUSES, reason="no tensor is reused here")


def call(f, *args):
    return for_torch(f)(*args)


def floats(value=0, shape=(2, 3)):
    return native(np.full(shape, value, "f4"))


def for_torch(f):
    return dlbridge.convert_func(f, tensor_cls=torch.Tensor)


def as_operation(f, outputs=1):
    specs = [dlbridge.Spec("float32")] * outputs
    return dlbridge.py_func(f, specs, mode="eager", tensor_cls=torch.Tensor)


def is_reused(pass_on, tensor, wrap=for_torch, result=lambda x: None):
    def note(x):
        x = x[0] if isinstance(x, list) else x
        addresses.add(x._cdata)
        x.mul(2)
        return result(x)

    addresses, others = set(), []
    for _ in range(MORE_THAN_ARE_KEPT):
        pass_on(wrap(note), tensor)
        others.extend(torch.ones(2) for _ in range(100))  # these would take a freed one's place
    return len(addresses) == 1


@pytest.fixture(scope="module", autouse=True)
def these_tests_reach_the_reuse():
    call(len, floats())  # torch's first tensor goes the long way
    assert OLD_TORCH or not REUSES or is_reused(lambda f, x: f(x), floats())


def state(x):
    storage = x.untyped_storage()
    return {
        "class": type(x),
        "layout": (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.is_contiguous()),
        "memory": (x.data_ptr(), storage.nbytes(), storage.resizable(), storage.is_shared()),
        "values": x.tolist(),
        "keys": str(torch._C._dispatch_keys(x)),
        "version": None if x.is_inference() else x._version,
        "autograd": (x.requires_grad, x.grad, x.grad_fn, x._base, x.is_leaf, x.retains_grad),
        "hooks": (x._backward_hooks, x._post_accumulate_grad_hooks),
        "attributes": (dict(vars(x)), dict(vars(storage))),
        "references": (weakref.getweakrefcount(x), x._use_count(), gc.is_tracked(x)),
    }


def seen_by_callback(tensor):
    seen = []
    call(lambda x: seen.append(state(x)), tensor)
    return seen[0]


def state_when_new(tensor):
    kept = []
    for _ in range(MORE_THAN_ARE_KEPT):
        call(kept.append, tensor)
    return seen_by_callback(tensor)


def differentiate(x):
    x.requires_grad_()
    x.register_hook(lambda grad: 2 * grad)
    x.register_post_accumulate_grad_hook(lambda _: None)
    (x * x).sum().backward()


class Subclass(torch.Tensor):
    pass


MEDDLING = {
    "nothing": lambda x: None,
    "written": lambda x: x.add_(1),
    "read": lambda x: (x @ x.T, x.numpy(), repr(x)),
    "written through a view": lambda x: x[0].zero_(),
    "requires grad": lambda x: x.requires_grad_(),
    "required grad": lambda x: x.requires_grad_().requires_grad_(False),
    "differentiated": differentiate,
    "given a history": lambda x: x.mul_(torch.ones(3, requires_grad=True)),
    "given a gradient": lambda x: setattr(x, "grad", torch.ones(2, 3)),
    "given hooks": lambda x: setattr(x, "_backward_hooks", {0: print}),
    "attribute": lambda x: setattr(x, "note", 1),
    "attribute through its dict": lambda x: vars(x).update(note=1),
    "attribute of its storage": lambda x: setattr(x.untyped_storage(), "note", 1),
    "another class": lambda x: setattr(x, "__class__", Subclass),
    "transposed": lambda x: x.t_(),
    "unsqueezed": lambda x: x.unsqueeze_(0),
    "restrided": lambda x: x.as_strided_((2, 3), (1, 2)),
    "offset": lambda x: x.as_strided_((2, 3), (0, 0), 1),
    "shrunk": lambda x: x.resize_(2),
    "shrunk and grown": lambda x: x.resize_(2).resize_(2, 3),
    "emptied": lambda x: x.set_(),
    "given other memory": lambda x: x.set_(torch.ones(2, 3)),
    "given other data": lambda x: setattr(x, "data", torch.ones(2, 3, dtype=torch.int32)),
    "swapped": lambda x: torch.utils.swap_tensors(x, torch.ones(2, 3)),
    "shared": lambda x: x.share_memory_(),
    "negated": lambda x: torch._C._set_neg(x, True),
    "pickled": lambda x: (pickle.dumps(x), copy.deepcopy(x)),
    "passed to Rust": lambda x: probe.echo(x),
    "marked for Dynamo": lambda x: torch._dynamo.mark_static(x, 0),
}


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
@pytest.mark.parametrize("modes", [(False, False), (False, True), (True, False), (True, True)])
def test_a_tensor_is_as_new_whatever_the_last_callback_did(meddle, modes):
    def try_to_meddle(x):
        try:
            meddle(x)
        except RuntimeError:
            assert modes[0], "only an inference tensor refuses any of this"

    later = floats(7)
    with torch.inference_mode(modes[1]):
        expected = state_when_new(later)
    with torch.inference_mode(modes[0]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        call(try_to_meddle, floats())
    with torch.inference_mode(modes[1]):
        assert seen_by_callback(later) == expected


LATER = {
    "other shape": np.ones((3, 2), "f4"),
    "lower rank": np.ones(6, "f4"),
    "higher rank": np.ones((2, 3, 1), "f4"),
    "scalar": np.ones((), "f4"),
    "rank 6": np.ones((1, 2, 1, 3, 1, 1), "f4"),
    "other dtype": np.ones((2, 3), "i4"),
    "transposed": np.ones((3, 2), "f4").T,
}


@pytest.mark.parametrize("later", LATER.values(), ids=LATER)
def test_a_tensor_of_another_kind_is_right(later):
    tensor = native(later)
    expected = state_when_new(tensor)
    for _ in range(2):
        call(lambda x: None, floats())
        call(lambda x: None, tensor)
        assert seen_by_callback(tensor) == expected


def saved_by_autograd(x):
    weight = torch.ones(2, 3, requires_grad=True)
    return weight, (weight * x).sum()


KEEPING = {
    "tensor": (lambda x: x, lambda x: x),
    "view": (lambda x: x[:], lambda x: x),
    "detached": (lambda x: x.detach(), lambda x: x),
    "data": (lambda x: x.data, lambda x: x),
    "array": (lambda x: x.numpy(), torch.tensor),
    "storage": (lambda x: x.untyped_storage(), lambda it: torch.empty(0).set_(it).view(2, 3)),
    "capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "native tensor": (dlbridge.from_dlpack, torch.from_dlpack),
    "autograd": (saved_by_autograd, lambda it: torch.autograd.grad(it[1], it[0])[0]),
}


@pytest.mark.parametrize(("keep", "read"), KEEPING.values(), ids=KEEPING)
def test_what_a_callback_keeps_stays_its_own(keep, read):
    kept = []
    for value in range(4):
        call(lambda x: kept.append(keep(x)), floats(value))
    assert [read(it).tolist() for it in kept] == [[[value] * 3] * 2 for value in range(4)]


def test_a_version_counter_that_is_kept_is_not_reset():
    kept = []
    call(lambda x: kept.append(x.detach().set_(torch.ones(1))), floats())
    version = kept[0]._version
    call(lambda x: x.add_(1).add_(1).dim(), floats())
    assert kept[0]._version == version > 0


WEAK = {
    "Python's": (weakref.ref, lambda it: it() is None),
    "torch's": (torch._C._WeakTensorRef, lambda it: it.expired()),
    "to the storage": (lambda x: StorageWeakRef(x.untyped_storage()), lambda it: it.expired()),
}


@pytest.mark.parametrize(("refer", "is_dead"), WEAK.values(), ids=WEAK)
def test_a_weak_reference_dies_with_the_callback(refer, is_dead):
    references = []
    call(lambda x: references.append(refer(x)), floats())
    assert is_dead(references[0])


def test_a_finalizer_of_the_class_runs_for_each_tensor(monkeypatch):
    call(lambda x: None, floats())
    sums = []
    monkeypatch.setattr(torch.Tensor, "__del__", lambda x: sums.append(x.tolist()), raising=False)
    for value in 1, 2:
        call(lambda x: None, floats(value, 1))
    assert sums[-2:] == [[1], [2]]


def test_a_tensor_in_a_traceback_keeps_its_values():
    def fail(x):
        raise ValueError

    with pytest.raises(ValueError) as caught:
        call(fail, floats(1, 2))
    call(len, floats(0, 2))
    assert caught.traceback[-1].frame.f_locals["x"].tolist() == [1, 1]


def test_a_spare_does_not_keep_the_memory_and_a_refilled_one_does():
    kept = []
    for keep in len, kept.append:
        memory = np.ones(2)
        is_alive = weakref.ref(memory)
        call(keep, native(memory))
        del memory
        assert (is_alive() is None) == (keep is len)
    assert kept.pop().tolist() == [1, 1]
    probe.echo(None)  # torch frees a tensor without the GIL, which defers the release
    assert is_alive() is None


def test_the_collector_cannot_reach_a_spare():
    address = call(id, floats())
    assert all(id(it) != address or type(it) is not torch.Tensor for it in gc.get_objects())


def test_a_cycle_through_a_refilled_tensor_is_collected():
    call(len, floats())
    references = []

    def tie(x):
        x.me = x
        references.append(weakref.ref(x))

    call(tie, floats())
    gc.collect()
    assert references[0]() is None


def test_nested_callbacks_get_tensors_of_their_own():
    def descend(x):
        depth = int(x[0])
        if depth:
            call(descend, floats(depth - 1, 2))
        assert x.tolist() == [depth] * 2

    for _ in range(2):
        call(descend, floats(MORE_THAN_ARE_KEPT, 2))


def test_threads_get_tensors_of_their_own_mode():
    wrong = []

    def work(value):
        tensor, is_inference = floats(value, 2), value % 2 == 1

        def check(x):
            if (x.tolist(), x.is_inference()) != ([value] * 2, is_inference):
                wrong.append(value)

        with torch.inference_mode(is_inference):
            for _ in range(2000):
                probe.apply(for_torch(check), tensor)

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_write_to_a_view_is_noticed_in_a_refilled_tensor():
    def lend(f):
        probe.lend_views(for_torch(f), floats(), floats())

    for _ in range(3):
        lend(lambda xs, out, also: out.copy_(also).dim())
    with pytest.raises(ValueError, match="read-only view"):
        lend(lambda xs, out, also: also.copy_(out).dim())


PASSING = {
    "Function": lambda f, x: probe.apply(f, x),
    "Callback": lambda f, x: probe.call_back(f, x),
    "view": lambda f, x: probe.lend_view_to_function(x, f),
    "in a list": lambda f, x: probe.call_back(f, [x]),
}


@needs_reuse
@pytest.mark.parametrize("pass_on", PASSING.values(), ids=PASSING)
def test_tensors_are_reused_however_they_are_passed(pass_on):
    for size in range(1, 2 * MORE_THAN_ARE_KEPT):
        call(len, floats(0, size))  # spares of other shapes must make way
    assert is_reused(pass_on, floats())


@needs_reuse
@pytest.mark.parametrize("wrap", [for_torch, as_operation])
@pytest.mark.parametrize("pass_on", [PASSING["Function"], PASSING["view"]], ids=["owned", "view"])
def test_a_tensor_that_is_returned_is_reused_once_it_is_dropped(pass_on, wrap):
    assert is_reused(pass_on, floats(), wrap, result=lambda x: x.mul_(2))


def returned(tensor):
    """The result of an operation that returns its argument, and the address of that argument."""
    addresses = []
    result = probe.apply(as_operation(lambda x: addresses.append(id(x)) or x), tensor)
    assert type(result) is dlbridge.Tensor
    return result, addresses[0]


def test_returned_tensors_keep_their_values_and_their_objects():
    results = [returned(floats(value, 2)) for value in range(MORE_THAN_ARE_KEPT)]
    for value, (result, address) in enumerate(results):
        assert call(lambda x: (id(x), x.tolist()[0]), result) == (address, value)


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_a_returned_tensor_may_be_meddled_with(meddle):
    later, memory = floats(7), np.ones((2, 3), "f4")
    expected, is_alive = state_when_new(later), weakref.ref(memory)
    result, _ = returned(native(memory))
    del memory
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        call(lambda x: meddle(x) is x, result)
    assert np.from_dlpack(result).tolist() == is_alive().tolist()
    del result
    assert seen_by_callback(later) == expected
    gc.collect()
    probe.echo(None)  # torch frees a tensor without the GIL, which defers the release
    assert is_alive() is None


def test_a_tensor_that_is_changed_and_returned_has_its_new_layout():
    transposed = probe.apply(as_operation(lambda x: x.t_()), floats())
    assert transposed.shape == (3, 2)
    with pytest.raises(ValueError, match="requires grad"):
        probe.apply(as_operation(lambda x: x.requires_grad_()), floats())


def test_a_tensor_may_be_returned_twice():
    for value in 1, 2:
        both = probe.apply(as_operation(lambda x: (x, x), outputs=2), floats(value, 1))
        first, second = both
        del both, first
        call(len, floats(0, 1))
        assert np.from_dlpack(second).tolist() == [value]


def test_an_argument_is_released_before_another_result_is_read():
    assert probe.is_unique_while_viewing(for_torch(lambda x: x + 1))
    assert not probe.is_unique_while_viewing(for_torch(lambda x: x.add_(1)))


@needs_reuse
def test_callbacks_in_progress_do_not_end_the_reuse():
    def check(*_):
        assert is_reused(probe.apply, floats())

    call(check, *(floats() for _ in range(MORE_THAN_ARE_KEPT)))


@pytest.mark.parametrize("step", ["dlbridge.from_dlpack(x)", "probe.apply(same, x)"])
def test_a_long_chain_of_tensors_is_freed_without_ending_the_stack(step):
    code = f"""
        import threading, weakref, dlbridge, dlbridge_probe as probe, numpy as np, torch

        same = dlbridge.py_func(
            lambda x: x, [dlbridge.Spec("float64")], mode="eager", tensor_cls=torch.Tensor
        )
        x, freed = np.ones(2), threading.Event()
        weakref.finalize(x, freed.set)
        for _ in range(50_000):
            x = np.asarray({step})
        del x
        while not freed.is_set():
            probe.echo(None)  # without a GIL, only the thread that made an object frees it
    """
    run_python(code, timeout=180)


@needs_reuse
def test_a_cycle_through_a_returned_tensor_is_collected():
    result, _ = returned(floats())
    references = []
    call(lambda x, held=result: references.append(weakref.ref(x)) or setattr(x, "me", held), result)
    del result
    gc.collect()
    assert references[0]() is None


@needs_reuse
def test_a_first_use_inside_a_transform_does_not_end_the_reuse():
    code = """
        import dlbridge, numpy as np, torch
        note = dlbridge.convert_func(lambda x: x._cdata, tensor_cls=torch.Tensor)
        native = dlbridge.from_dlpack(np.ones(2))
        torch.func.grad(lambda x: (note(native), note(native)) and x.sum())(torch.ones(2))
        first, others = note(native), [torch.ones(2) for _ in range(100)]
        print(first == note(native))
    """
    assert run_python(code).stdout.strip() == "True"
